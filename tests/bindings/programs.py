"""Generated bindings at work: many models in one Node.js process, or in one C++ program.

A `Job` is a model and what to do with its binding. Each step gives its outputs as Python has them, or
`Failed`. The drivers know nothing of a binding but what the manual shows.
"""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import pytest

from onnxbind import Signature, UnsupportedError
from onnxbind.bindings import generate, write_binding
from onnxbind.editing import edit
from onnxbind.typeinfo import (
    ElementType,
    MapInfo,
    OptionalInfo,
    SequenceInfo,
    SparseTensorInfo,
    TensorInfo,
    array_from_bytes,
)
from onnxbind.values import SparseTensor, coerce, compare, raw_data
from tests.c_programs import header_folder, linking
from tests.paths import ROOT

HERE = Path(__file__).parent
PACKAGES = ROOT / "examples" / "bindings" / "node_modules"
STRICT = """--strict --noUncheckedIndexedAccess --noUnusedLocals --noUnusedParameters
--exactOptionalPropertyTypes --erasableSyntaxOnly --verbatimModuleSyntax
--target es2020 --module nodenext --pretty false"""
WARNINGS = ["-std=c++20", "-Wall", "-Wextra", "-Werror"]
SANITISERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
RESET = "reset"
in_each_language = pytest.mark.parametrize("language", ["typescript", "cpp"])


class Job(NamedTuple):
    """`loads` is another model for the binding to load. A stream's steps may also be `RESET` or `Assign`."""

    model: Any
    steps: list
    loads: Any = None
    stream: dict | None = None  # Its pairs.


class Assign(NamedTuple):
    state: dict


class Raw(NamedTuple):
    """A tensor whose data need not fit its dims."""

    data: np.ndarray
    dims: tuple


class Script(NamedTuple):
    """A value as JavaScript spells it."""

    text: str


class Failed(NamedTuple):
    """`stage` is "bind", "load" or "run"."""

    stage: str
    message: str


def through(language, jobs, folder):
    """The results of each job by its name."""
    return in_cpp(jobs, folder) if language == "cpp" else in_typescript(jobs, folder)["onnxruntime-node"]


def outcome(result, expected, signature, rtol=0.0, atol=0.0):
    """The word "passed", the message of a failure, or how a step's outputs differ from `expected`."""
    if isinstance(result, Failed):
        return f"{result.stage}: {result.message}"
    if result.keys() != expected.keys():
        return f"wrong: the outputs are {list(result)}"
    for name, value in result.items():
        info = signature.outputs[name]
        for mismatch in compare(as_declared(value, info), expected[name], info, rtol=rtol, atol=atol):
            return f"wrong: {name}: {mismatch}"
    return "passed"


def saved(model, path):
    if isinstance(model, Path):
        return model
    onnx.save(model, path)
    return path


def node_folder(folder):
    """Makes `folder` one in which Node.js finds the packages."""
    if not (shutil.which("node") and PACKAGES.is_dir()):
        pytest.skip("needs Node.js, and npm install in examples/bindings")
    (folder / "node_modules").symlink_to(PACKAGES)
    (folder / "package.json").write_text('{"type": "module"}')
    return folder


def tsc(folder, *options):
    """The errors of compiling each module in `folder`, under the strictest settings."""
    files = sorted(path.name for path in folder.glob("*.ts"))
    command = [PACKAGES / ".bin" / "tsc", *STRICT.split(), *options, *files]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert bool(result.returncode) == bool(result.stdout), result.stderr
    return result.stdout


def in_typescript(jobs, folder, runtimes=("onnxruntime-node",)):
    """For each runtime, the results of each job by its name."""
    node_folder(folder)
    refused = {}
    requests = []
    for number, (name, job) in enumerate(jobs.items()):
        path = saved(job.model, folder / f"{number}.onnx")
        try:
            loaded = [path, *write_binding(path, folder / f"m{number}.ts")[1:]][-1]
        except UnsupportedError as error:
            refused[name] = [Failed("bind", str(error))]
            continue
        if job.loads is not None:
            loaded = saved(edit(job.loads, tensors_only=True, verify=False), folder / f"other{number}.onnx")
        signature = Signature.from_model(path)
        steps = [_step_to_json(step, signature) for step in job.steps]
        request = {"module": f"./m{number}.js", "model": str(loaded), "stream": job.stream is not None}
        requests.append((name, request | {"steps": steps}))
    errors = tsc(folder)
    assert not errors, errors
    shutil.copy(HERE / "driver.mjs", folder)
    results = {}
    for runtime in runtimes:
        given = json.dumps([request for _, request in requests])
        subprocess.run(["node", "driver.mjs", runtime], cwd=folder, input=given, text=True, check=True)
        answers = json.loads((folder / "answers.json").read_text("utf-8"))
        found = zip(requests, answers, strict=True)
        results[runtime] = refused | {name: list(map(_from_json, answer)) for (name, _), answer in found}
    return results


