"""bundle.mjs in Node, which may lack Float16Array, and in Chromium, which has it."""

import json
import subprocess

import ml_dtypes
import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save

from tests.examples import bundles
from tests.examples.bundles import BROWSER, STATE, change, contents, needs_packages, serving
from tests.training.models import model_of, normal
from tests.training.tuning.exports import steps

pytestmark = [pytest.mark.slow, needs_packages]

PRELUDE = """
    ort.env.wasm.numThreads = 1;
    const { openBundle, readTensors, rowsOf, writeTensors } = module;
    const tensorsIn = async (name) => readTensors(ort, await read(name));
    const bytesOf = async (tensors) => [...new Uint8Array(await writeTensors(tensors).arrayBuffer())];
    const errorOf = (promise) => promise.then(() => "no error", (error) => error.message);
"""
TRAINING = """
    const bundle = await openBundle(ort, read);
    const batch = await tensorsIn("data.safetensors");
"""
IN_NODE = """
    import { readFile } from "node:fs/promises";
    import * as ort from "onnxruntime-web";
    import * as module from "./bundle.mjs";
    delete globalThis.Float16Array;
    const read = (name) => readFile(`${process.argv[1]}/${name}`);
    console.log(JSON.stringify(await (async () => { BODY })()));
"""
IN_CHROMIUM = """async (folder) => {
    const ort = await import("/node_modules/onnxruntime-web/dist/ort.wasm.min.mjs");
    const module = await import("/bundle.mjs");
    const read = async (name) => (await fetch(`/${folder}/${name}`, { cache: "no-store" })).bytes();
    BODY
}"""


