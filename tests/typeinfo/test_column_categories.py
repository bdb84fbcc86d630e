"""The categories of a matrix's single columns, wherever they reach. onnxruntime judges which calls work."""

import itertools
import json

import numpy as np
import onnx
import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st

from onnxbind import FormatError, Session, Signature, ValidationError
from onnxbind.bindings import generate
from onnxbind.editing import edit
from onnxbind.testing import feeds
from onnxbind.typeinfo import Constraints, parse
from onnxbind.values import json_schema, sample, validate
from tests.paths import PIPELINES
from tests.small_graphs import model, runs, runtime
from tests.typeinfo.test_derived_categories import HALVES, LENIENT, OTHER, STEPS, STORED, STRICT

MIXED = PIPELINES / "matrix_mixed_ridge.onnx"
STRINGS = PIPELINES / "matrix_strings_logistic.onnx"
NUMBERS = "Identity"


def hot(*values, lenient=False):
    kind = "strings" if isinstance(values[0], str) else "int64s"
    return f"OneHotEncoder<cats_{kind} = {json.dumps(values)}, zeros = {int(lenient)}>"


def matrix(element_type, *readers):
    """A model in which each column has its own reader."""
    nodes = [f"c{at} = Gather<axis = 1>(x, at{at}); y{at} = {each}(c{at})" for at, each in enumerate(readers)]
    stored = ", ".join(f"int64[1] at{at} = {{{at}}}" for at in range(len(readers)))
    return model(f"{element_type}[n,{len(readers)}] x", ";".join(nodes), stored)


def signature(source):
    return Signature.from_model(source, derive=True)


def changes(old, new):
    return [(change.rule, change.path) for change in signature(old).diff(signature(new))]


def is_valid(call, known):
    try:
        validate(call, known)
    except ValidationError:
        return False
    return True


def stating(made, **sections):
    made.metadata_props.add(key="onnxbind.constraints", value=json.dumps({"format": 2, **sections}))
    return made


def test_a_real_pipeline_has_a_list_for_each_column_of_codes():
    assert signature(MIXED).constraints.column_categories == {
        "X": {
            3: {"categories": (101, 205, 310, 999), "lenient": False},
            4: {"categories": (12, 24, 36), "lenient": False},
        }
    }


@pytest.mark.parametrize("other", ["Neg", hot(5, lenient=True)])
def test_a_lenient_column_that_is_also_read_with_the_rest_has_no_list(other):
    made = model("int64[n,2] x", f"{HALVES}; y = {STRICT}(a); y2 = {LENIENT}(b); y3 = {other}(x)", STORED)
    assert list(signature(made).constraints.column_categories["x"]) == [0]


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize(
    ("element_type", "first", "before", "after", "lost"),
    [
        ("float", NUMBERS, (1, 2, 3), (1, 2), "3"),
        ("int64", hot(3), (1, 2, 3), (1, 2), "3"),
        ("string", hot("red", "blue"), ("S", "red"), ("S",), "'red'"),
    ],
)
def test_a_column_that_loses_a_category_breaks(element_type, first, before, after, lost, lenient):
    old = signature(matrix(element_type, first, hot(*before, lenient=lenient)))
    new = signature(matrix(element_type, first, hot(*after, lenient=lenient)))
    [change] = Signature.from_json(json.loads(json.dumps(old.to_json()))).diff(new)
    assert change.breaking
    assert change.path == "x[:, 1]"
    assert str(change) == f"input 'x' column 1 has lost the category {lost} [category-removed]"


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ((hot(1), hot(2)), (hot(1), hot(2)), []),
        ((NUMBERS, NUMBERS), (NUMBERS, hot(2, lenient=True)), [("categories-stated", "x[:, 1]")]),
        ((hot(1), hot(2, 3)), (hot(1), hot(2)), [("category-removed", "x[:, 1]")]),
        ((hot(1), hot(2)), (hot(1), hot(2, lenient=True)), [("categories-relaxed", "x[:, 1]")]),
        ((NUMBERS, hot(2, lenient=True)), (NUMBERS, hot(2)), [("categories-enforced", "x[:, 1]")]),
        (
            (hot(1), NUMBERS),
            (NUMBERS, hot(1)),
            [("categories-enforced", "x[:, 1]"), ("categories-dropped", "x[:, 0]")],
        ),
        (
            (hot(1), hot(2)),
            (hot(2), hot(1)),
            list(itertools.product(["category-removed", "category-added"], ["x[:, 0]", "x[:, 1]"])),
        ),
    ],
)
def test_a_change_is_told_once_and_by_its_column(old, new, expected):
    assert changes(matrix("int64", *old), matrix("int64", *new)) == expected


def test_the_list_of_a_whole_input_counts_for_each_column():
    whole = model("int64[n,2] x", f"y0 = {hot(1, 2)}(x); y1 = Identity(x)")
    apart = matrix("int64", hot(1, 2), hot(2))
    assert changes(whole, apart) == [("category-removed", "x[:, 1]")]
    assert changes(apart, whole) == [("category-added", "x[:, 1]")]


