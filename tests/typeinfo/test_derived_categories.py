"""The categories, keys and multiples that a graph proves. onnxruntime judges which calls work."""

import itertools

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxbind import Signature
from tests.paths import PIPELINES
from tests.small_graphs import model, runs, runtime

STRICT = "OneHotEncoder<cats_int64s = [1, 2], zeros = 0>"
OTHER = "OneHotEncoder<cats_int64s = [2, 3], zeros = 0>"
LENIENT = "OneHotEncoder<cats_int64s = [2, 3]>"
TEXTS = 'OneHotEncoder<cats_strings = ["a", "b"], zeros = 0>'
CODES = "LabelEncoder<keys_int64s = [4, 5, 6], values_int64s = [1, 2, 3]"
STORED = """int64[1] first = {0}, int64[1] second = {1}, int64[1] third = {2}, int64[1] last = {-1},
    int64 two = {2}, int64 six = {6}, int64 zero = {0}, int64[2] column = {-1, 1},
    int64[1,1] sizes = {1}"""
TEXT_CONSTANTS = 'string fill = {"a"}, string none = {""}'
MAPPER = 'CategoryMapper<cats_strings = ["b", "c"], default_int64 = 0, default_string = ""'
HALVES = "a, b = Split<axis = 1>(x)"
CITIES = ("Lima", "Oslo", "Paris", "Rome", "São Paulo")
PLANS = ("basic", "plus", "pro")


def derived(source):
    return Signature.from_model(source, derive=True).constraints


def working_values(made, candidates):
    """The values that occur in some call of one or two rows that onnxruntime runs."""
    session = runtime(made)
    width = made.graph.input[0].type.tensor_type.shape.dim[1].dim_value or 2
    dtype = onnx.helper.tensor_dtype_to_np_dtype(made.graph.input[0].type.tensor_type.elem_type)
    rows = [list(row) for row in itertools.product(candidates, repeat=width)]
    working = [row for row in rows if runs(session, {"x": np.array([row], dtype)})]
    second = [row for row in rows if working and runs(session, {"x": np.array([working[0], row], dtype)})]
    return {value for row in working + second for value in row}


@pytest.mark.parametrize(
    ("declared", "nodes", "expected"),
    [
        ("int64[n,1]", f"y = {STRICT}(x)", (1, 2)),
        ("int64[n,m]", f"y = {STRICT}(x); y2 = Neg(x)", (1, 2)),
        ("int32[n,2]", f"a = Cast<to = 6>(x); b = Cast<to = 7>(a); y = {STRICT}(b)", (1, 2)),
        ("int64[n,2]", f"a = Cast<to = 1>(x); y = {STRICT}(a)", (1, 2)),
        ("int64[n,2]", f"a = Reshape(x, column); b = Identity(a); y = {STRICT}(b)", (1, 2)),
        ("int64[n,1]", f"y = {STRICT}(x); y2 = {OTHER}(x)", (2,)),
        ("int64[n,1]", f"y = {STRICT}(x); y2 = {LENIENT}(x)", (1, 2)),
        ("int64[n,2]", f"{HALVES}; y = {STRICT}(a); y2 = {OTHER}(b)", (1, 2, 3)),
        ("int64[n,2]", f"{HALVES}; y = {STRICT}(a); y2 = {STRICT}(b); y3 = {LENIENT}(x)", (1, 2)),
        ("int64[n,1]", f"a = Gather<axis = 1>(x, last); y = {STRICT}(a)", (1, 2)),
        ("int64[n,1]", f"a = {CODES}>(x); y = {STRICT}(a)", (4, 5)),
        ("int64[n,1]", f"a = {CODES}>(x); b = Cast<to = 1>(a); y = {OTHER}(b)", (5, 6)),
        (
            "int64[n,1]",
            f"a = {CODES}>(x); b = LabelEncoder<keys_int64s = [3], values_int64s = [1]>(a); y = {STRICT}(b)",
            (6,),
        ),
        (
            "int64[n,1]",
            f"a = Imputer<imputed_value_int64s = [1], replaced_value_int64 = 6>(x); y = {STRICT}(a)",
            (1, 2, 6),
        ),
        ("int64[n,1]", f"a = Equal(six, x); b = Where(a, two, x); y = {STRICT}(b)", (1, 2, 6)),
        ("int64[n,1]", f"a = Equal(x, six); c = Not(a); b = Where(c, x, two); y = {STRICT}(b)", (1, 2, 6)),
        (
            "int64[n,1]",
            f"a = {MAPPER}, cats_int64s = [4, 5]>(x); y = {TEXTS}(a)",
            (4,),
        ),
        (
            "string[n,1]",
            f"a = {MAPPER}, cats_int64s = [2, 5]>(x); y = {STRICT}(a)",
            ("b",),
        ),
        ("string[n,1]", f"a = Cast<to = 8>(x); y = {TEXTS}(a)", ("a", "b")),
        ("string[n,1]", f"t = Equal(x, none); b = Where(t, fill, x); y = {TEXTS}(b)", ("", "a", "b")),
    ],
)
def test_a_strict_list_has_just_the_values_that_run(declared, nodes, expected):
    made = model(f"{declared} x", nodes, f"{STORED}, {TEXT_CONSTANTS}", opset=19 if "none" in nodes else 17)
    constraints = derived(made)
    assert sorted(constraints.categories["x"]) == list(expected)
    assert not constraints.lenient
    candidates = ["", "a", "b", "c", "d"] if "string" in declared else range(8)
    assert working_values(made, candidates) == set(expected)


