"""When an audit passes: real calls, models that cannot run, switches, groups, and what is ignored."""

import numpy as np
import pytest

from onnxbind import ValidationError
from tests.auditing import backends
from tests.auditing.backends import named
from tests.auditing.models import NEEDS_A_RATE, audited, findings, observed, problems, with_weights


def test_a_model_that_returns_only_nan_is_undecided():
    result = audited("g(float[n] x) => (float[n] y) { zero = Sub(x, x) y = Div(zero, zero) }")
    assert result.undecided == ["whether the model works, as every call returned only NaN"]


def test_a_large_output_that_starts_with_nan_holds_numbers():
    text = "g(float[5000] x) => (float[5000] y) { y = Div(x, x) }"
    assert audited(text, inputs={"x": np.arange(5000.0)}).ok


def test_a_model_that_never_ran_is_undecided():
    result = audited(NEEDS_A_RATE)
    assert not result.ok
    assert result.problems == []
    assert result.undecided[0].startswith("no made-up call works (--inputs")


def test_a_real_call_decides_it():
    result = audited(NEEDS_A_RATE, inputs={"x": [1, 2, 3], "rate": [16000]})
    assert result.ok
    assert result.working_calls > 5


def test_a_real_call_is_cut_and_repeated():
    backends.calls.clear()
    audited(
        "g(float[n] x) => (float[n] y) { y = Neg(x) }", inputs={"x": [7, 8, 9]}, backend=named("Recording")
    )
    made = [x.tolist() for (x,) in backends.calls]
    assert made[0] == [7, 8, 9]
    assert [7] in made
    assert [7, 8, 9, 7, 8, 9, 7] in made


def test_a_long_real_call_is_made_once_and_then_cut():
    backends.calls.clear()
    audited(
        "g(float[n] x) => (float[n] y) { y = Neg(x) }",
        inputs={"x": np.ones(9000)},
        backend=named("Recording"),
    )
    first, *others = [len(x) for (x,) in backends.calls]
    assert first == 9000
    assert max(others) < 100


def test_a_real_call_is_read_from_a_file_in_its_encoding(tmp_path):
    (tmp_path / "call.csv").write_bytes("city\nZürich\n".encode("cp1252"))
    graph = """g(string[n,1] city) => (float[n,1,1] y) {
        y = ai.onnx.ml.OneHotEncoder<cats_strings = ["Zürich"], zeros = 0>(city) }"""
    assert audited(graph, inputs=tmp_path / "call.csv", encoding="cp1252").ok


def test_a_real_call_that_does_not_fit_is_refused():
    with pytest.raises(ValidationError, match="rate"):
        audited(NEEDS_A_RATE, inputs={"x": [1, 2]})


def test_a_real_call_that_fails_is_a_problem():
    result = audited(NEEDS_A_RATE, inputs={"x": [1, 2], "rate": [5]})
    (problem,) = result.problems
    assert (problem.kind, problem.node) == ("fails", "gain")
    assert result.working_calls == 0
    assert result.calls == 1


def test_a_real_call_that_finds_no_memory_is_undecided():
    graph = "g(float[n] x) => (float[n] y) { y = Neg(x) }"
    result = audited(graph, inputs={"x": np.ones(200)}, backend=named("HasLittleMemory"))
    assert result.problems == []
    assert result.undecided[0].startswith("whether the given call works")


def test_a_real_call_with_two_sizes_for_a_name_shows_it_overtied():
    graph = "g(float[n] a, float[n] b) => (float[?] y) { y = Concat<axis=0>(a, b) }"
    assert audited(graph, inputs={"a": [1, 2], "b": [1, 2]}).ok
    result = audited(graph, inputs={"a": [1, 2], "b": [1, 2, 3]})
    assert problems(result) == [("overtied", "n")]
    assert observed(result)["a"] == "float[?]"


def test_the_lengths_of_a_real_call_follow_its_rows():
    graph = """g(float[seq,batch] x, int64[batch] lengths) => (float[seq,batch] y) {
        y = ReverseSequence(x, lengths) }"""
    assert findings(audited(graph, inputs={"x": np.ones((9, 2)), "lengths": [9, 6]})) == []


@pytest.mark.parametrize(
    ("declared", "node", "value"),
    [
        ("float[m]", "Identity(w)", np.ones(0)),
        ("optional(float[m])", "Identity(x)", None),
        ("seq(float[m])", "ConcatFromSequence<axis=0>(w)", [np.ones(3), np.ones(3)]),
        ("seq(float[m])", "Identity(x)", [np.ones(())]),
    ],
)
def test_a_real_call_may_hold_empty_values_and_containers(declared, node, value):
    graph = f"g(float[2] x, {declared} w) => (float[?] y) {{ h = {node} y = Concat<axis=0>(x, h) }}"
    result = audited(graph, inputs={"x": [1, 2], "w": value}, ignore="unused")
    assert findings(result) == []
    assert result.working_calls > 5


