"""If, Scan, Loop, and the recurrent layers, which are differentiated as a Scan."""

import numpy as np
import pytest

from onnxbind import Session, UnsupportedError
from onnxbind.autodiff import append_gradients, gradient
from tests.autodiff.checking import check, operators, parse, random_feeds, run


@pytest.mark.parametrize("condition", [True, False])
def test_if(condition):
    body = """e = Exp(x); y = If (c) <
        then_branch = first () => (float[] p) { p = Mul(x, e) },
        else_branch = second () => (float[] q) { t = Tanh(v); q = Add(t, e) }>"""
    check(parse("float[2,3] x, float[3] v, bool c", body), {"c": condition})


@pytest.mark.parametrize(
    "attributes",
    [
        "scan_input_axes = [0]",
        "scan_input_axes = [1], scan_output_axes = [1]",
        "scan_input_directions = [1], scan_output_directions = [0]",
        "scan_output_directions = [1]",
    ],
)
def test_scan(attributes):
    body = f"""last, all = Scan (s, x) <num_scan_inputs = 1, {attributes},
        body = step (float[] state, float[] row) => (float[] next, float[] out) {{
            m = MatMul(state, v); a = Add(m, row); next = Tanh(a); out = Mul(next, state) }}>
        y = Mul(all, last)"""
    check(parse("float[3,3] x, float[3] s, float[3,3] v", body))


def reading_rows(axis):
    body = f"""start = Constant <value = bool {{1}}> ()
        y = Loop (n, start, x) <body = step (int64 i, bool go, float[] state) => (bool on, float[] next) {{
        on = Identity(go); row = Gather<axis={axis}>(v, i); p = Mul(state, row); next = Sin(p) }}>"""
    return parse(f"float[3] x, float[{'3,4' if axis else '4,3'}] v, int64 n", body)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("trips", [0, 1, 4])
def test_loop(trips, axis):
    check(reading_rows(axis), {"n": trips})


def test_a_loop_scatters_the_rows_that_it_read_once_and_not_in_each_step():
    derived = gradient(reading_rows(0), "y", ["v"])
    in_main_graph = [node.op_type for node in derived.graph.node]
    assert in_main_graph.count("ScatterElements") == operators(derived).count("ScatterElements") == 1


@pytest.mark.parametrize("axis", [0, 1])
def test_the_reference_agrees_on_a_loop_that_reads_rows(axis):
    model = reading_rows(axis)
    feeds = random_feeds(model, {"n": 3}) | {"y_grad": np.ones(3, np.float32)}
    derived = gradient(model, "y", ["v"])
    found = Session(derived, backend="reference").run(feeds)["v_grad"]
    np.testing.assert_allclose(found, run(derived, feeds)["v_grad"], atol=1e-6)


def test_a_loop_that_ends_by_its_condition_and_grows_its_state():
    body = """start = Constant <value = bool {1}> ()
        last, sums = Loop ("", start, x) <
        body = step (int64 i, bool go, float[] state) => (bool on, float[] next, float[] sum) {
            t = Tanh(state); next = Concat <axis = 0> (state, t); sum = ReduceSumSquare(next)
            size = Size(next); most = Constant <value_int = 10> (); on = Less(size, most) }>
        y = Mul(last, sums)"""
    check(parse("float[2] x", body))


COLLECTING = """empty = SequenceEmpty()
    last, all = Loop (n, "", x, empty) <body = step (int64 i, bool go, float[] state, seq(float[]) before)
            => (bool on, float[] next, seq(float[]) after) {
        on = Identity(go); p = Mul(state, v); next = Sin(p); after = SequenceInsert(before, next) }>"""


@pytest.mark.parametrize("attributes", ["axis = -1", "axis = 1, new_axis = 1"])
def test_a_loop_that_collects_a_list(attributes):
    body = f"{COLLECTING}; y = ConcatFromSequence <{attributes}> (all)"
    check(parse("float[2,3] x, float[3] v, int64 n", body), {"n": 3})


def test_a_list_that_is_used_twice_is_refused():
    uses = "a = ConcatFromSequence <axis = 0> (all); b = ConcatFromSequence <axis = -2> (all); y = Mul(a, b)"
    with pytest.raises(UnsupportedError, match="the sequence 'all' is used more than once"):
        gradient(parse("float[2,3] x, float[3] v, int64 n", f"{COLLECTING}; {uses}"), "y", ["v"])


