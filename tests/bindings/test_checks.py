"""What a binding refuses, and in which words. A `Session` is the oracle."""

import json
import warnings

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from onnxbind import Session, Signature, ValidationError
from onnxbind.editing import edit
from onnxbind.graphs import state_constraints
from onnxbind.typeinfo import Constraints
from onnxbind.values import SparseTensor
from tests.bindings.programs import Failed, Job, Raw, Script, in_each_language, outcome, through
from tests.sessions.models import built, model, passing_through

pytestmark = pytest.mark.slow


def echo(stated=None, **types):
    nodes = [helper.make_node("Identity", [name], [f"{name}_out"]) for name in types]
    result = built(nodes, types, {f"{name}_out": text for name, text in types.items()})
    return stating(result, stated) if stated else result


def stating(graph, stated):
    state_constraints(graph, Constraints(**stated))
    return graph


def each_x(values, dtype):
    return [{"x": np.array(value, dtype)} for value in values]


def ones(*shape):
    return np.ones(shape, np.float32)


def ranged(text, low, high, values, dtype):
    return Job(echo({"ranges": {"x": (low, high)}}, x=text), each_x(values, dtype))


def categorised(text, categories, values, dtype, **more):
    return Job(echo({"categories": {"x": categories}, **more}, x=text), each_x(values, dtype))


def in_columns(text, values, dtype, categories):
    columns = {
        1: {"categories": categories, "lenient": False},
        0: {"categories": categories, "lenient": True},
    }
    return Job(echo({"column_categories": {"x": columns}}, x=text), each_x(values, dtype))