def branching(condition):
    return f"""g(float[n] x, int64 rate) => (float[?] y) <int64 usual = {{16000}}, int64[1] five = {{5}}> {{
        {condition} y = If(c) <then_branch = a() => (float[?] p) {{ p = Reshape(x, five) }},
                               else_branch = b() => (float[?] q) {{ q = Reshape(x, five) }}> }}"""


def test_a_branch_that_a_real_setting_picks_is_judged():
    graph = branching("c = Equal(rate, usual)")
    assert audited(graph).problems == []
    assert problems(audited(graph, inputs={"x": np.ones(5), "rate": 16000})) == [("pinned", "n")]


def test_a_branch_that_repeated_values_pick_is_undecided():
    graph = branching("top = ReduceMax<keepdims=0>(x) whole = Cast<to=7>(top) c = Equal(whole, rate)")
    result = audited(graph, inputs={"x": np.ones(5), "rate": 16000})
    assert result.undecided[0].startswith("whether n is free, as the call's values may be the cause")


@pytest.mark.parametrize(
    ("inputs", "nodes"),
    [
        ("float[n] x", "row = Gather(table, nine) y = Mul(x, row)"),
        ("float[4] x", "seven = Abs(nine) y = Reshape(x, seven)"),
        ("float[n,4] x", "h = Squeeze(x) wide = ConstantOfShape(nine) y = Add(h, wide)"),
    ],
)
def test_a_failure_that_no_input_could_avoid_is_a_problem(inputs, nodes):
    constants = "float[2] table = {1, 2}, int64[1] nine = {9}"
    result = audited(f"g({inputs}) => (float[] y) <{constants}> {{ {nodes} }}")
    assert [problem.kind for problem in result.problems] == ["fails"]
    assert result.undecided == []


@pytest.mark.parametrize(
    ("inputs", "nodes"),
    [
        ("float[n] x", "y = Reshape(x, far)"),
        ("float[n] x", "five = Constant<value_ints=[5]>() h = Tile(x, five) y = Gather(h, far)"),
        ("float[] x", "y = Reshape(x, far)"),
        ("float[2] x, int64[1] i", "j = Add(i, far) y = Gather(x, j)"),
    ],
)
def test_a_failure_that_another_call_could_avoid_is_undecided(inputs, nodes):
    result = audited(f"g({inputs}) => (float[] y) <int64[1] far = {{100000003}}> {{ {nodes} }}")
    assert result.problems == []
    assert not result.ok


def test_a_failure_that_names_no_sizes_is_undecided():
    graph = "g(float[n,m] x) => (float[] y) { y = MatMul(x, w) }"
    result = audited(with_weights(graph, w=np.ones((777, 1), np.float32)))
    assert "fails" not in [problem.kind for problem in result.problems]


def test_a_node_that_only_one_size_reaches_is_undecided():
    result = audited("""g(float[n] x) => (float[] y) <int64[1] two = {2}, int64[1] minus = {-7}> {
        h = Reshape(x, two) t = Tanh(h) seven = Neg(minus) y = Reshape(t, seven) }""")
    assert result.problems == []


def test_a_real_call_that_fails_at_no_known_node():
    graph = "g(float[n] x) => (float[n] y) { y = Neg(x) }"
    result = audited(graph, inputs={"x": np.ones(30)}, backend=named("RefusesOver20"))
    assert problems(result) == [("fails", "")]


def test_a_size_that_could_not_be_changed_is_undecided():
    graph = "g(bool[n,9000000] x) => (int64 y) { y = Size(x) }"
    result = audited(graph, inputs={"x": np.ones((1, 9000000), bool)})
    assert result.undecided[0].startswith("whether n is free")


def test_an_input_with_no_declared_shape_is_a_note():
    result = audited("g(float[] x) => (float[] y) { y = Neg(x) }")
    assert findings(result) == ["x declares no shape, so its axes were not varied"]


def switched(on, off="Neg(x)"):
    return f"""g(float[n] x, bool[1] use) => (float[n] y)
        <int64[1] zero = {{0}}, int64[1] five = {{5}}, int64[1] far = {{100000003}}> {{
        y = If(use) <then_branch = a() => (float[?] p) {{ p = {on} }},
                     else_branch = b() => (float[?] q) {{ q = {off} }}> }}"""


@pytest.mark.parametrize("inputs", [None, {"x": [1, 2], "use": [False]}, {"x": [1, 2], "use": [True]}])
def test_both_settings_of_a_switch_are_audited(inputs):
    doubled = "Concat<axis=0>(x, x)"
    assert findings(audited(switched("Abs(x)"), inputs=inputs)) == []
    assert problems(audited(switched(doubled), inputs=inputs)) == [("output", "y")]
    assert problems(audited(switched("Abs(x)", doubled), inputs=inputs)) == [("output", "y")]


