"""What the audit finds of a model's outputs, and the types that it observes."""

import pytest

from tests.auditing.models import audited, findings, observed, problems
from tests.sessions.models import model

CONSTANTS = "int64[1] zero = {0}, int64[1] one = {1}, int64[1] end = {2147483647}, int64[1] flat = {-1}"


def output(declared, nodes, inputs="float[n] x"):
    return audited(f"g({inputs}) => ({declared} y) <{CONSTANTS}> {{ {nodes} }}")


@pytest.mark.parametrize(
    ("inputs", "nodes", "true_type"),
    [
        ("float[n] x", "y = Concat<axis=0>(x, x, x)", 'float["3*n"]'),
        ("float[n] x", "h = Cast<to=1>(one) y = Concat<axis=0>(x, h)", 'float["n + 1"]'),
        ("float[n] x", "y = Slice(x, one, end)", 'float["n - 1"]'),
        ("float[n] x", "y = Slice(x, zero, one)", "float[1]"),
        ("float[n,m] x", "y = Reshape(x, flat)", 'float["n*m"]'),
        ("float[n,m] x", "y = ReduceSum<keepdims=0>(x, zero)", "float[m]"),
        ("float[n] x, float[m] w", "y = Concat<axis=0>(x, w)", 'float["n + m"]'),
        ("float[n] x", "y = Unsqueeze(x, one)", "float[n,?]"),
        ("float[n] x", "h = Unsqueeze(x, one) s = Add(h, x) y = Reshape(s, flat)", "float[?]"),
    ],
)
def test_an_output_of_another_size_is_a_problem_and_its_formula_is_found(inputs, nodes, true_type):
    result = output("float[n]", nodes, inputs)
    assert problems(result) == [("output", "y")]
    assert observed(result)["y"] == true_type
    assert result.notes == []
    assert findings(output(true_type, nodes, inputs)) == []


def test_the_problem_says_what_was_declared_and_what_came():
    (problem,) = output("float[n,1]", "y = Neg(x)", "float[n,3] x").problems
    assert problem.expected == "float[n,1]"
    assert problem.actual.endswith(",3]")
    assert "axis 1" in problem.note


def test_a_fixed_size_that_one_call_happens_to_have_is_a_problem():
    result = output("float[2]", "y = Neg(x)")
    assert problems(result) == [("output", "y")]
    assert observed(result)["y"] == "float[n]"


def test_another_element_type_is_a_problem():
    result = audited("g(float[n] x) => (double[n] y) { y = Neg(x) }", backend="reference")
    assert problems(result) == [("output", "y")]
    assert observed(result)["y"] == "float[n]"


def test_a_problem_belongs_to_the_output_with_the_whole_name():
    result = audited("g(float[n] x) => (float[n] y, float[n] y2) { y = Neg(x) y2 = Concat<axis=0>(x, x) }")
    assert problems(result) == [("output", "y2")]


@pytest.mark.parametrize(
    ("declared", "nodes", "true_type"),
    [
        ("float[?]", "y = Neg(x)", "float[n]"),
        ("float[]", "y = Neg(x)", "float[n]"),
        ("float[other]", "y = Neg(x)", "float[n]"),
        ("float[kept]", "y = Slice(x, zero, one)", "float[kept]"),
        ("float[?]", "y = Slice(x, zero, one)", "float[?]"),
        ('float["n + n"]', "y = Concat<axis=0>(x, x)", 'float["n + n"]'),
        ("optional(float[?])", "y = Optional(x)", "optional(float[n])"),
        ("seq(float[n])", "y = SequenceConstruct(x, x)", "seq(float[n])"),
    ],
)
def test_a_loose_declaration_is_true_and_is_observed_closer(declared, nodes, true_type):
    result = output(declared, nodes)
    assert findings(result) == []
    assert observed(result)["y"] == true_type


def test_declared_arithmetic_that_is_wrong():
    result = output('float["n + 1"]', "y = Concat<axis=0>(x, x)")
    assert problems(result) == [("output", "y")]
    assert observed(result)["y"] == 'float["2*n"]'


@pytest.mark.parametrize("start", ["zero", "one"])
def test_a_declared_fraction_may_be_rounded_either_way(start):
    result = output('float["n/2"]', f"two = Add(one, one) y = Slice(x, {start}, end, zero, two)")
    assert observed(result)["y"] == 'float["n/2"]'


def test_a_rank_that_varies_is_observed_as_unknown():
    result = output("float[n]", "y = Squeeze(x)")
    assert problems(result) == [("output", "y")]
    assert result.observed.outputs["y"].shape is None


def test_an_anonymous_axis_is_named_only_if_another_size_follows_it():
    result = output("float[?]", "y = ReduceSum<keepdims=0>(x, one)", "float[?,?] x")
    assert observed(result) == {"x": 'float["x[0]",?]', "y": 'float["x[0]"]'}


def test_an_anonymous_axis_is_not_put_into_arithmetic():
    assert observed(output("float[?]", "y = Concat<axis=0>(x, x)", "float[?] x"))["y"] == "float[?]"


def test_the_items_of_a_sequence_are_held_to_their_type():
    result = output("seq(float[n])", "h = Concat<axis=0>(x, x) y = SequenceConstruct(x, h)")
    assert problems(result) == [("output", "y")]


def test_an_output_is_not_held_to_calls_that_broadcast_an_untied_size():
    result = output("float[a]", "y = Add(x, w)", "float[a] x, float[b] w")
    assert [problem.kind for problem in result.problems] == ["untied"]


def test_an_output_is_not_held_to_a_call_that_broadcasts_a_pinned_size():
    nodes = "table = Constant<value_floats=[1.0, 2.0]>() y = Add(x, table)"
    assert problems(output("float[n]", nodes)) == [("pinned", "n")]
    longer = "table = Constant<value_floats=[1.0, 2.0]>() h = Add(x, table) y = Concat<axis=0>(h, h)"
    assert ("output", "y") in problems(output("float[n]", longer))


@pytest.mark.parametrize(
    ("nodes", "start"),
    [("y = Neg(x)", "float[n]"), ("y = SequenceConstruct(x)", "seq(float"), ("y = SequenceEmpty()", "None")],
)
def test_an_output_with_no_declared_type_gets_the_one_that_its_values_show(nodes, start):
    subject = model(f"g(float[n] x) => (float[n] y, float[n] z) {{ {nodes} z = Neg(x) }}")
    subject.graph.output[0].ClearField("type")
    assert observed(audited(subject))["y"].startswith(start)