SHARING = {"a": "float[n,m]", "b": "float[n]"}
FLOATS = [0.1, 0, -1e-5, 0.30000001, 1e-4 - 1, 20, 999999, 1e6, 1.5e22, np.nan, np.inf, -np.inf]
MAP = "map(string, float)"
AS_IN_A_SESSION = {
    "shapes": Job(
        echo(x="float[?,2,3]"),
        [{"x": ones(*shape)} for shape in [(0, 2, 3), (2, 3), (1, 2, 4), (1, 3, 2), ()]],
    ),
    "scalar": Job(echo(x="int64"), each_x([1, [1]], np.int64)),
    "any rank": Job(echo(x="float[]"), [{"x": ones()}, {"x": ones(1, 2)}]),
    "odd dims": Job(echo(x='float["a + b",-1,0]'), [{"x": ones(3, 2, 0)}, {"x": ones(3, 2, 1)}]),
    "several": Job(
        echo(**SHARING),
        [{}, {"b": ones(1)}, {"a": ones(1), "b": ones(1, 1)}, {"a": ones(1, 1), "b": ones(2)}],
    ),
    "optional": Job(echo(x="optional(float[2])"), [{}, {"x": None}, {"x": ones(2)}, {"x": ones(3)}]),
    "passed through": Job(
        passing_through(x="float[?]", y="optional(float[?])"), [{"x": ones(2), "y": ones(3)}]
    ),
    "untrue items": Job(echo(x="seq(float[2])"), [{"x": [ones(3), ones(1, 2)]}]),
    "float": ranged("float[?]", 0, 0.1, [[each] for each in FLOATS], np.float32),
    "double": ranged("double[?]", 0, 0.1, [[each] for each in [*FLOATS, 1e15, 1e16]], np.float64),
    "open end": ranged("float", 1, None, [np.inf, 1, 0.5, -0.0, np.nan], np.float32),
    "other open end": ranged("double", None, 1e-7, [-np.inf, 1e-7, 1e-6], np.float64),
    "places": ranged("int32[?,?,?]", -1, 1.5, [[[[0, 1, -1]], [[0, 2, -2]]], np.zeros((0, 1, 1))], np.int32),
    "int64": ranged("int64[?]", -(2**63), 2**53, [[2**53, -(2**63)], [2**53 + 1]], np.int64),
    "uint64": ranged("uint64[?]", 2**63, None, [[2**63, 2**64 - 1], [2**63 - 1]], np.uint64),
    "uint8": ranged("uint8[?]", -5, 100, [[0, 100], [101]], np.uint8),
    "nothing fits": ranged("int8[?]", 200, 300, [[127], []], np.int8),
    "float16": ranged("float16[?]", -1, 0.1, [[0.1, -1], [0.3], [-2]], np.float16),
    "texts": categorised(
        "string[?,?]",
        ["Oslo", "São Paulo", "it's"],
        [[["São Paulo", "it's"]], [["Oslo", "Lima", "x"]], [[" OSLO"]], [["don't"]]],
        object,
    ),
    "numbers": categorised("int64[?]", [3, 2**62 + 1], [[3, 2**62 + 1], [2**62]], np.int64),
    "whole floats": categorised("float[?]", [0, 12], [[-0.0, 12], [12.5], [np.nan]], np.float32),
    "lenient": categorised("int32[?]", [1], [[2]], np.int32, lenient=["x"]),
    "text column": in_columns("string[?,2]", [[["z", "a"]], [["a", "a"], ["a", "q"]]], object, ["a", "b"]),
    "float column": in_columns(
        "float[?,2]", [[[9, 12.5], [9, 23.5], [9, np.nan]], [[12, 12], [12, 14]]], np.float32, [12, 24]
    ),
    "sizes": Job(
        echo({"ranges": {"n": (2, 4.5), "m": (None, 9)}, "multiples": {"m": 3}}, **SHARING),
        [
            {"a": ones(n, m), "b": ones(n)}
            for n, m in [(2, 0), (4, 9), (1, 3), (5, 3), (2, 4), (2, 12), (1, 1)]
        ],
    ),
    "in a sequence": Job(
        echo({"ranges": {"x": (0, 1), "n": (1, 2)}}, x="seq(float[n])"),
        [
            {"x": [ones(1), ones(2)]},
            {"x": [ones(1), 2 * ones(2)]},
            {"x": [ones(1), ones(3)]},
            {"x": [ones()]},
        ],
    ),
    "in an optional": Job(echo({"ranges": {"x": (0, 1)}}, x="optional(float[?])"), [{}, {"x": 2 * ones(1)}]),
    "in a map": Job(
        stating(passing_through(x=MAP), {"ranges": {"x": (0, 1)}}),
        [{"x": {"a": 1.0}}, {"x": {"a": 20.1, "b": 3.0}}],
    ),
    "only derived": Job(
        model("g(int64[?] x) => (float[?] y) <float[3] table = {1, 2, 3}> { y = Gather(table, x) }"),
        each_x([[-1, 2]], np.int64),
    ),
}


def in_a_session(job, results):
    """Pairs of each step's outcome and of the one that a session has."""
    session = Session(job.model)
    for call, result in zip(job.steps, results, strict=True):
        try:
            with warnings.catch_warnings(action="ignore"):
                expected = session.run(call)
        except ValidationError as error:
            yield result, Failed("run", str(error))
        else:
            yield outcome(result, expected, session.signature), "passed"


@in_each_language
def test_a_call_is_refused_as_a_session_refuses_it(language, tmp_path):
    jobs = dict(AS_IN_A_SESSION)
    if language == "cpp":
        jobs["bfloat16"] = ranged("bfloat16[?]", 0, 1, [[0.5], [1.3]], ml_dtypes.bfloat16)
        jobs["a NUL"] = categorised("string[?]", ["a\0b"], [["a\0b"], ["zzz"]], object)
        jobs["integer keys"] = Job(
            stating(passing_through(x="map(int64, string)"), {"categories": {"x": ["a"]}}),
            [{"x": {-3: "a"}}, {"x": {-3: "zz"}}],
        )
    results = through(language, jobs, tmp_path)
    pairs = {name: list(in_a_session(job, results[name])) for name, job in jobs.items()}
    assert {name: pair for name, found in pairs.items() for pair in found if pair[0] != pair[1]} == {}
    assert sum(isinstance(expected, Failed) for found in pairs.values() for _, expected in found) > 55


