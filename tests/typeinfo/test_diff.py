"""The rules in docs/signatures.md, and the size rules against brute force."""

import itertools
import json

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.helper import set_model_props
from onnx.parser import parse_model

from onnxbind import Signature, TensorInfo, testing
from onnxbind.editing import edit
from onnxbind.typeinfo import Constraints, ModelMetadata
from onnxbind.typeinfo._diff import RULES
from tests.doc_tables import table_rows
from tests.notation import signature
from tests.sessions.models import AFFINE, built, model


def rows(heading):
    return [[cell.strip("`") for cell in cells] for _, cells in table_rows("signatures.md", heading)]


ROWS = rows("Rule")
CONSTRAINT_ROWS = rows("Constraint rule")
METADATA_ROWS = rows("Metadata rule")
DENOTATION_ROWS = rows("Denotation rule")


def verdicts(old, new):
    return [(change.rule, change.breaking) for change in old.diff(new)]


def promised(rule, breaks):
    return [] if rule == "none" else [(rule, breaks == "yes")]


def changes(old, new):
    return [(change.rule, change.path) for change in signature(old).diff(signature(new))]


def test_the_manual_has_every_rule():
    assert {row[0] for row in ROWS + CONSTRAINT_ROWS + METADATA_ROWS + DENOTATION_ROWS} == {*RULES, "none"}


@pytest.mark.parametrize(("rule", "breaks", "old", "new"), CONSTRAINT_ROWS)
def test_constraint_row(rule, breaks, old, new):
    types = signature("x: float[n,2]; m: map(string, float) -> y: float[n,2]")
    before, after = (attrs.evolve(types, constraints=Constraints(**json.loads(each))) for each in (old, new))
    assert verdicts(before, after) == promised(rule, breaks)


@pytest.mark.parametrize(("rule", "breaks", "old", "new"), METADATA_ROWS)
def test_metadata_row(rule, breaks, old, new):
    before, after = (Signature.from_model(parse_model(f"<{each}> g () => () {{}}")) for each in (old, new))
    assert verdicts(before, after) == promised(rule, breaks)
    assert verdicts(stored(before), stored(after)) == promised(rule, breaks)


@pytest.mark.parametrize("place", ["type", "axis", "element"])
@pytest.mark.parametrize(("rule", "breaks", "old", "new"), DENOTATION_ROWS)
def test_denotation_row(rule, breaks, old, new, place):
    before, after = (denoted(place, each.removeprefix("none")) for each in (old, new))
    assert verdicts(before, after) == promised(rule, breaks)
    assert verdicts(stored(before), stored(after)) == promised(rule, breaks)


def stored(signature):
    return Signature.from_json(json.loads(json.dumps(signature.to_json())))


def denoted(place, text):
    subject = built([], {"x": "optional(seq(map(int64, float[n,3])))"}, {})
    outer = subject.graph.input[0].type
    inner = outer.optional_type.elem_type.sequence_type.elem_type.map_type.value_type
    {"type": outer, "element": inner, "axis": inner.tensor_type.shape.dim[1]}[place].denotation = text
    return Signature.from_model(subject)


@pytest.mark.parametrize(
    ("place", "subject"),
    [("type", "input 'x'"), ("element", "input 'x[*][*]'"), ("axis", "input 'x[*][*]' axis 1")],
)
def test_a_changed_denotation_names_its_place(place, subject):
    (change,) = denoted(place, "A").diff(denoted(place, "B"))
    assert change.message == f"{subject} denoted 'A', and now denotes 'B'"


def with_properties(**properties):
    subject = built([], {}, {})
    set_model_props(subject, properties)
    return Signature.from_model(subject)


@pytest.mark.parametrize(
    "key", ["Image.BitmapPixelFormat", "Image.ColorSpaceGamma", "IMAGE.NominalPixelRange"]
)
def test_image_metadata_breaks_when_it_is_changed_or_removed(key):
    old = with_properties(**{key: "a"})
    assert verdicts(old, with_properties(**{key: "b"})) == [("image-metadata-changed", True)]
    assert verdicts(old, with_properties()) == [("image-metadata-changed", True)]


def test_case_counts_in_other_metadata():
    (change,) = with_properties(a="x").diff(with_properties(a="X"))
    assert change.message == "metadata 'a' was 'x', and is now 'X'"
    assert [rule for rule, _ in verdicts(with_properties(a="x"), with_properties(A="x"))] == [
        "metadata-changed",
        "metadata-added",
    ]