@pytest.mark.parametrize(
    ("declared", "nodes", "expected", "stranger"),
    [
        ("int64[n,1]", f"y = {LENIENT}(x); y2 = Shape(x)", (2, 3), 7),
        ("int64[n,1]", f"y = {CODES}>(x)", (4, 5, 6), 7),
        ("int64[n,1]", f"a = {CODES}, default_int64 = 1>(x); y = {STRICT}(a)", (4, 5), 7),
        ("int64[n,1]", f"y = {LENIENT}(x); unused = {STRICT}(x)", (2, 3), 2),
        ("int64[n,2]", f"{HALVES}; y = {STRICT}(a); y2 = {LENIENT}(b)", (1, 2, 3), 7),
        ("int64[n,1]", f"a = Gather(x, first); y = {STRICT}(a)", (1, 2), 7),
        ("int64[n,1]", f"a = Slice(x, first, second); y = {STRICT}(a)", (1, 2), 7),
        ("int64[n,2]", f"a = Reshape(x, last); b = Gather(a, first); y = {STRICT}(b)", (1, 2), 7),
        ("int64[n,1]", f"a = Cast<to = 6>(x); b = Cast<to = 7>(a); y = {STRICT}(b)", (1, 2), 2**32 + 1),
        ("float[n,1]", f"a = Cast<to = 7>(x); y = {STRICT}(a)", (1, 2), 1.5),
    ],
)
def test_a_list_is_lenient_if_another_value_runs(declared, nodes, expected, stranger):
    made = model(f"{declared} x", nodes, STORED)
    constraints = derived(made)
    assert constraints.categories == {"x": expected}
    assert constraints.lenient == {"x"}
    shape = (-1, int(declared[-2]))
    values = np.array([expected[0], stranger], np.float32 if "float" in declared else np.int64)
    assert runs(runtime(made), {"x": values.reshape(shape)})


def test_texts_that_an_encoder_makes_and_a_cast_reads_are_not_followed():
    encoder = 'LabelEncoder<keys_int64s = [4], values_strings = ["1"], default_string = "2">'
    made = model("int64[n] x", f"a = {encoder}(x); b = Cast<to = 7>(a); y = {STRICT}(b)")
    assert runs(runtime(made), {"x": np.array([7])})
    assert derived(made).lenient == {"x"}