def messages(language, table, tmp_path):
    """Rows are a type, a value, and the message that it must get. Gives the rows whose message differs."""
    steps = {}
    for text, value, _ in table:
        steps.setdefault(text, []).append({"x": value})
    jobs = {text: Job(passing_through(x=text), calls) for text, calls in steps.items()}
    results = {text: iter(found) for text, found in through(language, jobs, tmp_path).items()}
    found = [(getattr(next(results[text]), "message", "passed"), expected) for text, _, expected in table]
    return [pair for pair in found if pair[0] != pair[1]]


NO_SIZES = "x: expected a shape that is a list of sizes, each 0 or more, got "
MALFORMED = [
    ("float[?,2]", Raw(ones(3), (2, 2)), "x: expected the 4 items of shape [2, 2], got data of shape [3]"),
    ("float[?,2]", Raw(ones(5), (2, 2)), "x: expected the 4 items of shape [2, 2], got data of shape [5]"),
    ("float[?,2]", Raw(ones(2), (-1, 2)), NO_SIZES + "[-1, 2]"),
    ("float[]", Raw(ones(2), (-1, -2)), NO_SIZES + "[-1, -2]"),
    ("float[]", Raw(ones(2), ()), "x: expected the 1 items of shape [], got data of shape [2]"),
    ("float[]", Raw(ones(0), (2**32, 0)), "passed"),
    ("string[?]", Raw(np.array(["a"]), (2,)), "x: expected the 2 items of shape [2], got data of shape [1]"),
    (
        "seq(float[?])",
        [ones(1), Raw(ones(1), (2,))],
        "x[1]: expected the 2 items of shape [2], got data of shape [1]",
    ),
]


def sparse(indices, values=2):
    return ones(values), np.array(indices, np.int64), np.array([2, 3], np.int64)


def test_cpp_refuses_data_that_does_not_fit_its_dims(tmp_path):
    disorder = "x: expected a rising index below 6 for each of its 2 values, got other indices"
    table = [
        *MALFORMED,
        (
            "float[]",
            Raw(ones(0), (2**32, 2**32)),
            f"x: expected the {9 * 10**18} items of shape [{2**32}, {2**32}], got data of shape [0]",
        ),
        (
            "optional(int4[?])",
            Raw(np.ones(3, ml_dtypes.int4), (5,)),
            "x: expected the 3 items of shape [5], got data of shape [2]",
        ),
        *(
            ("sparse_tensor(float[2,3])", sparse(indices), disorder)
            for indices in ([1], [1, 1], [-1, 1], [1, 6])
        ),
        ("sparse_tensor(float[2,3])", SparseTensor(ones(0), np.zeros(0, np.int64), (2, 3)), "passed"),
        (
            "sparse_tensor(float[3])",
            sparse([0, 1]),
            "x: expected float[3], got float[2,3]; the rank must be 1, not 2",
        ),
    ]
    assert messages("cpp", table, tmp_path) == []