@pytest.fixture(scope="module")
def site(browser, tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    (root / "blank.html").write_text("<!doctype html>")
    with serving(root) as address, browser.new_context() as context:
        page = context.new_page()
        page.goto(f"{address}/blank.html")
        yield root, page


@pytest.fixture
def in_chromium(site, tmp_path):
    root, page = site
    (root / tmp_path.name).symlink_to(tmp_path)
    return lambda body: page.evaluate(IN_CHROMIUM.replace("BODY", PRELUDE + body), tmp_path.name)


@pytest.fixture(params=["node", "chromium"])
def javascript(request, tmp_path):
    """Runs the body of an async function, in which `read` gives the files in `tmp_path`."""

    def in_node(body):
        command = ["node", "--input-type=module", "-e", IN_NODE.replace("BODY", PRELUDE + body), tmp_path]
        return json.loads(subprocess.run(command, cwd=BROWSER, stdout=subprocess.PIPE, check=True).stdout)

    return in_node if request.param == "node" else request.getfixturevalue("in_chromium")


def of_each_type():
    """Random bits, which include NaNs with payloads."""
    names = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
    names += ["float16", "bfloat16", "float32", "float64"]
    random = np.random.default_rng(0)
    arrays = {name: np.frombuffer(random.bytes(840), name).reshape(5, -1) for name in names}
    return arrays | {"bool": random.random((5, 3)) < 0.5, "größe": normal(5, 0), "__proto__": np.array(3)}


def header_of(data):
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def file_of(header, body, padding=0):
    text = json.dumps(header).encode() + b" " * padding
    return len(text).to_bytes(8, "little") + text + body


def test_every_type_comes_back_byte_for_byte_and_aligned(javascript, tmp_path):
    arrays = of_each_type() | {"no rows": normal(0, 3)}
    header, body = header_of(save(arrays, {"format": "pt"}))
    (tmp_path / "0").write_bytes(file_of(dict(sorted(header.items())), body))
    (tmp_path / "1").write_bytes(file_of(header, body, padding=1))
    results = javascript("""
        const inLargerBuffer = Uint8Array.of(0, 0, 0, ...(await read("1"))).subarray(3);
        return [await bytesOf(await tensorsIn("0")), await bytesOf(readTensors(ort, inLargerBuffer))];
    """)
    for data in map(bytes, results):
        assert contents(data) == contents(save(arrays))
        header, body = header_of(data)
        for name, entry in header.items():
            assert (len(data) - len(body) + entry["data_offsets"][0]) % arrays[name].itemsize == 0


def test_rows_are_cut_as_numpy_cuts_them(javascript, tmp_path):
    arrays = of_each_type()
    (tmp_path / "all").write_bytes(save(arrays))
    results = javascript("""
        const all = await tensorsIn("all");
        return Promise.all([0, 3, 9].map((first) => bytesOf(rowsOf(ort, all, first, 3))));
    """)
    for first, data in zip((0, 3, 9), results, strict=True):
        rows = {name: array[first : first + 3] if array.ndim else array for name, array in arrays.items()}
        assert contents(data) == contents(save(rows))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_float_has_its_value(javascript, dtype, tmp_path):
    floats = np.arange(2**16, dtype=np.uint16).view(dtype)
    (tmp_path / "all").write_bytes(save({"floats": floats}))
    texts = javascript("""
        const { numbersOf } = await import("./tensors.mjs");
        return numbersOf((await tensorsIn("all")).floats).join(" ");
    """)
    np.testing.assert_array_equal(np.array(texts.split(), np.float32), floats.astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_losses_and_outputs_are_numbers(javascript, dtype, tmp_path):
    session, batch = bundles.all_in(dtype, tmp_path)
    result = javascript(f"""{TRAINING}
        const {{ loss, y }} = await bundle.evaluate(batch);
        const losses = [loss.data[0], await bundle.step(batch), await bundle.step(batch)];
        return {{ losses, y: [...y.data], dims: y.dims, state: await bytesOf(bundle.state) }};
    """)
    start = load_file(tmp_path / STATE)["w"].astype(np.float32)
    y = (batch["x"].astype(np.float32) @ start).astype(dtype).astype(np.float32)
    np.testing.assert_allclose(np.reshape(result["y"], result["dims"]), y, atol=1e-5)
    first, second = steps(session, batch, 2)
    np.testing.assert_allclose(result["losses"], [first, first, second], rtol=1e-3)
    (tmp_path / STATE).write_bytes(bytes(result["state"]))
    expected = session.to_buffer()
    session.load_bundle(tmp_path)
    np.testing.assert_allclose(session.to_buffer(), expected, atol=1e-5)


def test_calls_that_overlap_run_in_order(javascript, tmp_path):
    session, batch = bundles.line(tmp_path)
    result = javascript(f"""{TRAINING}
        const other = await openBundle(ort, read);
        const calls = [
            bundle.step(batch),
            other.step(batch),
            bundle.evaluate(batch).then(({{ loss }}) => loss.data[0]),
            errorOf(bundle.step({{}})),
            bundle.step(batch),
            bundle.step(batch),
        ];
        const early = bytesOf(bundle.state);
        return {{ calls: await Promise.all(calls), early: await early, steps: bundle.steps }};
    """)
    first, second, third = steps(session, batch, 3)
    assert result["calls"].pop(3) == 'step 2 failed: "x" is missing'
    np.testing.assert_allclose(result["calls"], [first, first, second, second, third], rtol=1e-5)
    assert result["steps"] == 3
    assert contents(result["early"]) == contents((tmp_path / STATE).read_bytes())


def test_a_call_takes_its_batch_at_once(javascript, tmp_path):
    session, batch = bundles.line(tmp_path)
    losses = javascript(f"""{TRAINING}
        const calls = [bundle.step(batch)];
        batch.x.data.fill(2);
        calls.push(bundle.evaluate(batch).then(({{ loss }}) => loss.data[0]), bundle.step(batch));
        batch.x = new ort.Tensor("float32", [3, 3, 3, 3, 3], [5, 1]);
        calls.push(bundle.step(batch));
        return Promise.all(calls);
    """)
    (first,) = steps(session, batch, 1)
    (second,) = steps(session, batch | {"x": np.full((5, 1), 2, np.float32)}, 1)
    (third,) = steps(session, batch | {"x": np.full((5, 1), 3, np.float32)}, 1)
    np.testing.assert_allclose(losses, [first, second, second, third], rtol=1e-5)


@pytest.mark.parametrize("size", ["0", "-1", "2.5", '"32"', "null", "NaN"])
def test_a_bad_batch_size_is_refused(in_chromium, size, tmp_path):
    bundles.line(tmp_path)
    message = in_chromium(f'{TRAINING} return errorOf(bundle.batches("data.safetensors", {size}));')
    assert message == f"the batch size must be a whole number from 1, and is {size}"


def test_another_size_than_the_fixed_one_is_refused(in_chromium, tmp_path):
    bundles.classifier(tmp_path, size=8)
    message = in_chromium(f'{TRAINING} return errorOf(bundle.batches("data.safetensors", 32));')
    assert message == "the model takes batches of 8, not 32"


@pytest.mark.parametrize("rate", ["-0.01", "null", '"0.1"', "NaN"])
def test_a_bad_rate_is_refused(in_chromium, rate, tmp_path):
    bundles.line(tmp_path)
    message = in_chromium(
        f"{TRAINING} await bundle.step(batch, 0); return errorOf(bundle.step(batch, {rate}));"
    )
    assert message == f"step 2 failed: the rate must be a number from 0, and is {rate}"


def test_a_state_loads_from_an_array_buffer_and_not_from_a_blob(javascript, tmp_path):
    bundles.line(tmp_path)
    result = javascript(f"""{TRAINING}
        const blob = writeTensors(bundle.state);
        await bundle.step(batch);
        await bundle.load(await blob.arrayBuffer());
        return {{ steps: bundle.steps, error: await errorOf(bundle.load(blob)) }};
    """)
    assert result["steps"] == 0
    assert result["error"] == "expected a Uint8Array or an ArrayBuffer, and got Blob"


def test_a_step_that_diverges_changes_nothing(javascript, tmp_path):
    session, batch = bundles.line(tmp_path)
    result = javascript(f"""{TRAINING}
        const x = new ort.Tensor("float32", [1, 2, NaN, 4, 5], [5, 1]);
        const errors = [await errorOf(bundle.step({{ ...batch, x }}))];
        errors.push(await errorOf(bundle.step(batch, Infinity)));
        return {{ errors, state: await bytesOf(bundle.state), loss: await bundle.step(batch) }};
    """)
    assert result["errors"] == ["step 1 failed: the loss is NaN", 'step 1 failed: "w" would not be finite']
    assert contents(result["state"]) == contents((tmp_path / STATE).read_bytes())
    assert result["loss"] == pytest.approx(steps(session, batch, 1)[0])


@pytest.mark.parametrize(
    ("w", "message"),
    [
        (None, '"w" is missing'),
        (np.ones((2, 1), np.float32), '"w" must be float32[1,1], and is float32[2,1]'),
        (np.ones((1, 1, 1), np.float32), '"w" must be float32[1,1], and is float32[1,1,1]'),
        (np.ones((1, 1), np.int16), '"w" must be float32[1,1], and is int16[1,1]'),
        (np.full((1, 1), np.nan, np.float32), '"w" holds NaN'),
        (
            np.ones((1, 1), ml_dtypes.float8_e5m2),
            '"w" has the type F8_E5M2, which onnxruntime-web cannot take',
        ),
    ],
)
def test_a_state_that_does_not_fit_is_refused(in_chromium, w, message, tmp_path):
    bundles.line(tmp_path)
    change(tmp_path / STATE, w=w)
    assert in_chromium("return errorOf(openBundle(ort, read));") == f"{STATE}: {message}"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format": 2}, "bundle format 2 is not supported"),
        ({"learning_rate": None}, '"learning_rate" is missing'),
        ({"state": {"next/optimizer/step": "optimizer/step"}}, '"state" lacks "next/w"'),
    ],
)
def test_a_manifest_that_does_not_fit_is_refused(in_chromium, fields, message, tmp_path):
    bundles.line(tmp_path)
    bundles.change_manifest(tmp_path, **fields)
    assert in_chromium("return errorOf(openBundle(ort, read));") == f"manifest.json: {message}"