def test_an_if_inside_a_loop():
    body = """y = Loop (n, "", x) <body = step (int64 i, bool go, float[] state) => (bool on, float[] next) {
        on = Identity(go); one = Constant <value_int = 1> (); c = Equal(i, one)
        next = If (c) <then_branch = a () => (float[] p) { p = Mul(state, v) },
                       else_branch = b () => (float[] q) { q = Sin(state) }> }>"""
    check(parse("float[3] x, float[3] v, int64 n", body), {"n": 3})


def test_randomness_in_a_subgraph_is_refused():
    body = """y = If (c) <then_branch = a () => (float[] p) { r = RandomNormalLike(x); p = Mul(x, r) },
                          else_branch = b () => (float[] q) { q = Neg(x) }>"""
    with pytest.raises(UnsupportedError, match="If .*RandomNormalLike .*would not repeat its draw"):
        gradient(parse("float[3] x, bool c", body), "y", ["x"])


def recurrent(operator, attributes, optional, result="y = Identity(all)"):
    gates, sides = {"RNN": 1, "GRU": 3, "LSTM": 4}[operator] * 2, 1 + ("bidirectional" in attributes)
    declared = {"b": f"float[{sides},{2 * gates}]", "lengths": "int32[3]", "p": f"float[{sides},6]"}
    declared |= dict.fromkeys("hc", f"float[{sides},3,2]")
    inputs = [f"float[4,3,5] x, float[{sides},{gates},5] w, float[{sides},{gates},2] r"]
    inputs += [f"{declared[name]} {name}" for name in optional if name]
    arguments = ", ".join(["x, w, r", *(name or '""' for name in optional)])
    outputs = "all, last, cell" if operator == "LSTM" else "all, last"
    return parse(
        ", ".join(inputs), f"{outputs} = {operator} <hidden_size = 2 {attributes}> ({arguments}); {result}"
    )


@pytest.mark.parametrize(
    ("operator", "attributes", "optional"),
    [
        ("RNN", "", []),
        ("GRU", "", []),
        ("LSTM", "", []),
        (
            "RNN",
            ', direction = "reverse", activations = ["LeakyRelu"], activation_alpha = [0.3]',
            ["b", "lengths", "h"],
        ),
        ("GRU", ', direction = "bidirectional"', ["b", "lengths", "h"]),
        ("GRU", ", linear_before_reset = 1, clip = 2.0", ["b", "", "h"]),
        ("LSTM", ', direction = "bidirectional"', ["b", "lengths", "h", "c", "p"]),
        ("LSTM", ", input_forget = 1, clip = 2.0", ["b"]),
    ],
)
def test_recurrent_layers(operator, attributes, optional):
    result = "y = Sum(all, last, cell)" if operator == "LSTM" else "y = Add(all, last)"
    model, given = recurrent(operator, attributes, optional, result), {"lengths": [4, 1, 3]}
    check(model, given)
    feeds = random_feeds(model, given)
    spelt_out = append_gradients(model, "y", ["x"]).model
    np.testing.assert_allclose(run(spelt_out, feeds)["y"], run(model, feeds)["y"], atol=1e-5)


@pytest.mark.parametrize(("operator", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_row_of_length_zero_gives_what_inference_gives(operator, gates):
    if operator == "RNN":
        pytest.importorskip("onnxruntime", "1.26")  # Before, its last state for such a row is not zero.
    inputs = f"float[2,2,3] x, float[2,{2 * gates},3] w, float[2,{2 * gates},2] r, int32[2] n, float[2,2,2] h"
    body = f'"", y = {operator} <hidden_size = 2, direction = "bidirectional"> (x, w, r, "", n, h)'
    model = parse(inputs, body)
    feeds = random_feeds(model, {"n": [2, 0]})
    found = run(append_gradients(model, "y", ["h"]).model, feeds)
    np.testing.assert_allclose(found["y"], run(model, feeds)["y"], atol=1e-6)
    assert found["h_grad"][:, 0].all()
    assert not found["h_grad"][:, 1].any()