@pytest.mark.parametrize("ending", ["NEW" + "z" * 900, ""])
def test_a_long_value_is_shown_where_it_differs(ending):
    start = "a" * 5000
    (change,) = with_properties(alphabet=f"{start}OLD{'z' * 900}").diff(
        with_properties(alphabet=start + ending)
    )
    assert "aOLDz" in change.message
    assert f"a{ending[:4]}" in change.message.partition("is now")[2]
    assert "position 5000" in change.message
    assert len(change.message) < 200


def test_stated_constraints_are_not_also_listed_as_metadata():
    old = model(AFFINE)
    new = edit(old, ranges={"x": (0, 1)})
    assert verdicts(Signature.from_model(old), Signature.from_model(new)) == [("range-narrowed", True)]


def test_a_signature_built_by_hand_says_nothing_about_metadata():
    read = attrs.evolve(denoted("axis", "DATA_CHANNEL"), metadata=with_properties(a="b").metadata)
    by_hand = signature("x: optional(seq(map(int64, float[n,3])))")
    assert by_hand.diff(read) == []
    assert read.diff(by_hand) == []


def test_metadata_built_by_hand_says_nothing_about_the_versions_that_it_leaves_out():
    read = with_properties(a="b")
    by_hand = Signature({}, {}, metadata=ModelMetadata(properties={"a": "b"}))
    assert by_hand.diff(read) == []
    assert read.diff(by_hand) == []


@pytest.mark.parametrize("imports", ['"": 18, "": 13', '"": 13, "": 18', '"ai.onnx": 18, "": 13'])
def test_the_highest_import_of_a_domain_counts(imports):
    old, new = (parse_model(f"<opset_import: [{each}]> g () => () {{}}") for each in ('"": 13', imports))
    (change,) = Signature.from_model(old).diff(Signature.from_model(new))
    assert change.message.startswith("the opset of 'ai.onnx' was 13, and is now 18")


def limited(text, **constraints):
    return attrs.evolve(signature(text), constraints=Constraints(**constraints))


@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [
        (limited("x: float[50]"), limited("x: float[h]", multiples={"h": 32}), "multiple-narrowed"),
        (limited("x: float[64]"), limited("x: float[h]", multiples={"h": 32}), None),
        (limited("x: float[?]"), limited("x: float[h]", multiples={"h": 32}), "multiple-narrowed"),
        (limited("x: seq(float[h])"), limited("x: seq(float[h])", multiples={"h": 2}), "multiple-narrowed"),
        (limited("x: float[n]", multiples={"n": 32}), limited("x: float[h]", multiples={"h": 32}), None),
        (limited("x: float[n]", multiples={"n": 32}), limited("x: float[?]"), "multiple-widened"),
        (limited("x: float[n]", multiples={"n": 32}), limited("x: float[64]"), None),
        (limited('x: float["8*n"]'), limited("x: float[h]", multiples={"h": 8}), None),
        (limited('x: float["8*n"]'), limited("x: float[h]", multiples={"h": 16}), "multiple-narrowed"),
        (limited('x: float["8*n"]', multiples={"n": 2}), limited("x: float[h]", multiples={"h": 16}), None),
        (limited('x: float["8*n"]'), limited('x: float["8*n"]', multiples={"n": 2}), "multiple-narrowed"),
        (limited("x: float[9]"), limited("x: float[h]", ranges={"h": (1, 8)}), "range-narrowed"),
        (limited("x: float[8]"), limited("x: float[h]", ranges={"h": (1, 8)}), None),
        (limited("x: float[?]"), limited("x: float[h]", ranges={"h": (1, 8)}), "range-narrowed"),
        (limited("x: float[x]", ranges={"x": (0, 1)}), limited("x: float[n]", ranges={"x": (0, 1)}), None),
        (limited("x: float[n]", ranges={"x": (0, 1)}), limited("x: float[x]", ranges={"x": (0, 1)}), None),
        (
            limited("a: int8", categories={"a": [1, 2]}),
            limited("b: int8", categories={"b": [1]}),
            "category-removed",
        ),
        (
            limited("w= int8", categories={"w": [1, 2]}),
            limited("w= int8", categories={"w": [1]}),
            "category-removed",
        ),
    ],
)
def test_constraints_are_compared_where_a_caller_meets_them(old, new, rule):
    of_types = {row[0] for row in ROWS}
    assert [change.rule for change in old.diff(new) if change.rule not in of_types] == (
        [rule] if rule else []
    )