@pytest.mark.parametrize("how", bundles.DAMAGES)
@pytest.mark.parametrize("name", ["manifest.json", "step.onnx", "eval.onnx", STATE])
def test_a_damaged_file_is_named(in_chromium, name, how, tmp_path):
    bundles.line(tmp_path)
    bundles.damage(tmp_path / name, how)
    message = in_chromium("""
        const batch = await tensorsIn("data.safetensors");
        return errorOf(openBundle(ort, read).then((bundle) => bundle.evaluate(batch)));
    """)
    assert message.startswith(f"{name}: ")
    if name == STATE:
        assert "cut short" in message


def test_offsets_that_do_not_fit_the_shape_are_refused(in_chromium, tmp_path):
    header = {"w": {"dtype": "BF16", "shape": [3], "data_offsets": [0, 4]}}
    (tmp_path / "bad").write_bytes(file_of(header, bytes(4)))
    message = in_chromium('return errorOf(tensorsIn("bad"));')
    assert message == '"w" is bfloat16[3], which does not fill bytes 0 to 4'


def test_a_type_that_a_file_cannot_hold_is_named(in_chromium):
    message = in_chromium('return errorOf(bytesOf({ q: new ort.Tensor("int4", Uint8Array.of(1), [2]) }));')
    assert message == '"q" has the type int4, which a safetensors file cannot hold'


def test_an_input_that_the_runtime_cannot_take_is_named(in_chromium, tmp_path):
    bundles.with_constant(ml_dtypes.float8_e4m3fn, tmp_path, is_batch=True)
    message = in_chromium("return errorOf(openBundle(ort, read));")
    assert message == 'step.onnx: "x" has the type float8e4m3fn, which onnxruntime-web cannot take'


def test_a_bfloat16_input_may_also_be_an_output(in_chromium, tmp_path):
    text = "(bfloat16[n,2] x) => (bfloat16[n,2] x, float[n,2] y) { y = Cast<to=1>(x) }"
    onnx.save(model_of(text), tmp_path / "model.onnx")
    x = normal(3, 2).astype(ml_dtypes.bfloat16)
    (tmp_path / "feeds").write_bytes(save({"x": x}))
    outputs = in_chromium("""
        const { openGraph } = await import("/graph.mjs");
        const graph = await openGraph(ort, await read("model.onnx"));
        return bytesOf(await graph.run(await tensorsIn("feeds")));
    """)
    assert contents(outputs) == contents(save({"x": x, "y": x.astype(np.float32)}))