def test_a_stated_list_narrows_the_columns():
    def narrowed(*second):
        return stating(matrix("int64", hot(1, 2), hot(*second, lenient=True)), categories={"x": [1, 3, 5]})

    assert changes(narrowed(3, 4), narrowed(3)) == []
    known = signature(narrowed(3, 4))
    assert np.unique(sample(known, dims={"n": 50})["x"], axis=0).tolist() == [[1, 3]]
    assert is_valid({"x": [[1, 5]]}, known)
    assert not is_valid({"x": [[2, 3]]}, known)
    bare = Signature(known.inputs, known.outputs, constraints=Constraints(categories={"x": [1, 3, 5]}))
    assert not any(change.breaking for change in known.diff(bare))


@pytest.mark.parametrize("path", [MIXED, STRINGS])
@pytest.mark.parametrize("derived", [False, True])
def test_a_file_of_an_earlier_release_raises_no_alarm(path, derived):
    data = Signature.from_model(path).to_json()
    if derived:
        data["constraints"] = Constraints(labels=signature(path).constraints.labels, derived=True).to_json()
    stored = Signature.from_json(data)
    assert stored.diff(signature(path)) == []
    assert signature(path).diff(stored) == []


def test_a_value_in_the_wrong_column_is_refused_by_row_and_column():
    call = {"X": np.array([["Oslo", "pro"], ["Rome", "Oslo"], ["Lima", "Lima"]], object)}
    assert not runs(runtime(onnx.load(STRINGS)), call)
    with pytest.raises(ValidationError) as caught:
        validate(call, signature(STRINGS))
    assert str(caught.value) == (
        "X[1, 1]: expected one of the categories of column 1 ('', 'basic', 'plus', 'pro'), "
        "got 'Oslo' (and 1 more)"
    )


def test_a_typo_is_told_once():
    with pytest.raises(ValidationError, match="did you mean 'Oslo'") as caught:
        validate({"X": [["oslo", "pro"]]}, signature(STRINGS))
    assert [problem.path for problem in caught.value.problems] == ["X[0, 0]"]


@pytest.mark.parametrize(
    ("code", "works"),
    [(-2, True), (3, True), (3.5, True), (-2.5, True), (np.nan, True), (4, False), (7.5, False)],
)
def test_a_float_is_refused_unless_it_may_become_a_code(code, works):
    imputer = "i = Imputer<imputed_value_floats = [3.0], replaced_value_float = nan>(x)"
    nodes = f"{imputer}; y, b = Split<axis = 1>(i); c = Cast<to = 7>(b); y2 = {hot(-2, 3)}(c)"
    made = model("float[n,2] x", nodes)
    call = {"x": np.array([[0.25, code]], np.float32)}
    assert runs(runtime(made), call) == works
    assert is_valid(call, signature(made)) == works


@pytest.mark.parametrize(
    ("nodes", "rows"),
    [
        (
            "i = Imputer<imputed_value_int64s = [2], replaced_value_int64 = 0>(x);"
            f"a, b = Split<axis = 1>(i); y = {STRICT}(a); y2 = {OTHER}(b)",
            [[0, 0]],
        ),
        (
            f"{HALVES}; y = {STRICT}(a); y2 = {OTHER}(b); c = Gather(a, first);"
            "d = LabelEncoder<keys_int64s = [1], values_int64s = [0], default_int64 = 2>(c);"
            f"y3 = {STRICT}(d)",
            [[2, 2], [1, 2]],
        ),
    ],
)
def test_a_value_that_is_imputed_or_not_looked_at_is_valid(nodes, rows):
    made = model("int64[n,2] x", nodes, STORED)
    assert runs(runtime(made), {"x": np.array(rows)})
    assert is_valid({"x": rows}, signature(made))


