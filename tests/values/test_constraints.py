"""Categories, keys, multiples and extreme ranges, in calls, samples, strategies and schemas."""

import json
import math
from fractions import Fraction

import attrs
import numpy as np
import pandas as pd
import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from onnxbind import FormatError, OnnxBindError, Session, Signature, ValidationError, testing
from onnxbind.editing import edit
from onnxbind.typeinfo import Constraints, ElementType
from onnxbind.values import SparseTensor, json_schema, sample, to_json, to_ort, validate
from tests.notation import signature
from tests.sessions.models import AFFINE, model

CITIES = ["Oslo", "Rome"]


def constrained(text, **constraints):
    return attrs.evolve(signature(text), constraints=Constraints(**constraints))


def refusal(feeds, subject):
    with pytest.raises(ValidationError) as caught:
        validate(feeds, subject)
    return str(caught.value)


def test_an_unknown_category_is_named_with_its_place_and_a_near_one():
    subject = constrained("city: string[n,2]", categories={"city": CITIES})
    assert refusal({"city": [["Oslo", "Rome"], ["rome ", "Bern"]]}, subject) == (
        "city[1, 0]: expected one of the categories ('Oslo', 'Rome'), got 'rome ' (and 1 more); "
        "did you mean 'Rome'?"
    )


@pytest.mark.parametrize(
    ("declared", "categories", "good", "bad", "path"),
    [
        ("x: int64[n]", [2**62, 5], [5, 2**62], [5, 2**62 + 1], "x[1]"),
        ("x: float[n]", [1, 2], [1.0, 2.0], [1.5], "x[0]"),
        ("x: bfloat16[n]", [1, 2], [1.0], [1.0, math.nan], "x[1]"),
        ("x: bool", [1], True, False, "x"),
        ("x: string[n]", ["a"], [b"a"], [b"\xff"], "x[0]"),
        ("x= string", ["a"], "a", "b", "x"),
        ("x: optional(string[n])", ["a"], None, ["b"], "x[0]"),
        ("x: seq(string[?])", ["a"], [["a"], []], [["a"], ["a", "b"]], "x[1][1]"),
        ("x: map(int64, string)", ["a"], {7: "a"}, {7: "b"}, "x[7]"),
        ("x:", ["a"], np.array(["a"]), np.array(["b"]), "x[0]"),
    ],
)
def test_categories_hold_for_every_kind_of_input(declared, categories, good, bad, path):
    subject = constrained(declared, categories={"x": categories})
    validate({"x": good}, subject)
    assert refusal({"x": bad}, subject).startswith(f"{path}: expected one of the categories")


def test_among_very_many_categories_only_another_case_is_suggested():
    subject = constrained("x: string", categories={"x": [f"City {index}" for index in range(6000)]})
    assert refusal({"x": "city 5999 "}, subject).endswith("did you mean 'City 5999'?")
    assert refusal({"x": "Citty 5"}, subject).endswith("got 'Citty 5'")


def test_the_last_of_many_rows_is_checked():
    rows = np.ones(200_001, np.int64)
    rows[-1] = 3
    assert refusal({"x": rows}, constrained("x: int64[n]", categories={"x": [1]})).startswith("x[200000]:")


def test_what_the_model_ignores_is_no_error():
    subject = constrained(
        "x: string[n]; m: map(string, float)", categories={"x": CITIES}, lenient=["x"], keys={"m": ["age"]}
    )
    assert validate({"x": ["Bern"], "m": {"fare": 1}}, subject) == {"n": 1}


@pytest.mark.parametrize(
    ("declared", "wrap"),
    [
        ("x: float[h]", np.zeros),
        ("x= float[h]", np.zeros),
        ("x: optional(float[h])", np.zeros),
        ("x: seq(float[h])", lambda size: [np.zeros(size)]),
        ("x: sparse_tensor(float[h])", lambda size: SparseTensor(np.float32([1]), np.int64([0]), (size,))),
    ],
)
def test_a_size_must_be_a_multiple_and_in_its_range(declared, wrap):
    subject = constrained(declared, multiples={"h": 32}, ranges={"h": (40, 100)})
    assert validate({"x": wrap(64)}, subject) == {"h": 64}
    for size in (32, 65, 128):
        assert f"40 to 100 and a multiple of 32 for h, got {size}" in refusal({"x": wrap(size)}, subject)