def test_integers_that_a_float_cannot_tell_apart_are_lenient():
    nodes = "a = Cast<to = 1>(x); y = OneHotEncoder<cats_int64s = [16777216], zeros = 0>(a)"
    made = model("int64[n] x", nodes)
    assert runs(runtime(made), {"x": np.array([2**24 + 1])})
    assert derived(made).lenient == {"x"}


@pytest.mark.parametrize(
    ("declared", "nodes"),
    [
        ("int64[n,2]", f"{HALVES}; y = {STRICT}(a); y2 = Neg(b)"),
        ("int64[n,2]", f"{HALVES}; y = {STRICT}(a); y2 = {STRICT}(a)"),
        ("int64[n,m]", f"a = Gather<axis = 1>(x, first); y = {STRICT}(a)"),
        ("int64[n,1]", f"y = {LENIENT}(x); y2 = Neg(x)"),
        ("int64[n,1]", f"y = {LENIENT}(x); y2 = Identity(x)"),
        ("int64[n,1]", f"b = Abs(sizes); c = Concat<axis = 1>(b, x); y = Neg(c); y2 = {LENIENT}(x)"),
        ("int64[n,1]", f"a = Neg(x); y = {STRICT}(a)"),
        ("int64[n,1]", f"a = Cast<to = 9>(x); b = Cast<to = 7>(a); y = {STRICT}(b)"),
        ("int64[n,1]", f"a = Cast<to = 8>(x); y = {TEXTS}(a)"),
        ("int64[n,1]", f"a = Less(x, two); b = Where(a, x, two); y = {STRICT}(b)"),
        ("int64[n,1]", f"a = Equal(x, two); b = Where(a, x, two); y = {STRICT}(b)"),
        (
            "int64[n,2]",
            f"{HALVES}; c = Equal(a, six); d = Where(c, two, b); y = {STRICT}(d); y2 = {OTHER}(a)",
        ),
        ("float[n,1]", "y = LabelEncoder<keys_floats = [0.5, 1.0], values_int64s = [1, 2]>(x)"),
    ],
)
def test_an_input_that_takes_more_than_categories_has_no_list(declared, nodes):
    made = model(f"{declared} x", nodes, STORED)
    runtime(made)
    assert derived(made).categories == {}


STEPS = [
    "Identity({})",
    "Transpose({})",
    "Flatten({})",
    "Reshape({}, column)",
    "Concat<axis = 1>({0}, {0})",
    "Concat<axis = 0>({0}, {0})",
    "Concat<axis = -1>({}, x)",
    "Gather<axis = 1>({}, first)",
    "Gather<axis = -1>({}, last)",
    "Gather({}, first)",
    "ArrayFeatureExtractor({}, first)",
    "Slice({}, second, third, second)",
    "Slice({}, first, second, first)",
    "Imputer<imputed_value_int64s = [2], replaced_value_int64 = 0>({})",
    "LabelEncoder<keys_int64s = [0, 1, 3], values_int64s = [1, 3, 2]>({})",
    "LabelEncoder<keys_int64s = [0, 1], values_int64s = [0, 1], default_int64 = 2>({})",
]


@settings(max_examples=150)
@given(
    st.integers(1, 2),
    st.lists(
        st.tuples(
            st.lists(st.sampled_from(STEPS), max_size=3), st.sampled_from([STRICT, STRICT, OTHER, LENIENT])
        ),
        min_size=1,
        max_size=3,
    ),
)
def test_a_strict_list_refuses_no_call_that_runs(width, branches):
    nodes = []
    for branch, (steps, encoder) in enumerate(branches):
        name = "x"
        for step in steps:
            nodes.append(f"v{len(nodes)} = {step.format(name)}")
            name = f"v{len(nodes) - 1}"
        nodes.append(f"y{branch} = {encoder}({name})")
    made = model(f"int64[n,{width}] x", ";".join(nodes), STORED)
    constraints = derived(made)
    if "x" in constraints.categories and not constraints.lenient:
        assert working_values(made, range(5)) <= set(constraints.categories["x"])