def test_a_size_is_observed_as_pinned_only_if_it_is_in_every_setting():
    pinning = "Reshape(x, five)"
    assert observed(audited(switched("Abs(x)", pinning)))["x"] == "float[n]"
    result = audited(switched(pinning, pinning))
    assert problems(result) == [("pinned", "n")]
    assert observed(result)["x"] == "float[5]"


def test_a_bound_is_observed_only_if_it_is_in_every_setting():
    result = audited(switched("Abs(x)", "Slice(x, zero, five)"))
    assert problems(result) == [("output", "y")]
    assert result.observed.constraints.ranges == {}


def test_a_setting_that_never_ran_is_undecided():
    graph = switched("Reshape(x, far)")
    assert "no call with 'use = True' works" in audited(graph).undecided[0]
    assert audited(graph, ignore="undecided:use").ok


def test_what_both_settings_show_is_said_once():
    pairs = "Reshape(x, five)"
    graph = switched(pairs, pairs).replace("int64[1] five = {5}", "int64[2] five = {-1, 5}")
    result = audited(graph.replace("(float[n] y)", "(float[] y)").replace("float[?]", "float[]"))
    assert len(result.notes) == 1


def test_what_neither_setting_can_tell_is_asked_once():
    graph = switched("Cast<to=1>(d)", "Cast<to=1>(d)")
    result = audited(
        graph.replace("y = If", "size = Size(x) gap = Sub(size, five) d = Div(five, gap) y = If")
    )
    assert len(result.undecided) == 1


def test_a_mask_that_decides_a_branch_is_no_switch():
    graph = branching("whole = Cast<to=7>(rate) count = ReduceSum(whole) c = Equal(count, usual)")
    graph = graph.replace("int64 rate", "bool[3] rate").replace("Reshape(x, five)", "Neg(x)")
    assert audited(graph).calls == audited(graph.replace("bool[3]", "int64[3]")).calls


def layered(count):
    """Two faults, each in so many outputs."""
    outputs = ", ".join(f"float[n] key{place}, float[n] value{place}" for place in range(count))
    nodes = " ".join(
        f"key{place} = Concat<axis=0>(x, x) value{place} = Concat<axis=0>(x, x, x)" for place in range(count)
    )
    return f"g(float[n] x) => ({outputs}) {{ {nodes} }}"


def test_problems_of_one_cause_are_one():
    keys, values = audited(layered(4)).problems
    assert (keys.path, keys.others) == ("key0", ("key1", "key2", "key3"))
    assert values.path == "value0"
    assert str(keys).startswith("output: key0 and 3 more: expected float[n]")


def test_sizes_that_different_nodes_pin_are_not_grouped():
    nodes = " ".join(f"{name}2 = Reshape({name}, five)" for name in "abc")
    graph = f"""g(float[i] a, float[j] b, float[k] c) => (float[?] a2, float[?] b2, float[?] c2)
        <int64[1] five = {{5}}> {{ {nodes} }}"""
    assert len(audited(graph).problems) == 3


@pytest.mark.parametrize(
    ("ignore", "left"),
    [
        (["output"], []),
        ("output:key*", ["value0"]),
        (["output:key*, output:value*"], []),
        (["output:key0", "pinned"], ["value0", "key1"]),
        (["output:key"], ["key0", "value0"]),
        (["undecided"], ["key0", "value0"]),
    ],
)
def test_a_problem_is_ignored_by_its_kind_and_name(ignore, left):
    result = audited(layered(4), ignore=ignore)
    assert [problem.path for problem in result.problems] == left
    assert result.ok == (not left)
    assert len(result.ignored) + sum(1 + len(problem.others) for problem in result.problems) == 8


def test_the_name_of_an_unnamed_axis_is_no_pattern():
    graph = "g(float[?] x) => (float[5] y) <int64[1] five = {5}> { y = Reshape(x, five) }"
    assert audited(graph, ignore="pinned:x[0]").ok


@pytest.mark.parametrize(
    ("ignore", "ok"), [("undecided", True), ("undecided:n", True), ("undecided:m", False)]
)
def test_a_question_is_ignored_by_its_dimension(ignore, ok):
    graph = "g(float[n] x, int64[1] size) => (float[?] y) { y = Reshape(x, size) }"
    result = audited(graph, ranges={"size": (2, 2)}, ignore=ignore)
    assert result.ok == ok
    assert len(result.ignored) == ok
    assert result.to_json()["ignored"] == result.ignored


@pytest.mark.parametrize(
    ("ignore", "message"), [("pined", "did you mean 'pinned'"), ("", "''"), ("output:", "a name")]
)
def test_an_unknown_kind_is_refused(ignore, message):
    with pytest.raises(ValidationError, match=message):
        audited(NEEDS_A_RATE, ignore=[ignore])