@settings(max_examples=150)
@given(
    st.sampled_from(["int64", "float"]),
    st.lists(
        st.tuples(st.lists(st.sampled_from(STEPS), max_size=3), st.sampled_from([STRICT, OTHER, LENIENT])),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from(["first", "second"]),
)
def test_no_call_that_runs_is_refused(element_type, branches, column):
    nodes = ["whole = Cast<to = 7>(x)"]
    for branch, (steps, encoder) in enumerate(branches):
        name = "whole"
        for step in [*steps, f"Gather<axis = 1>({{}}, {column})"]:
            nodes.append(f"v{len(nodes)} = {step.replace(', x)', ', whole)').format(name)}")
            name = f"v{len(nodes) - 1}"
        nodes.append(f"y{branch} = {encoder}({name})")
    made = model(f"{element_type}[n,2] x", ";".join(nodes), STORED)
    session = runtime(made)
    known = signature(made)
    dtype = np.float32 if element_type == "float" else np.int64
    for row in itertools.product([0, 1, 2, 2.5, 3, 4], repeat=2):
        for call in ({"x": np.array([row], dtype)}, {"x": np.array([(2, 2), row], dtype)}):
            assert is_valid(call, known) or not runs(session, call)


@pytest.mark.parametrize("path", [MIXED, STRINGS])
def test_made_up_calls_run(path):
    session = runtime(onnx.load(path))
    known = signature(path)
    for seed in range(10):
        assert runs(session, dict(sample(known, seed=seed)))

    @given(feeds(known))
    def check(call):
        validate(call, known)
        assert not len(call["X"]) or runs(session, dict(call))

    check()


def test_a_lenient_column_gets_its_categories_and_from_feeds_strangers_too():
    known = signature(matrix("float", NUMBERS, hot(5, 6, lenient=True)))
    drawn = sample(known, dims={"n": 50})["x"]
    assert set(drawn[:, 1]) == {5, 6}
    assert len(set(drawn[:, 0])) == 50
    assert find(feeds(known), lambda call: 6 in call["x"][:, 1])
    assert find(feeds(known), lambda call: set(call["x"][:, 1]) - {5, 6})


@pytest.mark.parametrize("declared", ["int64[n,2]", "int64[2]", "int64[n,1]", "int64", "seq(int64[2])"])
def test_columns_lie_on_the_last_axis_of_an_array_that_has_them(declared):
    columns = {"x": {1: {"categories": [7], "lenient": False}}}
    known = Signature({"x": parse(declared)}, {}, constraints=Constraints(column_categories=columns))
    call = sample(known)
    validate(call, known)
    assert (7 in np.ravel(call["x"])) == declared.endswith("2]")


def test_a_range_holds_in_the_columns():
    made = matrix("int64", hot(1, 8), hot(2, 9, lenient=True), hot(7, lenient=True))
    known = signature(stating(made, ranges={"x": [0, 5]}))
    validate(sample(known, dims={"n": 20}), known)
    with pytest.raises(FormatError, match="input 'x' column 0: no int64 of 0 to 5"):
        sample(signature(stating(matrix("int64", hot(8), NUMBERS), ranges={"x": [0, 5]})))


def test_inspect_schema_and_bind_show_the_columns(cli, tmp_path):
    made = matrix("int64", hot(1, 2), hot(3, lenient=True))
    onnx.save(made, tmp_path / "m.onnx")
    rows = "  x        1, 2, 3\n  x[:, 0]  1, 2\n  x[:, 1]  3 (any other is ignored)\n"
    assert rows in cli("inspect", tmp_path / "m.onnx").stdout
    assert "categories\n  X[:, 3]  101, 205, 310, 999\n" in cli("inspect", MIXED).stdout
    notes = "1, 2, 3; column 0 has the categories 1, 2; column 1 has the categories 3 (any other is ignored)"
    assert json_schema(signature(made))["properties"]["x"]["description"].endswith(notes)
    assert notes in generate(made)


def test_a_generated_module_refuses_a_file_whose_column_lost_a_category():
    module = {"__name__": "bound"}
    exec(generate(matrix("float", NUMBERS, hot(1, 2))), module)
    module["Model"](matrix("float", NUMBERS, hot(1, 2, 3))).close()
    with pytest.raises(ValidationError, match="column 1 has lost the category 2"):
        module["Model"](matrix("float", NUMBERS, hot(1)))


def test_stated_columns_follow_an_edit_and_a_session_enforces_them():
    columns = {"x": {"1": {"categories": [7], "lenient": False}}}
    made = stating(model("int64[n,2] x", "y = Neg(x)"), column_categories=columns)
    renamed = edit(made, rename={"x": "codes"})
    assert list(signature(renamed).constraints.column_categories) == ["codes"]
    with pytest.raises(ValidationError, match=r"codes\[0, 1\]"):
        Session(renamed).run([np.array([[7, 8]])])


def test_an_edit_may_not_leave_a_column_without_categories():
    with pytest.raises(ValidationError, match="a category that column 1 takes"):
        edit(STRINGS, categories={"X": ["Oslo", "Rome"]})
    made = onnx.shape_inference.infer_shapes(matrix("int64", hot(1, 2), hot(3, lenient=True)))
    assert signature(edit(made, categories={"x": [1]})).constraints.categories == {"x": (1,)}


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ([], "a mapping by name"),
        ({"x": [1]}, "a mapping by column"),
        ({"x": {"-1": {}}}, "counted from 0"),
        ({"x": {1.5: {}}}, "counted from 0"),
        ({"x": {"0": [1]}}, "'categories', and 'lenient'"),
        ({"x": {"0": {"categories": [1], "lenient": "no"}}}, "'lenient' as a boolean"),
        ({"x": {"0": {"categories": [1], "lenient": True, "more": 1}}}, "'more'"),
        ({"x": {"0": {"categories": [0.5], "lenient": True}}}, r"\['x'\]\['0'\]: expected one or more texts"),
    ],
)
def test_a_damaged_section_is_refused(section, cause):
    with pytest.raises(FormatError, match=cause):
        Constraints.from_json({"format": 2, "column_categories": section})
