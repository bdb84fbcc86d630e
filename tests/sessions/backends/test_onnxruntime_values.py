"""Every kind of value through onnxruntime, above all those that its own binding refuses or corrupts."""

import gc

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper

from onnxbind import ElementType, SignatureWarning, UnsupportedError, ValidationError
from onnxbind.sessions._backends.onnxruntime import _engine, _library
from onnxbind.typeinfo import parse
from onnxbind.values import SparseTensor, from_ort, sample, to_ort
from tests.sessions.models import assert_same, built, floats, passing_through, session, strings

onnxruntime = pytest.importorskip("onnxruntime")

NEVER = {"complex64", "complex128", "float6e2m3", "float6e3m2"}
ADDED_LATER = {"float4e2m1", "float8e8m0", "uint2", "int2"}
CARRIED = [str(element) for element in ElementType if str(element) not in NEVER]


def skip_if_unknown(element):
    if element in ADDED_LATER:
        try:
            onnxruntime.InferenceSession(passing_through(x=f"{element}[1]").SerializeToString())
        except Exception:
            pytest.skip(f"this onnxruntime has no {element}")


@pytest.fixture(params=["inner", "public"])
def binding(request, monkeypatch):
    """Runs a test through the binding's inner session, and again as if that had gone."""
    if request.param == "public":
        monkeypatch.setattr(_engine, "inner_session", lambda session: None)


@pytest.mark.parametrize("element", CARRIED)
def test_every_element_type_crosses_in_every_layout(element, binding):
    skip_if_unknown(element)
    through = session(passing_through(x=f"{element}[]"))
    for shape in ("", "[0,2]", "[3]", "[3,5]"):
        x = sample(parse(f"{element}{shape}"), seed=1)
        for value in (x, x.T, x[..., ::2] if x.ndim else x):
            result = through.run([value])["x"]
            assert_same(result, value)
            assert not np.shares_memory(result, value)


@pytest.mark.parametrize("element", ["bfloat16", "float8e4m3fn", "float8e5m2", "int4"])
def test_exotic_results_are_ml_dtypes_arrays_and_can_be_fed_back(element, binding):
    code, dtype = ElementType[element.upper()].code, ElementType[element.upper()].dtype
    scale = {"initializer": [numpy_helper.from_array(np.array(1, np.float32), "one")]}
    if element == "int4":  # The first kernels for it were these two.
        down = helper.make_node("QuantizeLinear", ["x", "one"], ["y"], output_dtype=code)
        up = helper.make_node("DequantizeLinear", ["x", "one"], ["y"])
    else:
        down, up = (helper.make_node("Cast", ["x"], ["y"], to=to) for to in (code, 1))
    narrow = session(built([down], {"x": "float[2,3]"}, {"y": f"{element}[2,3]"}, **scale)).plan()
    widen = session(built([up], {"x": f"{element}[]"}, {"y": "float[]"}, **scale)).plan()
    x = floats([1, -2, 3], [0, 4, -6])
    (y,) = narrow(x)
    del narrow
    gc.collect()
    assert_same(y, x.astype(dtype))
    for _ in range(2):
        assert_same(widen(y)[0], x)
        assert_same(widen(y.T)[0], x.T)