@pytest.mark.parametrize(("ends", "text"), [((3, None), "3 or more"), ((None, 1), "at most 1")])
def test_a_half_open_range_is_put_in_words(ends, text):
    subject = constrained("x: float[n]", ranges={"n": ends})
    assert refusal({"x": [0, 0]}, subject) == f"x: expected a size of {text} for n, got 2 on axis 0"


@given(testing.feeds(constrained("x: float[1]", ranges={"x": (0.0, -0.0)})))
def test_a_range_may_end_in_a_negative_zero(feeds):
    assert feeds["x"].tolist() == [0]


def test_a_maps_scalar_is_held_to_a_range_in_its_own_precision():
    subject = constrained("m: map(string, float)", ranges={"m": (0, 0.1)})
    validate({"m": {"a": np.float32(0.1)}}, subject)
    assert refusal({"m": {"a": 0.1001}}, subject).startswith("m['a']")


def test_every_way_into_a_session_is_checked():
    session = Session(edit(model(AFFINE), categories={"x": [0, 1]}, multiples={"n": 2}))
    good = np.float32([[0, 1, 1], [1, 0, 0]])
    for call in (lambda x: session.run([x]), session.plan(), lambda x: session.run([to_ort(x)])):
        call(good)
        with pytest.raises(ValidationError, match=r"x\[0, 1\]: expected one of the categories"):
            call(good * 2)
        with pytest.raises(ValidationError, match="a multiple of 2 for n"):
            call(good[:1])


def test_a_stream_checks_categories_after_it_has_settled():
    graph = "g(float[1] x, float[1] h) => (float[1] y, float[1] hn) { hn = Add(x, h) y = Neg(hn) }"
    stream = Session(edit(model(graph), categories={"x": [1]})).stream(state={"hn": "h"})
    for _ in range(6):
        stream.run({"x": np.float32([1])})
    with pytest.raises(ValidationError, match="categories"):
        stream.run({"x": np.float32([2])})


def test_a_tables_unknown_category_is_named_by_row_and_column(tmp_path):
    echo = model("g(string[n,2] x) => (string[n,2] y) { y = Identity(x) }")
    session = Session(edit(echo, categories={"x": CITIES}, columns={"x": ["from", "to"]}))
    (tmp_path / "trips.csv").write_text("to,from\nOslo,Rome\nRoma,Oslo\n")
    with pytest.raises(ValidationError, match=r"line 3, column 'to': .* did you mean 'Rome'"):
        session.run_table(tmp_path / "trips.csv").read_all()


def test_a_table_of_any_length_is_scored_where_the_rows_must_be_a_multiple():
    session = Session(edit(model(AFFINE), multiples={"n": 4}))
    table = pd.DataFrame({"a": range(7), "b": 0, "c": 0})
    scores = session.run_table(table, batch_size=5).read_all()["y"].to_pylist()
    assert scores == [[row + 1, 1, 1] for row in range(7)]


KNOWN = constrained(
    "city: string[n,h]; kind: string[n]; mask: int64[n]; m: seq(map(string, float)); ids: map(int64, float)",
    categories={"city": CITIES, "kind": ["a", "b"], "mask": [0, 7, 2**62, 2**70]},
    lenient=["kind"],
    keys={"m": ["age", "fare"], "ids": [40, 50]},
    multiples={"h": 8},
    ranges={"h": (9, 30), "mask": (5, None)},
)