_ARRAYS = {
    "Float32Array": "float32",
    "Float64Array": "float64",
    "Float16Array": "float16",
    "BigInt64Array": "int64",
    "BigUint64Array": "uint64",
    **{f"{kind}{bits}Array": f"{kind.lower()}{bits}" for kind in ("Int", "Uint") for bits in (8, 16, 32)},
}
_ARRAY_OF = {dtype: name for name, dtype in _ARRAYS.items()} | {
    "float16": "Uint16Array",
    "bool": "Uint8Array",
}


def _step_to_json(step, signature):
    if step == RESET:
        return {"reset": True}
    values = step.state if isinstance(step, Assign) else step
    entries = [[name, _to_json(value, signature.inputs.get(name))] for name, value in values.items()]
    return {"state" if isinstance(step, Assign) else "inputs": entries}


def _to_json(value, info):
    if isinstance(value, Script):
        return {"script": value.text}
    if isinstance(info, OptionalInfo):
        return {"script": "undefined"} if value is None else _to_json(value, info.element)
    if isinstance(info, SequenceInfo):
        return {"items": [_to_json(item, info.element) for item in value]}
    if isinstance(info, MapInfo):
        element = info.value.element_type
        return {
            "entries": [[_plain(key, info.key_type), _plain(item, element)] for key, item in value.items()]
        }
    data, dims = value if isinstance(value, Raw) else (np.asarray(value), np.shape(value))
    if data.dtype.kind in "OU":
        return {"texts": data.ravel().tolist(), "dims": dims}
    return {"array": _ARRAY_OF[data.dtype.name], "hex": data.tobytes().hex(), "dims": dims}


def _plain(item, element):
    item = item.item() if isinstance(item, np.ndarray | np.generic) else item
    is_big = element in (ElementType.INT64, ElementType.UINT64)
    return {"script": json.dumps(item) + ("n" if is_big else "")}


def _from_json(data):
    """A tensor of bool or float16 is as JavaScript holds it; `as_declared` reads it."""
    match data:
        case None | str():
            return data
        case {"stage": stage, "message": message}:
            return Failed(stage, message)
        case {"number": text}:
            return float(text)
        case {"bigint": text}:
            return int(text)
        case {"items": items}:
            return list(map(_from_json, items))
        case {"entries": entries}:
            return {_from_json(key): _from_json(item) for key, item in entries}
        case {"texts": texts, "dims": dims}:
            return np.array(texts, object).reshape(dims)
    return np.frombuffer(bytes.fromhex(data["hex"]), _ARRAYS[data["array"]]).reshape(data["dims"])


def as_declared(value, info):
    if isinstance(info, OptionalInfo) and value is not None:
        return as_declared(value, info.element)
    if isinstance(info, SequenceInfo):
        return [as_declared(item, info.element) for item in value]
    if isinstance(info, MapInfo) and info.key_type.is_integer and info.key_type.bits < 64:
        return {int(key): item for key, item in value.items()}
    if isinstance(value, np.ndarray) and isinstance(info, TensorInfo):
        stands_for = {np.dtype("uint8"): ElementType.BOOL, np.dtype("uint16"): ElementType.FLOAT16}
        if stands_for.get(value.dtype) is info.element_type:
            return value.view(info.element_type.dtype)
    return value


def compile_cpp(sources, target, *options):
    """One program of all `sources`, which are compiled side by side."""

    def compiled(source):
        command = ["c++", *WARNINGS, *options, "-I", include, "-I", HERE, "-c", source, "-o", f"{source}.o"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[:4000]
        return f"{source}.o"

    include = header_folder("c++")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compiled, sources))
    subprocess.run(["c++", *options, *objects, *linking(target.parent), "-o", target], check=True)
    return target