@pytest.mark.parametrize(
    ("info", "given", "expected"),
    [
        ("string[2]", ["a\0b", "c\0"], strings("a\0b", "c\0")),
        ("string[1]", np.array(["a\0b"]), strings("a\0b")),
        ("string[3]", np.array([b"ab", b"cd", b"e"]), strings("ab", "cd", "e")),
        ("string[1]", strings(b"ab"), strings("ab")),
        ("string[1]", np.array(["é"], np.dtypes.StringDType()), strings("é")),
        ("string[2]", strings(b"\xff\0x", "é"), strings(b"\xff\0x", "é")),
        ("float[2]", np.array([1, 2], ">f4"), floats(1, 2)),
        ("int64[2,2]", np.arange(4).reshape(2, 2).T, np.array([[0, 2], [1, 3]])),
        ("float", 1.0, np.array(1, np.float32)),
        ("float", np.float32(1), np.array(1, np.float32)),
        ("float[]", np.ones((1, 1, 2), np.float32), np.ones((1, 1, 2), np.float32)),
        ("float[-1]", floats(1, 2, 3), floats(1, 2, 3)),
        ("seq(float[?])", (floats(1), [2, 3]), [floats(1), floats(2, 3)]),
        ("seq(float[?])", [], []),
        ("seq(float[])", [floats(1, 2, 3)[::-2], np.float32(4)], [floats(3, 1), np.array(4, np.float32)]),
        ("seq(string[])", [strings("a", "b", "c")[::2], "d"], [strings("a", "c"), np.array("d", object)]),
        ("seq(string[?])", [[b"ab", "c\0"], [b"\xff"]], [strings("ab", "c\0"), strings(b"\xff")]),
        ("seq(bfloat16[1])", [[2]], [np.array([2], ml_dtypes.bfloat16)]),
        ("optional(float[1])", None, None),
        ("optional(bfloat16[1])", None, None),
        ("optional(bfloat16[1])", [2], np.array([2], ml_dtypes.bfloat16)),
        ("optional(seq(int64[1]))", [], []),
        ("map(int64, float)", {0: 0.1}, {0: float(np.float32(0.1))}),
        ("map(int64, float)", {}, {}),
        ("map(int64, double)", {-(2**63): 0.1}, {-(2**63): 0.1}),
        ("map(string, int64)", {"é\0": 2**63 - 1}, {"é\0": 2**63 - 1}),
        ("map(int64, string)", {1: "é"}, {1: "é"}),
        ("map(string, float)", {b"\xff": 1.0}, {b"\xff": 1.0}),
        (
            "seq(map(string, float))",
            [{"a": 1, "b": 2}, {"b": 3, "a": 4}],
            [{"a": 1.0, "b": 2.0}, {"a": 4.0, "b": 3.0}],
        ),
        ("seq(map(int64, float))", [{1: 1, 2: 2}, {3: 3}, {}], [{1: 1.0, 2: 2.0}, {3: 3.0}, {}]),
        ("seq(map(int64, float))", [], []),
    ],
)
@pytest.mark.parametrize("beside", [{}, {"half": "bfloat16[1]", "absent": "optional(float)"}])
def test_awkward_values_arrive_whole_alone_and_beside_an_exotic_output(info, given, expected, beside):
    feeds = {"x": given} | ({"half": [3]} if beside else {})
    outputs = session(passing_through(x=info, **beside)).run(feeds)
    assert_same(outputs["x"], expected)
    if beside:
        assert_same([outputs["half"], outputs["absent"]], [np.array([3], ml_dtypes.bfloat16), None])


@pytest.mark.parametrize(
    ("info", "given"),
    [("string[1]", strings(None)), ("float", floats(1, 2)), ("float[0]", floats(1)), ("int64[1]", [1.7])],
)
def test_what_onnxruntime_would_run_wrongly_is_refused(info, given):
    with pytest.raises(ValidationError):
        session(passing_through(x=info)).run([given])


def test_a_sequence_item_of_the_wrong_shape_is_a_finding():
    model = passing_through(x="seq(float[2])")
    with pytest.raises(ValidationError, match=r"x\[1\]"):
        session(model, dims="error").run([[[1, 2], [3]]])
    with pytest.warns(SignatureWarning, match=r"x\[1\]"):
        session(model).run([[[1, 2], [3]]])


def test_kernels_compute_on_maps_that_the_python_package_cannot_feed():
    vectorize = session(
        "g(map(string, int64) counts) => (int64[1,2] y)"
        ' { y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(counts) }'
    )
    assert_same(vectorize.run([{"b": 2**62 + 1}])["y"], np.array([[0, 2**62 + 1]]))
    assert_same(vectorize.run([{}])["y"], np.array([[0, 0]]))


