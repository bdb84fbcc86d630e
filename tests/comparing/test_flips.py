"""A made-up row on a tie or on the edge of a step is no evidence against a backend."""

import pytest

from tests.comparing.backends import named
from tests.comparing.models import ON_REFERENCE, compared

QUANTISED = """g(float[n,50] x) => (float[n,50] y) <float step = {0.01}> {
    near = Neg(x) q = QuantizeLinear(near, step) y = DequantizeLinear(q, step) }"""


def test_a_quantiser_may_round_a_value_on_the_edge_of_a_step_either_way():
    result = compared(QUANTISED, backend=named("RoundsNegUp"), samples=40)
    assert result.outputs[0].max_abs == pytest.approx(0.01, rel=1e-3)
    assert result.verdict == "rounding"


def test_a_quantiser_excuses_no_step_away_from_an_edge():
    assert compared(QUANTISED, backend=named("BarelyWrongNeg"), samples=40).verdict == "different"


def test_a_quantiser_excuses_nothing_between_two_models():
    other = QUANTISED.replace("near = Neg(x)", "size = Identity(x) near = Neg(size)")
    assert compared(other, QUANTISED, backend=named("RoundsNegUp"), samples=40).verdict == "different"


def choosing(output, nodes):
    """Large inputs saturate the scores, and then they tie."""
    weights = """int64[1] one = {1}, float half = {0.5}, float full = {1}, int64[1] flat = {-1},
        string[4] words = {"a", "b", "c", "d"}"""
    head = f"g(float[n,4] x) => ({output} y) <{weights}>"
    return f"{head} {{ small = Mul(x, half) scores = Sigmoid(small) {nodes} }}"


CHOICES = [
    ("int64[n,1]", "y = ArgMax<axis=1>(scores)"),
    ("float[n,1]", "top, place = TopK(scores, one) y = GatherElements<axis=1>(x, place)"),
    ("string[n,1]", "place = ArgMax<axis=1>(scores) y = Gather(words, place)"),
    (
        "float[?]",
        """is_full = GreaterOrEqual(scores, full) chosen = Reshape(is_full, flat) some = Compress(x, chosen)
        all = Reshape(x, flat) y = Concat<axis=0>(all, some)""",
    ),
]
IDS = ["index", "picked element", "text", "shape"]


@pytest.mark.parametrize(("output", "nodes"), CHOICES, ids=IDS)
def test_a_tie_may_be_broken_either_way(output, nodes):
    graph = choosing(output, nodes)
    assert compared(graph, backend=named("RoundsSigmoid")).verdict in ("same", "rounding")


@pytest.mark.parametrize(("output", "nodes"), CHOICES, ids=IDS)
def test_a_tie_in_a_real_call_is_a_difference(output, nodes):
    result = compared(
        choosing(output, nodes), backend=named("RoundsSigmoid"), inputs={"x": [[96, 97, 98, 99]]}
    )
    assert result.verdict == "different"


@pytest.mark.parametrize(("output", "nodes"), CHOICES[:3], ids=IDS[:3])
def test_a_tie_excuses_no_other_row(output, nodes):
    assert compared(choosing(output, nodes), backend=named("TiltsSigmoid")).verdict == "different"


def test_a_tie_in_every_call_is_a_difference():
    graph = choosing(
        "int64[n,1]", "tied = Div(scores, scores) again = Sigmoid(tied) y = ArgMax<axis=1>(again)"
    )
    assert compared(graph, backend=named("RoundsSigmoid")).verdict == "different"


def test_a_changed_setting_is_not_taken_for_a_tie():
    last = choosing("int64[n,1]", "y = ArgMax<axis=1, select_last_index=1>(scores)")
    assert compared(last, choosing(*CHOICES[0])).verdict == "different"


def test_a_stated_tolerance_excuses_no_tie():
    assert compared(choosing(*CHOICES[0]), backend=named("RoundsSigmoid"), atol=0).verdict == "different"


def test_a_tie_explains_no_other_sequence():
    nodes = (
        "is_full = GreaterOrEqual(scores, full) chosen = Reshape(is_full, flat) some = Compress(x, chosen)"
    )
    graph = choosing("seq(float[])", nodes + " y = SequenceConstruct(x, some)")
    assert compared(graph, backend=named("RoundsSigmoid")).verdict == "different"


def test_a_value_that_every_runtime_gives_alike_has_no_edge():
    graph = """g(float[n,4] x) => (bool[n,4] y) <float two = {{2}}> {{
        twice = Mul(x, two) y = {}(twice, two) }}"""
    assert compared(graph.format("Greater"), graph.format("GreaterOrEqual")).verdict == "different"


def test_whole_numbers_tie_exactly_and_have_no_edge():
    """The models part where both votes are 1, which happens in the calls of large numbers alone."""
    head = """g(float[n,2] x) => (int64[n,1] y) <float far = {0.99}, int64[1] across = {1}> {
        scores = Tanh(x) is_far = Greater(scores, far) votes = Cast<to=1>(is_far)
        first = ArgMax<axis=1>(votes)"""
    ours = f"{head} count = Cast<to=7>(is_far) both = ReduceMin(count, across) y = Add(first, both) }}"
    assert compared(ours, f"{head} y = Abs(first) }}").verdict == "different"


def test_a_copy_in_half_precision_may_break_a_near_tie():
    exact = "g(float[n,300] x) => (int64[n,1] y) { scores = Tanh(x) y = ArgMax<axis=1>(scores) }"
    half = exact.replace("y = ArgMax<axis=1>(scores)", "half = Cast<to=10>(scores) y = ArgMax<axis=1>(half)")
    assert compared(half, exact, **ON_REFERENCE).verdict == "rounding"