def in_cpp(jobs, folder, per_file=40):
    """The results of each job by its name. Models with equal headers share one."""
    header_folder("c++")
    results = {}
    drivers = {}
    lines = []
    for number, (name, job) in enumerate(jobs.items()):
        path = saved(job.model, folder / f"{number}.onnx")
        try:
            key = generate(path, language="cpp", name="same"), job.stream is not None
        except UnsupportedError as error:
            results[name] = [Failed("bind", str(error))]
            continue
        if key not in drivers:
            drivers[key] = len(drivers), _driver(path, job, folder / f"m{len(drivers)}.hpp")
        loaded = path if job.loads is None else saved(job.loads, folder / f"other{number}.onnx")
        steps = [word for step in job.steps for word in _step_to_words(step, path, job)]
        lines.append(" ".join(map(str, [drivers[key][0], _hex(str(loaded)), len(job.steps), *steps])))
    texts = [text for _, text in drivers.values()]
    sources = [folder / "main.cpp"]
    sources[0].write_text('#include "driver.hpp"\nint main() { driver::serve(); }\n')
    for start in range(0, len(texts), per_file):
        sources.append(folder / f"part{start}.cpp")
        sources[-1].write_text('#include "driver.hpp"\n' + "".join(texts[start : start + per_file]))
    program = compile_cpp(sources, folder / "driver", *SANITISERS)
    done = subprocess.run([program], input="\n".join(lines), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    names = [name for name in jobs if name not in results]
    for name, line in zip(names, done.stdout.splitlines(), strict=True):
        job = jobs[name]
        results[name] = [_answer(iter(answer.split()), job) for answer in line.split(";")[:-1]]
    return results


def _sides(model, job):
    """The types of a call's inputs, of its outputs and of the state, in the order of their structs."""
    signature = Signature.from_model(model)
    pairs = job.stream or {}
    defaulted = [name for name in signature.overridable if job.stream is None or name in pairs.values()]
    inputs = signature.inputs | {name: OptionalInfo(signature.overridable[name]) for name in defaulted}
    return (
        {name: info for name, info in inputs.items() if name not in [*pairs.values(), "use_cache_branch"]},
        {name: info for name, info in signature.outputs.items() if name not in pairs},
        {name: inputs[name] for name in pairs.values()},
    )


def _driver(path, job, header):
    write_binding(path, header)
    space = header.stem
    kinds = ["StepInputs", "StepOutputs", "State"] if job.stream is not None else ["Inputs", "Outputs"]
    text = f'#include "{header.name}"\nnamespace {space} {{\n'
    for kind, types in zip(kinds, _sides(path, job), strict=False):
        names = ", ".join(f"v{index}" for index in range(len(types)))
        unpacking = f"auto& [{names}] = all; " if names else ""
        text += f"auto members([[maybe_unused]] {kind}& all) {{ {unpacking}return std::tie({names}); }}\n"
    function = "steps" if job.stream is not None else "calls"
    arguments = ", ".join(["Model", *kinds])
    return text + f"const bool known = driver::add({space[1:]}, driver::{function}<{arguments}>);\n}}\n"


def _hex(text):
    return "x" + (text.encode() if isinstance(text, str) else bytes(text)).hex()


def _step_to_words(step, path, job):
    if step == RESET:
        return ["reset"]
    inputs, _, state = _sides(path, job)
    word, values, types = ("state", step.state, state) if isinstance(step, Assign) else ("run", step, inputs)
    words = [word]
    for name, info in types.items():
        words += [1, *_to_words(values[name], info)] if name in values else [0]
    return words


def _items_to_words(array, element):
    if element is ElementType.STRING:
        return [array.size, *map(_hex, array.ravel())]
    return [_hex(raw_data(array, element))]


def _to_words(value, info):
    match info:
        case OptionalInfo(inner):
            return [0] if value is None else [1, *_to_words(value, inner)]
        case SequenceInfo(inner):
            return [len(value), *(word for item in value for word in _to_words(item, inner))]
        case MapInfo(key, TensorInfo(element)):
            keys = np.array(list(value), key.dtype)
            items = np.array(
                [np.asarray(item, element.dtype).item() for item in value.values()], element.dtype
            )
            return [*_items_to_words(keys, key), *_items_to_words(items, element)]
        case SparseTensorInfo(element):
            parts = value if isinstance(value, tuple) else (value.values, value.indices, value.shape)
            return [_hex(np.asarray(part).tobytes()) for part in parts]
    data, dims = value if isinstance(value, Raw) else (coerce(value, TensorInfo(info.element_type)), None)
    sizes = np.array(data.shape if dims is None else dims, np.int64)
    return [_hex(sizes.tobytes()), *_items_to_words(data, info.element_type)]


def _answer(words, job):
    stage = next(words)
    if stage == "none":
        return None
    if stage != "outputs":
        return Failed(stage, bytes.fromhex(next(words)[1:]).decode())
    _, outputs, _ = _sides(job.model, job)
    return {name: _from_words(words, info) for name, info in outputs.items()}


def _bytes(words):
    return np.frombuffer(bytes.fromhex(next(words)[1:]), np.uint8)


def _items_from_words(words, element, shape=None):
    if element is ElementType.STRING:
        texts = [_bytes(words).tobytes().decode() for _ in range(int(next(words)))]
        return np.array(texts, object).reshape(-1 if shape is None else shape)
    data = _bytes(words)
    return data.view(element.dtype) if shape is None else array_from_bytes(data, element, shape)


def _from_words(words, info):
    match info:
        case OptionalInfo(inner):
            return _from_words(words, inner) if int(next(words)) else None
        case SequenceInfo(inner):
            return [_from_words(words, inner) for _ in range(int(next(words)))]
        case MapInfo(key, TensorInfo(element)):
            keys = _items_from_words(words, key).tolist()
            return dict(zip(keys, _items_from_words(words, element).tolist(), strict=True))
        case SparseTensorInfo(element):
            values = _items_from_words(words, element)
            return SparseTensor(values, _bytes(words).view(np.int64), _bytes(words).view(np.int64))
    shape = tuple(_bytes(words).view(np.int64).tolist())
    return _items_from_words(words, info.element_type, shape)