def test_typescript_refuses_what_only_plain_javascript_can_give(tmp_path):
    unreadable = "expected a text without a NUL or a lone surrogate, got"
    table = [
        *(row for row in MALFORMED if row[2] != "passed"),
        ("float[?]", np.ones(1), "x: expected float[?], got double[1]; its data must be Float32Array"),
        (
            "int64[?]",
            np.ones(1, np.int32),
            "x: expected int64[?], got int32[1]; its data must be BigInt64Array",
        ),
        (
            "int32[?]",
            np.ones(1, np.uint64),
            "x: expected int32[?], got uint64[1]; its data must be Int32Array",
        ),
        ("float16[?]", ones(1), "x: expected float16[?], got float[1]; its data must be Uint16Array"),
        (
            "float[?]",
            Script("{data: [1], dims: [1]}"),
            "x: expected float[?], got array[1]; its data must be Float32Array",
        ),
        ("float[?]", Script("Float32Array.of(1)"), NO_SIZES + "undefined"),
        ("float[?]", Raw(ones(1), (0.5,)), NO_SIZES + "[0.5]"),
        ("float[?]", Script("new ort.Tensor(Float32Array.of(1))"), "passed"),
        (
            "float16[?]",
            Script("new ort.Tensor(Uint16Array.of(1))"),
            "x: expected float16[?], got uint16[1]; its type must be float16",
        ),
        ("bool[?]", np.uint8([1, 0, 2]), "x[2]: expected 0 or 1, got 2"),
        ("string[?]", Script("{data: ['a', 3], dims: [2]}"), f"x[1]: {unreadable} 3"),
        ("string[?]", Script(r"{data: ['\ud800'], dims: [1]}"), rf"x[0]: {unreadable} '\ud800'"),
        ("seq(float[?])", Script("new Map()"), "x: expected seq(float[?]), got map"),
        (
            "seq(float[?])",
            [np.ones(1)],
            "x[0]: expected float[?], got double[1]; its data must be Float32Array",
        ),
        ("seq(float[?])", Script("Array(1)"), NO_SIZES.replace("x:", "x[0]:") + "undefined"),
        ("optional(float[?])", Script("null"), "passed"),
        (MAP, Script("{a: 1}"), f"x: expected {MAP}, got object"),
        (MAP, Script("new Map([[3, 1]])"), "x[3]: expected a key of type string, got 3"),
        (MAP, Script(r"new Map([['\0', 1]])"), rf"x['\u0000']: {unreadable} '\u0000'"),
        (MAP, Script("new Map([['a', '1']])"), "x['a']: expected float, got '1'"),
        (MAP, Script("new Map([['a', 1e39]])"), "x['a']: expected float, got 1e+39"),
        (MAP, Script("new Map([['a', 0.1], ['b', NaN], ['c', -Infinity]])"), "passed"),
        (
            "map(int64, float)",
            Script("new Map([[2n ** 63n, 1]])"),
            f"x[{2**63}]: expected a key of type int64, got {2**63}",
        ),
        ("map(int8, float)", Script("new Map([[1.5, 1]])"), "x[1.5]: expected a key of type int8, got 1.5"),
    ]
    assert messages("typescript", table, tmp_path) == []


DEFAULTED = "g(float[1] x, float[1] w) => (float[1] y) <float[1] w = {100}> { y = Add(x, w) }"


def test_typescript_refuses_a_name_that_the_runtime_would_ignore(tmp_path):
    many = {f"x{index}": "float[1]" for index in range(10)}
    call = dict.fromkeys([*many, "z"], ones(1))
    jobs = {
        "default": Job(model(DEFAULTED), [{"x": ones(1)}, {"x": ones(1), "w": ones(1)}]),
        "many": Job(echo(**many), [call]),
    }
    results = through("typescript", jobs, tmp_path)
    assert results["default"][0]["y"].tolist() == [101]
    assert results["default"][1].message == "w: expected one of the inputs ('x'), got an unknown name"
    with pytest.raises(ValidationError) as caught:
        Session(jobs["many"].model).run(call)
    assert results["many"][0].message == str(caught.value)


def classifier(*classes, operator="Identity"):
    labels = ", ".join(map(json.dumps, classes))
    return model(f"""g(float[?,2] x) => (seq(map(string, float)) y) {{
        scores = {operator}(x)
        y = ai.onnx.ml.ZipMap<classlabels_strings = [{labels}]>(scores)
    }}""")


def declared(inputs="float[n,2] x", outputs="float[n,2] y", nodes="y = Identity(x)"):
    return model(f"g({inputs}) => ({outputs}) {{ {nodes} }}")


def with_columns(*columns):
    return edit(declared(), columns={"x": columns}, verify=False)