@given(st.integers(0, 99), testing.feeds(KNOWN))
def test_made_up_calls_pass_the_checks_and_the_schema(seed, drawn):
    for feeds in (sample(KNOWN, seed=seed), drawn):
        assert feeds["city"].shape[1] in (16, 24)
        assert set(feeds["city"].ravel()) <= set(CITIES)
        assert set(feeds["mask"].tolist()) <= {7, 2**62}
        Draft202012Validator(json_schema(KNOWN)).validate(to_json(feeds, KNOWN))


def test_a_sample_has_what_the_model_knows():
    feeds = sample(KNOWN, dims={"n": 50})
    assert set(feeds["kind"]) == {"a", "b"}
    assert list(feeds["m"][0]) == ["age", "fare"]
    assert list(feeds["ids"]) == [40, 50]


def test_a_name_does_not_override_categories():
    assert set(sample(constrained("mask: int64[40]", categories={"mask": [0, 2]}))["mask"]) == {0, 2}


@pytest.mark.parametrize(
    "wanted",
    [
        lambda feeds: "b" in feeds["kind"].tolist(),
        lambda feeds: not set(feeds["kind"]) <= {"a", "b"},
        lambda feeds: 50 in feeds["ids"],
        lambda feeds: not feeds["ids"].keys() <= {40, 50},
    ],
)
def test_strategies_draw_what_is_known_and_what_is_ignored(wanted):
    assert wanted(
        find(testing.feeds(KNOWN), wanted, settings=settings(max_examples=500, phases=["generate"]))
    )


@pytest.mark.parametrize(
    ("declared", "constraints", "cause"),
    [
        ("x: float[h]", {"multiples": {"h": 32}, "ranges": {"h": (1, 31)}}, "'h': no size is 1 to 31 and a"),
        ("x: float[h]", {"ranges": {"h": (None, -1)}}, "no size is at most -1"),
        ("x: float[h]", {"ranges": {"h": (10**30, None)}}, "no array has a size"),
        ('x: float["2*h + 1"]', {"multiples": {"2*h + 1": 2}}, "found no sizes"),
        ("x: int8[2]", {"categories": {"x": ["a", 300]}}, "no int8 is among the categories"),
        ("x: int8[2]", {"categories": {"x": [3]}, "ranges": {"x": (0, 1)}}, "no int8 of 0 to 1"),
    ],
)
def test_constraints_that_no_call_meets_are_an_error(declared, constraints, cause):
    with pytest.raises(FormatError, match=cause):
        sample(constrained(declared, **constraints))


def test_a_given_size_must_be_a_multiple():
    with pytest.raises(ValidationError, match="a multiple of 8, got 12"):
        sample(KNOWN, dims={"h": 12})


@pytest.mark.parametrize(
    ("change", "is_valid"),
    [
        ({}, True),
        ({"kind": ["other"], "m": [{"other": 1}]}, True),
        ({"city": [["Bern"] * 16]}, False),
        ({"city": [["Oslo"] * 8]}, False),
        ({"city": [["Oslo"] * 32]}, False),
        ({"city": {"shape": [1, 16], "data": ["Oslo"] * 16}}, True),
        ({"city": {"shape": [1, 16], "data": ["Bern"] * 16}}, False),
        ({"city": {"shape": [1, 17], "data": ["Oslo"] * 17}}, False),
        ({"mask": [0]}, False),
    ],
)
def test_the_schema_refuses_only_what_is_strict(change, is_valid):
    body = {"city": [["Oslo"] * 16], "kind": ["a"], "mask": [7], "m": [], "ids": {}}
    assert Draft202012Validator(json_schema(KNOWN)).is_valid(body | change) is is_valid


def test_the_schema_shows_what_it_cannot_enforce():
    schema = json_schema(KNOWN)
    assert '"examples": ["a", "b"]' in json.dumps(schema["properties"]["kind"])
    assert '"examples": ["age", "fare"]' in json.dumps(schema["properties"]["m"])
    assert schema["properties"]["city"]["description"] == (
        "string[n,h]; h is 9 to 30 and a multiple of 8; categories 'Oslo', 'Rome'"
    )
    assert schema["properties"]["kind"]["description"].endswith("'a', 'b' (any other is ignored)")