@pytest.mark.parametrize(
    ("name", "categories", "lenient"),
    [
        ("columns_logistic", {"city": CITIES, "plan": PLANS, "branch": (101, 205, 310, 999)}, {"branch"}),
        ("columns_forest", {"city": CITIES, "plan": PLANS}, {"city", "plan"}),
        ("matrix_strings_logistic", {"X": ("", *CITIES, *PLANS)}, set()),
        ("matrix_mixed_ridge", {}, set()),
        ("binned_logistic", {}, set()),
        ("tfidf_logistic", {}, set()),
    ],
)
def test_the_categories_of_real_pipelines(name, categories, lenient):
    constraints = derived(PIPELINES / f"{name}.onnx")
    assert constraints.categories == categories
    assert constraints.lenient == lenient


def test_a_map_has_keys_and_no_categories():
    constraints = derived(PIPELINES / "dictionary_trees.onnx")
    assert constraints.keys == {"X": ("age", *(f"city={city}" for city in CITIES), "income", "rate")}
    assert constraints.categories == {}


@pytest.mark.parametrize(
    ("declared", "attributes", "version", "expected"),
    [
        ("string[n]", 'classes_strings = ["a", "b"], default_int64 = 0', 1, ("a", "b")),
        ("string[n]", 'keys_tensor = string[2] {"a", "b"}, values_tensor = int16[2] {1, 2}', 4, ("a", "b")),
        ("float[n]", "keys_floats = [3.0, 4.0], values_floats = [0.5, 1.5]", 3, (3, 4)),
    ],
)
def test_each_version_of_label_encoder_is_read(declared, attributes, version, expected):
    made = model(f"{declared} x", f"y = LabelEncoder<{attributes}>(x)", classical=version)
    assert derived(made).categories == {"x": expected}


def test_a_file_gives_long_lists_as_the_loaded_model_does():
    counted = ", ".join(map(str, range(300)))
    encoder = f"LabelEncoder<keys_floats = [{counted.replace(',', '.0,')}.0], values_int64s = [{counted}]>"
    nodes = f"a = ArrayFeatureExtractor(x, all); y = {encoder}(a)"
    made = model("float[n,300] x", nodes, f"int64[300] all = {{{counted}}}")
    assert derived(made.SerializeToString()).categories == {"x": tuple(range(300))}


def test_stated_categories_win_and_are_strict():
    made = onnx.load(PIPELINES / "columns_forest.onnx")
    made.metadata_props.add(
        key="onnxbind.constraints", value='{"format": 2, "categories": {"plan": ["pro"]}}'
    )
    constraints = derived(made)
    assert constraints.categories == {"city": CITIES, "plan": ("pro",)}
    assert constraints.lenient == {"city"}


@pytest.mark.parametrize(
    ("nodes", "opset", "expected"),
    [
        ("y = SpaceToDepth<blocksize = 2>(x)", 17, {"h": 2, "w": 2}),
        ("y = SpaceToDepth<blocksize = 2>(x); y2, y3, y4 = Split<axis = 2>(x)", 17, {"h": 6, "w": 2}),
        ("y, y2 = Split<axis = -1>(x)", 17, {"w": 2}),
        ("y, y2 = Split<axis = 2, num_outputs = 2>(x)", 18, {}),
    ],
)
def test_multiples_are_the_sizes_that_run(nodes, opset, expected):
    made = model("float[1,1,h,w] x", nodes, opset=opset)
    assert derived(made).multiples == expected
    session = runtime(made)
    for height, width in itertools.product(range(2, 8), repeat=2):
        fits = height % expected.get("h", 1) == 0 and width % expected.get("w", 1) == 0
        assert runs(session, {"x": np.zeros((1, 1, height, width), np.float32)}) == fits


@pytest.mark.parametrize(("split", "opset"), [("Split(x, sizes)", 17), ("Split<split = [1, 2]>(x)", 11)])
def test_a_split_into_given_sizes_has_no_multiple(split, opset):
    assert derived(model("float[n] x", f"y, y2 = {split}", "int64[2] sizes = {1, 2}", opset)).multiples == {}
