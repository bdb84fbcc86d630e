"""The rules in docs/signatures.md, and the size rules against brute force."""

import itertools
import json

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxbind import Signature, TensorInfo, testing
from onnxbind.typeinfo import Constraints
from onnxbind.typeinfo._diff import RULES
from tests.doc_tables import table_rows
from tests.notation import signature

ROWS = [[cell.strip("`") for cell in cells] for _, cells in table_rows("signatures.md", "Rule")]
CONSTRAINT_ROWS = [
    [cell.strip("`") for cell in cells] for _, cells in table_rows("signatures.md", "Constraint rule")
]


def changes(old, new):
    return [(change.rule, change.path) for change in signature(old).diff(signature(new))]


def test_the_manual_has_every_rule():
    assert {row[0] for row in ROWS + CONSTRAINT_ROWS} == {*RULES, "none"}


@pytest.mark.parametrize(("rule", "breaks", "old", "new"), CONSTRAINT_ROWS)
def test_constraint_row(rule, breaks, old, new):
    types = signature("x: float[n,2] -> y: float[n,2]")
    before, after = (attrs.evolve(types, constraints=Constraints(**json.loads(each))) for each in (old, new))
    assert [(change.rule, change.breaking) for change in before.diff(after)] == [(rule, breaks == "yes")]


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