STATES_OTHERS = "onnxbind.constraints: expected the signature that was bound, got a breaking change; the file"
CAST = "y = Cast<to = 1>(x)"
# The bound model, the one that is loaded, and how the error starts; or None if it fits.
FILES = {
    "other names of sizes": (declared(), declared("float[m,?] x"), None),
    "any rank": (declared(), declared("float[] x", "float[] y"), None),
    "another output": (
        declared(),
        declared(outputs="float[n,2] z, float[n,2] y", nodes="y = Identity(x) z = Neg(x)"),
        None,
    ),
    "an output's size is fixed": (
        declared("float[1,2] x", "float[?,?] y"),
        declared("float[1,2] x", "float[1,2] y"),
        None,
    ),
    "an output's rank is fixed": (declared(outputs="float[] y"), declared(), None),
    "a default": (
        declared(),
        model(DEFAULTED.replace("[1] x", "[n,2] x").replace("[1] y", "[n,2] y").replace("100", "0")),
        None,
    ),
    "same columns": (with_columns("a", "b"), with_columns("a", "b"), None),
    "trained again": (classifier("a", "b"), classifier("a", "b", operator="Abs"), None),
    "element": (declared(), declared("double[n,2] x", nodes=CAST), "x: "),
    "output's element": (declared(), declared(outputs="double[n,2] y", nodes="y = Cast<to = 11>(x)"), "y: "),
    "size": (declared(outputs="float[?,?] y"), declared("float[n,3] x", "float[?,?] y"), "x: "),
    "fixed size": (declared(), declared("float[1,2] x"), "x: "),
    "fixed rank": (declared("float[] x", "float[] y"), declared(), "x: "),
    "rank": (declared(outputs="float[] y"), declared("float[n,2,1] x", "float[] y"), "x: "),
    "output's size": (
        declared(),
        declared(outputs="float[n,4] y", nodes="y = Concat<axis = 1>(x, x)"),
        "y: ",
    ),
    "input added": (declared(), declared("float[n,2] x, float[1] z"), "z: "),
    "input removed": (declared("float[n,2] x, float[1] z"), declared(), "z: "),
    "output removed": (declared(), declared(outputs="float[n,2] z", nodes="z = Neg(x)"), "y: "),
    "other columns": (with_columns("a", "b"), with_columns("b", "a"), STATES_OTHERS),
    "no columns": (with_columns("a", "b"), declared(), STATES_OTHERS),
}


@in_each_language
def test_a_file_that_does_not_fit_is_refused_when_it_is_loaded(language, tmp_path):
    table = dict(FILES)
    if language == "cpp":
        kinds = [
            "float[?]",
            "seq(float[?])",
            "seq(int64[?])",
            MAP,
            "map(int64, float)",
            "map(string, double)",
        ]
        kinds += ["optional(float[?])", "sparse_tensor(float[?])"]
        table |= {
            f"{a} as {b}": (passing_through(x=a), passing_through(x=b), "2 problems")
            for a in kinds
            for b in kinds
            if a != b
        }
        table["optional(float[?]) as float[?]"] = (
            passing_through(x="optional(float[?])"),
            passing_through(x="float[?]"),
            "x: ",
        )
        table["optional input"] = (declared(), declared("float[n,2] x, optional(float[1]) z"), None)
    else:
        table["other classes"] = (classifier("a", "b"), classifier("b", "a"), STATES_OTHERS)
    call = {"x": ones(1, 2)}
    jobs = {
        name: Job(bound, [] if start else [call], loads=other)
        for name, (bound, other, start) in table.items()
    }
    results = through(language, jobs, tmp_path)
    for name, (bound, _, start) in table.items():
        (result,) = results[name]
        if start is None:
            assert outcome(result, Session(bound).run(call), Signature.from_model(bound)) == "passed", name
        else:
            assert result.stage == "load", name
            assert result.message.startswith(start), name
            assert "expected the signature that was bound, got a breaking change" in result.message
