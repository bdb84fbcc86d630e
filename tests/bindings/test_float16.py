"""float16 in TypeScript, in an engine without `Float16Array` and in one with it. numpy is the oracle."""

import json
import os
import subprocess

import numpy as np
import onnx
import pytest

from onnxbind.bindings import write_binding
from tests.bindings.programs import node_folder, tsc
from tests.sessions.models import model

pytestmark = pytest.mark.slow

DOUBLING = """g(float16[?] x, seq(float16[?]) xs, optional(float16[?]) maybe)
    => (float16[?] y, seq(float16[?]) ys, optional(float16[?]) perhaps) {
    y = Add(x, x)
    ys = SequenceInsert(xs, y)
    perhaps = Identity(maybe)
}"""
SCRIPT = """
import { readFileSync } from "node:fs";
if (process.argv[3] === "without") delete globalThis.Float16Array;
if (process.argv[3] === "with" && !globalThis.Float16Array) throw new Error("it has no Float16Array");
const ort = await import(process.argv[2]);
const { Model, fromFloat16, toFloat16 } = await import("./half.js");

const model = await Model.load(ort, "half.tensors.onnx");
const numbers = [1.5, -0.25, 1000];
const forms = [{ data: toFloat16([7, ...numbers]).subarray(1), dims: [3] }];
forms.push(new ort.Tensor("float16", toFloat16(numbers), [3]));
if (globalThis.Float16Array) forms.push({ data: Float16Array.of(7, ...numbers).subarray(1), dims: [3] });
const results = [];
for (const x of forms) {
  const { y, ys, perhaps } = await model.run({ x, xs: [x], maybe: x });
  const again = await model.run({ x: y, xs: ys });
  results.push([y, ...ys, perhaps, again.y, again.ys[0]].map(({ data }) => [...fromFloat16(data)]));
}
const hex = (data) => Buffer.from(data.buffer).toString("hex");
const doubles = new Float64Array(Uint8Array.from(readFileSync("doubles")).buffer);
const every = Uint16Array.from({ length: 65536 }, (_, bits) => bits);
console.log(JSON.stringify({ results, rounded: hex(toFloat16(doubles)), widened: hex(fromFloat16(every)) }));
"""


@pytest.mark.parametrize("runtime", ["onnxruntime-node", "onnxruntime-web"])
@pytest.mark.parametrize("engine", ["without", "with"])
def test_float16_is_right(runtime, engine, tmp_path):
    node = "node" if engine == "without" else os.environ.get("ONNXBIND_NEW_NODE")
    if node is None:
        pytest.skip("needs Node.js 24 or later, as ONNXBIND_NEW_NODE")
    onnx.save(model(DOUBLING), node_folder(tmp_path) / "half.onnx")
    write_binding(tmp_path / "half.onnx", tmp_path / "half.ts")
    assert tsc(tmp_path) == ""
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    steps = np.append(every[:0x7C00].astype(np.float64), 2**16)
    ties = (steps[1:] + steps[:-1]) / 2
    near = [np.nextafter(each, end) for each in (steps, ties) for end in (0, np.inf)]
    doubles = np.concatenate([steps, ties, -ties, *near, [-0.0, 1e300, np.inf, -np.inf, np.nan]])
    doubles.tofile(tmp_path / "doubles")
    (tmp_path / "script.mjs").write_text(SCRIPT)
    found = json.loads(subprocess.check_output([node, "script.mjs", runtime, engine], cwd=tmp_path))
    x, y, z = ([factor * each for each in (1.5, -0.25, 1000)] for factor in (1, 2, 4))
    assert found["results"] == [[y, x, y, x, z, x]] * (3 if engine == "with" else 2)
    with np.errstate(over="ignore", invalid="ignore"):
        assert bytes.fromhex(found["rounded"]) == doubles.astype(np.float16).tobytes()
        np.testing.assert_array_equal(np.frombuffer(bytes.fromhex(found["widened"]), np.float32), every)