def test_a_constant_string_that_is_not_utf8_comes_out_as_bytes():
    text = helper.make_tensor("", ElementType.STRING.code, [2], [b"\xff", b"ok"])
    constant = built([helper.make_node("Constant", [], ["y"], value=text)], {}, {"y": "string[2]"})
    assert_same(session(constant).run({})["y"], strings(b"\xff", "ok"))


def test_without_the_c_library_the_refusal_names_the_value(monkeypatch):
    def absent():
        raise UnsupportedError("this build comes without it")

    monkeypatch.setattr(_library, "api", absent)
    maps = session(passing_through(x="map(int64, float)"))
    with pytest.raises(UnsupportedError, match="only non-empty maps of floats.*comes without it"):
        maps.run([{}])
    assert maps.run([{1: 2}])["x"] == {1: 2.0}


@pytest.mark.parametrize(
    "info", [*(f"{e}[1]" for e in sorted(NEVER)), "seq(seq(float))", "map(int32, float)"]
)
def test_types_that_onnxruntime_lacks_are_unsupported(info):
    with pytest.raises(UnsupportedError):
        session(passing_through(x=info))


SPARSE = [
    SparseTensor(floats(1, 2), [1, 5], (2, 3)),
    SparseTensor(floats(1, 2), [[0, 1], [1, 2]], (2, 3)),
    SparseTensor(floats(7), [[1, 0, 2]], (2, 2, 3)),
    SparseTensor(floats(), np.zeros(0, np.int64), (2, 3)),
]


@pytest.mark.parametrize("x", SPARSE)
@pytest.mark.parametrize("beside", [{}, {"half": "bfloat16"}])
def test_sparse_tensors_go_in_and_out(x, beside):
    through = session(passing_through(x="sparse_tensor(float[])", **beside))
    result = through.run({"x": x} | dict.fromkeys(beside, 1))["x"]
    assert_same(result.to_dense(), x.to_dense())
    assert not np.shares_memory(result.values, x.values)


@pytest.mark.parametrize("element", sorted(set(CARRIED) - ADDED_LATER))
def test_a_sparse_tensor_of_any_type_crosses_or_is_unsupported(element):
    x = SparseTensor(sample(parse(f"{element}[2]"), seed=1), [0, 2], (3,))
    kind = ElementType[element.upper()]
    if kind.is_native and element not in ("bool", "string", "float16"):
        assert_same(session(passing_through(x=f"sparse_tensor({element}[3])")).run([x])["x"], x)
    else:
        with pytest.raises(UnsupportedError):
            session(passing_through(x=f"sparse_tensor({element}[3])")).run([x])


@pytest.mark.parametrize("x", SPARSE[:2])
def test_a_kernel_computes_on_a_sparse_input(x):
    node = helper.make_node("SparseToDenseMatMul", ["a", "b"], ["y"], domain="com.microsoft")
    product = built([node], {"a": "sparse_tensor(float[2,3])", "b": "float[3,2]"}, {"y": "float[2,2]"})
    b = np.arange(6, dtype=np.float32).reshape(3, 2)
    assert_same(session(product).run([x, b])["y"], x.to_dense() @ b)


@pytest.mark.parametrize("element", CARRIED)
@pytest.mark.parametrize("shape", ["", "[0]", "[3,3]"])
def test_to_ort_and_from_ort_are_inverses_for_tensors(element, shape):
    skip_if_unknown(element)
    info = parse(f"{element}{shape}")
    x = sample(info, seed=2).T
    value = to_ort(x, info)
    assert (value.data_type(), value.shape()) == (f"tensor({element})", list(x.shape))
    assert_same(from_ort(value, info), x)
    assert_same(from_ort(to_ort(x)), x)


