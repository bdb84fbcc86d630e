"""What we assume of onnxruntime's C API, against its header and a compiled library of operators."""

import pickle
import re
import subprocess
from ctypes import c_int, c_void_p, sizeof

import numpy as np
import onnx
import pytest

from onnxbind import Session, UnsupportedError
from onnxbind.sessions._backends.onnxruntime import _library, _library_api
from onnxbind.sessions._backends.onnxruntime._session import FATAL_ONLY
from onnxbind.typeinfo import ElementType
from onnxbind.values import from_ort
from tests.c_programs import compile_c
from tests.paths import DATA
from tests.sessions.models import floats, model, strings

onnxruntime = pytest.importorskip("onnxruntime")


def evaluated(expressions, folder):
    """What the C compiler makes of each expression."""
    lines = "".join(f'printf("%ld\\n", (long)({each}));\n' for each in expressions)
    head = "#include <onnxruntime_c_api.h>\n#include <stddef.h>\n#include <stdio.h>\n"
    (folder / "ask.c").write_text(f"{head}int main(void) {{\n{lines}}}\n")
    program = compile_c(folder / "ask.c", folder / "ask")
    return [int(line) for line in subprocess.check_output([program]).split()]


def test_each_function_is_where_the_header_has_it(tmp_path):
    ours = {name: place for name, (place, *_) in _library_api._FUNCTIONS.items()}
    places = evaluated([f"offsetof(OrtApi, {name}) / sizeof(void *)" for name in ours], tmp_path)
    assert ours == dict(zip(ours, places, strict=True))


def test_each_function_has_the_parameters_of_the_header(tmp_path):
    (tmp_path / "table.c").write_text("#include <onnxruntime_c_api.h>\n")
    expanded = compile_c(tmp_path / "table.c", tmp_path / "table.i", "-E", "-P").read_text()
    table = expanded[expanded.index("struct OrtApi {") :]
    for name, (_, *ours) in _library_api._FUNCTIONS.items():
        declared = re.search(rf"\*\s*{name}\)\s*\(([^)]*)\)", table)[1].split(",")
        sizes = sizes_of(declared)
        assert [sizeof(each) for each in ours] == sizes, name


def sizes_of(parameters):
    """A pointer and a `size_t` fill a word. What is left is an `int` or an enum."""
    word = sizeof(c_void_p)
    return [word if "*" in each or "size_t" in each else sizeof(c_int) for each in parameters]


def test_each_constant_has_the_value_of_the_header(tmp_path):
    shared = [each for each in ElementType if each.code <= _library._LAST_SHARED_CODE]
    ours = {f"ONNX_TENSOR_ELEMENT_DATA_TYPE_{each.name}": each.code for each in shared} | {
        "ORT_NOT_IMPLEMENTED": _library_api._NOT_IMPLEMENTED,
        "ORT_LOGGING_LEVEL_FATAL": FATAL_ONLY,
        "ONNX_TYPE_SEQUENCE": _library._SEQUENCE,
        "ONNX_TYPE_MAP": _library._MAP,
        "offsetof(OrtApiBase, GetApi)": 0,
    }
    assert ours == dict(zip(ours, evaluated(ours, tmp_path), strict=True))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return compile_c(DATA / "triple.c", tmp_path_factory.mktemp("ops") / "trïple.so", "-shared", "-fPIC")


def tripling(other_type="float[1]"):
    """`y` is three times `x`, and `same` is `other`, whose type decides the route."""
    made = model(f"""g(float[2] x, {other_type} other) => (float[2] y, {other_type} same) {{
        y = test.Triple(x)
        same = Identity(other)
    }}""")
    made.opset_import.add(domain="test", version=1)
    return made


FEEDS = {"x": floats(1, 2), "other": floats(0)}


def test_the_operator_is_unknown_without_its_library():
    with pytest.raises(UnsupportedError, match="Triple"):
        Session(tripling())


@pytest.mark.parametrize(
    ("other_type", "other"),
    [
        pytest.param("float[1]", floats(5), id="arrays"),
        pytest.param("bfloat16[1]", [5], id="pointers"),
        pytest.param("string[1]", strings("a"), id="conversion"),
        pytest.param("int4[1]", [5], id="ort-values"),
        pytest.param("string[1]", strings(b"\xff"), id="c-library"),
    ],
)
@pytest.mark.parametrize("stored", [False, True])
def test_a_custom_operator_runs_on_each_route(library, tmp_path, other_type, other, stored):
    made = tripling(other_type)
    if other_type == "int4[1]":  # Identity has no kernel for it.
        made.graph.node.pop()
        made.graph.output[1].name = "other"
    onnx.save(made, tmp_path / "m.onnx")
    session = Session(tmp_path / "m.onnx" if stored else made, custom_ops=library)
    y, same = session.run(FEEDS | {"other": other}).values()
    assert y.tolist() == [3, 6]
    assert same.tolist() == list(other)


def test_a_custom_operator_runs_in_bindings_parts_streams_and_copies(library):
    session = Session(tripling(), custom_ops=library)
    assert session.run(FEEDS, out={"y": np.zeros(2, np.float32)})["y"].tolist() == [3, 6]
    assert from_ort(session.run(FEEDS, on_device=["y"])["y"]).tolist() == [3, 6]
    assert session.run({"x": FEEDS["x"]}, outputs=["y"])["y"].tolist() == [3, 6]
    assert session.subgraph(outputs=["y"]).run({"x": FEEDS["x"]})["y"].tolist() == [3, 6]
    assert pickle.loads(pickle.dumps(session)).run(FEEDS)["y"].tolist() == [3, 6]
    stream = session.stream(state={"y": "x"})
    stream.state = {"x": FEEDS["x"]}
    for _ in range(3):
        stream.run({"other": FEEDS["other"]})
    assert stream.state["x"].tolist() == [27, 54]


def test_the_c_library_cannot_see_the_operators_of_a_session_options(library):
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(library))
    session = Session(tripling("string[1]"), options=options)
    assert session.run(FEEDS | {"other": strings("a")})["y"].tolist() == [3, 6]
    with pytest.raises(UnsupportedError, match="C library is no way out"):
        session.run(FEEDS | {"other": strings(b"\xff")})