def test_a_renamed_key_is_lost_and_gained():
    old, new = (limited("m: map(string, float)", keys={"m": ["fare", key]}) for key in ("age", "Age"))
    assert list(map(str, old.diff(new))) == [
        "input 'm' has lost the key 'age' [key-removed]",
        "input 'm' has gained the key 'Age' [key-added]",
    ]


@pytest.mark.parametrize(("rule", "breaks", "old", "new"), ROWS, ids=[row[0] for row in ROWS])
def test_row(rule, breaks, old, new):
    found = [(change.rule, change.breaking) for change in signature(old).diff(signature(new))]
    assert found == ([] if rule == "none" else [(rule, breaks == "yes")])


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("x: seq(float[?])", "x: seq(float[n])", [("input-dims-tied", "x[*]")]),
        ("x: seq(float[n])", "x: seq(float[m])", []),
        ("x: float[n,m]", "x: float[m,n]", []),
        ("x: float[?,?]", "x: float[n,n]", [("input-dims-tied", "x")]),
        ("x: float[3,3]", "x: float[n,n]", [("input-size-freed", "x")] * 2),
        ("x: float[n]", 'x: float["8*n"]', [("input-dims-tied", "x")]),
        ('x: float["8*n"]', 'x: float["4*k"]', [("input-dims-untied", "x")]),
        ("x: float[batch]", 'x: float["batch-size"]', []),
        ('x: float[n]; m: float["Min(512, n)"]', "x: float[n]; m: float[n]", [("input-dims-tied", "m")]),
        ('x: float[n] -> y: float["2*n"]', 'x: float[k] -> y: float["k + k"]', []),
        ("x: float[n,m] -> y: float[n]", "x: float[n,m] -> y: float[m]", [("output-dims-untied", "y")]),
        ("-> y: float[k]; z: float[k]", "-> y: float[u]; z: float[v]", [("output-dims-untied", "z")]),
        ("-> y: float[unk__1]", "-> y: float[?]", []),
        ("-> y: float", "-> z: int8; y: float", [("outputs-reordered", "y"), ("output-added", "z")]),
        ("a: float; b: int8", "b: int8", [("input-removed", "a")]),
        ("a: float", "b: int8", [("input-removed", "a"), ("input-added", "b")]),
        ("a: float[2]", "b: float[3]", [("input-renamed", "a"), ("size-changed", "a")]),
        ("x: optional(float)", "x: double", [("input-made-required", "x"), ("element-type-changed", "x")]),
        ("x: sparse_tensor(float[2])", "x: float[2]", [("kind-changed", "x")]),
        ("x: opaque(a,b)", "x: opaque(a,c)", [("kind-changed", "x")]),
        ("w= float[2]", "w= float[3]", [("size-changed", "w")]),
        (
            "-> y: seq(map(int64, float))",
            "-> y: seq(map(int64, double))",
            [("element-type-changed", "y[*][*]")],
        ),
    ],
)
def test_finer_points(old, new, expected):
    assert changes(old, new) == expected


def test_a_new_tie_names_both_inputs():
    (change,) = signature("ids: int8[n]; mask: int8[m]").diff(signature("ids: int8[n]; mask: int8[n]"))
    assert str(change) == (
        "input 'mask' axis 0 was 'm', and is now 'n', newly tied to axis 0 of input 'ids' [input-dims-tied]"
    )


@given(testing.signatures())
def test_a_signature_does_not_differ_from_itself(same):
    assert same.diff(same) == []


def fits(dims, sizes):
    names = {}
    return all(
        dim is None or size == (names.setdefault(dim, size) if isinstance(dim, str) else dim)
        for dim, size in zip(dims, sizes, strict=True)
    )


FIVE_DIMS = st.lists(st.sampled_from([1, 2, None, "a", "b"]), min_size=5, max_size=5)


@settings(max_examples=300)
@given(
    FIVE_DIMS, st.dictionaries(st.integers(0, 4), st.sampled_from([1, 2, None, "a", "b", "c"]), max_size=3)
)
def test_sizes_break_exactly_when_some_old_call_does(old, edits):
    """Three input axes and two output axes, tried with every size from 1 to 4."""
    new = [edits.get(axis, dim) for axis, dim in enumerate(old)]
    breaks = any(
        not fits(new[:3], sizes[:3]) or (fits(new, sizes) and not fits(old, sizes))
        for sizes in itertools.product(range(1, 5), repeat=5)
        if fits(old[:3], sizes[:3])
    )
    before, after = (
        Signature({"x": TensorInfo("float", dims[:3])}, {"y": TensorInfo("float", dims[3:])})
        for dims in (old, new)
    )
    assert any(change.breaking for change in before.diff(after)) == breaks
