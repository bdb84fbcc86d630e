import numpy as np
import pytest

from onnxbind import ExecutionError, ValidationError
from tests.sessions.models import AFFINE, COUNTER, assert_same, floats, needs_onnxruntime, on_both, session

BRANCHES = """g(float[2] x, int64 i) => (float[2] cheap, float risky) {
    cheap = Neg(x)
    risky = Gather(x, i)
}"""
NESTED = """g(bool flag, float[2] x, int64 n) => (float[2] y) <float[2] w = {10, 20}, bool go = {1}> {
    doubled = Add(x, x)
    y = If(flag) <
        then_branch = yes() => (float[2] looped) {
            shift = Neg(x)
            looped = Loop(n, go, x) <body = step(int64 i, bool again, float[2] sum) => (bool more, next) {
                more = Identity(again)
                shifted = Add(sum, shift)
                next = Add(shifted, doubled)
            }>
        },
        else_branch = no() => (float[2] scaled) { scaled = Mul(doubled, w) }
    >
}"""


def types(values):
    return {name: str(info) for name, info in values.items()}


@on_both
def test_a_branch_that_is_not_asked_for_does_not_run(backend):
    both, feeds = session(BRANCHES, backend), {"x": floats(1, 2), "i": np.array(9)}
    with pytest.raises(ExecutionError):
        both.run(feeds)
    for given in (feeds, feeds, {"x": floats(1, 2)}, [floats(1, 2)]):
        assert_same(dict(both.run(given, outputs=["cheap"])), {"cheap": floats(-1, -2)})
    assert_same(both.plan(inputs=["x"], outputs=["cheap"])(floats(3, 4))[0], floats(-3, -4))
    with pytest.raises(ValidationError, match="i: .*missing"):
        both.run({"x": floats(1, 2)}, outputs=["risky"])
    with pytest.raises(ValidationError, match="i: expected int64"):
        both.run({"x": floats(1, 2), "i": 0.5}, outputs=["cheap"])


def test_a_pruned_model_is_loaded_once_and_only_if_it_saves_work():
    loaded = []

    class Recording:
        def prepare(self, model, device):
            loaded.append([node.op_type for node in model.graph.node])

    chain = session("g(float x) => (float a, float b) { a = Neg(x) b = Abs(a) }", Recording())
    plans = [chain.plan(outputs=names) for names in (["b"], ["b", "a"], ["a"], ["a"])]
    assert loaded == [["Neg", "Abs"], ["Neg"]]
    assert [plan.outputs for plan in plans] == [("b",), ("b", "a"), ("a",), ("a",)]


@on_both
def test_a_model_runs_in_stages(backend):
    whole, x = session(AFFINE, backend), floats([1, 1, 1])
    head, tail = whole.subgraph(outputs=["scaled"]), whole.subgraph(inputs=["scaled"])
    assert types(head.signature.outputs) == types(tail.signature.inputs) == {"scaled": "float[n,3]"}
    whole.close()
    assert_same(head.run([x])["scaled"], floats([1, 2, 3]))
    assert_same(tail.run(head.run([x]))["y"], floats([2, 3, 4]))


@on_both
def test_a_cut_may_fall_on_an_initializer_or_on_one_output_of_a_node(backend):
    assert_same(
        session(AFFINE, backend).subgraph(inputs=["w", "x"]).run([[0, 0, 5], [[1, 1, 1]]])["y"],
        floats([1, 1, 6]),
    )
    halves = session(
        "g(float[2] x) => (float[1] y) { a, b = Split<num_outputs = 2>(x) y = Sub(a, b) }", backend
    )
    assert_same(halves.subgraph(inputs=["a", "x"]).run({"a": [10], "x": [1, 2]})["y"], floats(8))


def test_sizes_that_inference_cannot_tell_are_anonymous():
    found = session("g(float[3] x) => (float[1,?] y) { places = NonZero(x) y = Cast<to = 1>(places) }")
    assert types(found.subgraph(inputs=["places"]).signature.inputs) == {"places": "int64[1,?]"}


@needs_onnxruntime
def test_the_runtime_or_the_caller_tells_the_types_that_onnx_cannot():
    vendor = session("g(float[2] x) => (float[2] y) { smooth = com.microsoft.Gelu(x) y = Neg(smooth) }")
    assert_same(vendor.subgraph(outputs=["smooth"]).run([[0, 50]])["smooth"], floats(0, 50))
    asked, told = vendor.subgraph(inputs=["smooth"]), vendor.subgraph(inputs={"smooth": "float[2]"})
    assert types(asked.signature.inputs) == {"smooth": "float[]"}
    assert types(told.signature.inputs) == {"smooth": "float[2]"}
    assert_same(asked.run([[1, 2]])["y"], floats(-1, -2))


@pytest.mark.parametrize(
    ("cut", "message"),
    [
        ({"outputs": ["nonesuch"]}, "nonesuch: expected the name of a value"),
        ({"inputs": ["x"], "outputs": ["risky"]}, "i: expected a place among the inputs"),
        ({"outputs": []}, "at least one name"),
    ],
)
def test_an_impossible_cut_is_refused(cut, message):
    with pytest.raises(ValidationError, match=message):
        session(BRANCHES).subgraph(**cut)


@on_both
def test_pruning_keeps_what_bodies_capture(backend):
    part = session(NESTED, backend).subgraph(inputs=["flag", "x", "n", "doubled"])
    assert_same(part.run([False, [1, 1], 0, [3, 4]])["y"], floats(30, 80))


@on_both
def test_a_branch_runs_on_its_own(backend):
    branch = session(NESTED, backend).body("y", attribute="else_branch")
    assert types(branch.signature.inputs) == {"doubled": "float[2]"}
    assert_same(branch.run([[1, 2]])["scaled"], floats(10, 40))
    assert_same(branch.run({"doubled": [1, 2], "w": [2, 2]})["scaled"], floats(2, 4))


@on_both
def test_a_nested_loops_body_takes_values_from_every_outer_scope(backend):
    whole = session(NESTED, backend)
    step = whole.body("looped")
    assert list(step.signature.inputs) == ["i", "again", "sum", "shift", "doubled"]
    assert_same(step.run([0, True, [1, 1], [2, 2], [3, 4]])["next"], floats(6, 7))
    inside = whole.subgraph(outputs=["shifted"])
    assert_same(inside.run({"sum": [1, 1], "shift": [2, 3]})["shifted"], floats(3, 4))


@on_both
def test_a_scans_body_gets_the_types_of_one_slice(backend):
    scan = session(
        """g(float[2] start, float[n,2] rows) => (float[2] total) {
            total = Scan<num_scan_inputs = 1, body = step(sum, row) => (next) { next = Add(sum, row) }>(
                start, rows)
        }""",
        backend,
    )
    step = scan.body("total")
    assert types(step.signature.inputs) == {"sum": "float[2]", "row": "float[2]"}
    assert_same(step.run([[1, 2], [3, 4]])["next"], floats(4, 6))


def test_choosing_a_body_says_what_there_is():
    with pytest.raises(ValidationError, match="then_branch or else_branch"):
        session(NESTED).body("y")
    with pytest.raises(ValidationError, match=r"a node with a body \(total\)"):
        session(COUNTER).body("nonesuch")