@pytest.mark.parametrize(
    ("info", "value"),
    [
        ("seq(float[?])", [floats(1), floats(), floats(2, 3)]),
        ("seq(int64[?])", []),
        ("seq(string[?])", [strings("a\0", "é")]),
        ("seq(map(string, float))", [{"a": 1.0, "b": 2.0}, {"b": 3.0, "a": 4.0}]),
        ("optional(float[1])", floats(1)),
        ("optional(float[1])", None),
        ("optional(seq(float[1]))", None),
        ("sparse_tensor(float[2,3])", SPARSE[1]),
    ],
)
def test_to_ort_and_from_ort_are_inverses_for_containers(info, value):
    assert_same(from_ort(to_ort(value, parse(info)), parse(info)), value)
    assert_same(from_ort(to_ort(value, parse(info))), value)


def test_an_ort_value_shares_and_keeps_the_array():
    x = np.arange(1 << 16, dtype=np.float32)
    x.flags.writeable = False
    back = from_ort(to_ort(x))
    assert np.shares_memory(back, x)
    assert not back.flags.writeable
    del x
    gc.collect()
    np.zeros(1 << 16, np.float32)
    assert_same(back, np.arange(1 << 16, dtype=np.float32))


def test_plain_onnxruntime_takes_what_to_ort_makes():
    model = built([helper.make_node("Cast", ["x"], ["y"], to=1)], {"x": "bfloat16[2,2]"}, {"y": "float[2,2]"})
    x = np.arange(4).astype(ml_dtypes.bfloat16).reshape(2, 2).T
    (y,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": to_ort(x)})
    assert_same(y, floats([0, 2], [1, 3]))


@pytest.mark.parametrize(
    ("info", "value"),
    [
        ("complex64[1]", [1j]),
        ("float6e2m3[1]", [1]),
        ("map(int64, float)", {1: 1}),
        ("seq(bfloat16[1])", [[1]]),
        ("seq(seq(float[1]))", []),
        ("seq(map(int64, float))", [{1: 1}, {2: 2}]),
    ],
)
def test_to_ort_says_what_it_cannot_make(info, value):
    with pytest.raises(UnsupportedError):
        to_ort(value, parse(info))


def test_from_ort_enforces_kind_and_element_type():
    absent = to_ort(None, parse("optional(float)"))
    for value, info in (
        (to_ort(floats(1)), "double[1]"),
        (to_ort(floats(1)), "seq(float)"),
        (absent, "float"),
    ):
        with pytest.raises(ValidationError):
            from_ort(value, parse(info))
    with pytest.raises(ValidationError, match="an OrtValue"):
        from_ort(floats(1))


def overwrite_freed_memory(like):
    gc.collect()
    return [np.full_like(like, 7) for _ in range(50)]


def test_a_strided_input_that_is_also_an_output_outlives_the_call():
    x = sample(parse("bfloat16[25,40]")).T
    result = session(passing_through(x="bfloat16[?,?]")).run([x])["x"]
    _held = overwrite_freed_memory(x)
    assert_same(result, x)


@pytest.mark.parametrize("declared", ["float[]", "optional(float[])"])
def test_an_array_from_the_ort_value_outlives_it(declared):
    array = to_ort(list(range(1000)), parse(declared)).numpy()
    _held = overwrite_freed_memory(array)
    assert_same(array, np.arange(1000, dtype=np.float32))


@pytest.mark.parametrize("shape", ["[1]", "[?,1]"])
@pytest.mark.parametrize("element", ["float", "double"])
def test_a_map_declared_as_skl2onnx_does_takes_scalars_and_arrays_of_one(element, shape):
    node = helper.make_node("DictVectorizer", ["x"], ["y"], domain="ai.onnx.ml", int64_vocabulary=range(8))
    vectorizer = session(built([node], {"x": f"map(int64, {element}{shape})"}, {"y": f"{element}[1,8]"}))
    row = [[0, 0, 1.5, 0, 0, 0, 0, 0]]
    assert vectorizer.run([{2: 1.5}])["y"].tolist() == row
    assert vectorizer.run([{2: [1.5] if shape == "[1]" else [[1.5]]}])["y"].tolist() == row