@pytest.mark.parametrize(
    ("declared", "constraints"),
    [("x: bool[3]", {"categories": {"x": [1]}}), ("x: sparse_tensor(float[9])", {"ranges": {"x": (20, 30)}})],
)
def test_a_sample_fits_its_schema(declared, constraints):
    subject = constrained(declared, **constraints)
    Draft202012Validator(json_schema(subject)).validate(to_json(sample(subject), subject))


REAL_TYPES = [each for each in ElementType if each is not ElementType.STRING and not each.is_complex]
BOUNDS = [0, -0.0, 0.1, 1e-320, 7, 500, 65_519, 100_000, 2**63, 2**64 + 1, 1e39, 1.7e308, 10**400]
ENDS = st.none() | st.sampled_from([*BOUNDS, *(-bound for bound in BOUNDS)])


@settings(max_examples=400)
@given(st.sampled_from(REAL_TYPES), ENDS, ENDS, st.sampled_from("xn"), st.data())
def test_any_bound_gives_calls_that_pass_or_an_error_of_ours(element_type, low, high, name, data):
    if None not in (low, high) and low > high:
        low, high = high, low
    subject = constrained(f"x: {element_type}[n]", ranges={name: (low, high)})
    Draft202012Validator.check_schema(json.loads(json.dumps(json_schema(subject), allow_nan=False)))
    assert Signature.from_json(json.loads(json.dumps(subject.to_json()))).diff(subject) == []
    try:
        made = sample(subject)
    except OnnxBindError:
        refusal({"x": np.ones(1, element_type.dtype)}, subject)
        return
    validate(made, subject)
    validate(data.draw(testing.feeds(subject)), subject)


@pytest.mark.parametrize("element_type", ["float16", "bfloat16", "float", "double", "float8e5m2"])
@pytest.mark.parametrize("bound", [100_000, 1e39, 10**400], ids=["1e5", "1e39", "1e400"])
@pytest.mark.parametrize("infinity", [math.inf, -math.inf])
def test_only_an_open_end_allows_infinity(element_type, bound, infinity):
    declared = f"x: {element_type}[n]"
    closed = constrained(declared, ranges={"x": (-bound, bound)})
    assert "expected values of" in refusal({"x": [1, infinity]}, closed)
    ends = (-bound, None) if infinity > 0 else (None, bound)
    validate({"x": [1, infinity]}, constrained(declared, ranges={"x": ends}))


@pytest.mark.parametrize(
    ("declared", "ends", "value"),
    [
        ("float4e2m1", (100, 200), 6),
        ("double", (10**400, None), np.finfo(float).max),
        ("double", (None, -(10**400)), np.finfo(float).min),
        ("uint64", (0, 2**64 - 2), 2**64 - 1),
        ("int4", (10**400, None), 7),
    ],
)
def test_a_bound_is_not_pulled_to_the_end_of_the_type(declared, ends, value):
    assert "expected values of" in refusal({"x": value}, constrained(f"x: {declared}", ranges={"x": ends}))


@pytest.mark.parametrize(
    "stated",
    [
        {"ranges": {"x": (0, 10**5000)}},
        {"ranges": {"x": (0, Fraction(10**400, 3))}},
        {"ranges": {"x": (0, np.arange(2))}},
        {"columns": {"x": ["a", ""]}},
        {"categories": {"x": 1}},
        {"categories": {"x": []}},
        {"categories": {"x": "ab"}},
        {"categories": {"x": [0.5]}},
        {"keys": {"x": [None]}},
        {"multiples": {"n": 0}},
        {"multiples": {"n": 2.5}},
        {"multiples": {"n": True}},
        {"multiples": [2]},
        {"lenient": "x"},
        {"lenient": [1]},
    ],
    ids=lambda stated: next(iter(stated)),
)
def test_a_malformed_constraint_is_refused(stated):
    with pytest.raises(ValidationError, match=f"^{next(iter(stated))}"):
        Constraints(**stated)
