"""A batch through If, Loop, Scan and local functions."""

import numpy as np
import onnx
import pytest

from onnxbind import ValidationError
from tests.editing.models import bare
from tests.editing.rows import added, freed, require_rows, traced


def branching(condition, then, otherwise):
    return f"""{condition}
        y = If(c) <then_branch = a() => (p) {{ {then} }}, else_branch = b() => (q) {{ {otherwise} }}>"""


BY_FLAG = "c = Greater(flag, w1)"
BY_ROW = "m = ReduceMax(x) c = Greater(m, w1)"
FLATTEN = "h = Reshape(x, i1_6) {} = Softmax(h)"


def require_both_ways(subject, axes, axis=0):
    result = freed(subject, axes)
    for flag in (-9, 9):
        held = [onnx.ModelProto.FromString(each.SerializeToString()) for each in (subject, result)]
        for each in held:
            each.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([flag]), "flag"))
            del each.graph.input[-1]
        require_rows(held[0], axes, held[1], axis)
    return added(subject, result)


@pytest.mark.parametrize(
    ("then", "otherwise"),
    [
        (FLATTEN.format("p"), "q = Reshape(x, i1_6)"),
        (FLATTEN.format("p"), "q = Identity(w1x6)"),
        ("p = Identity(w1x6)", FLATTEN.format("q")),
        ("t = Transpose(x) p = Reshape(t, i1_6)", FLATTEN.format("q")),
        ("p = Transpose(x)", FLATTEN.format("q")),
    ],
    ids=["both", "shared else", "shared then", "other places", "other ranks"],
)
def test_both_branches_of_a_switch_are_rewritten(then, otherwise):
    subject, axes = traced(
        f"(float[B,2,3] x, float[1] flag) => (y) {{ {branching(BY_FLAG, then, otherwise)} }}"
    )
    assert "Scan" not in require_both_ways(subject, axes)


def test_a_branch_that_no_call_takes_need_not_run():
    fixed = "k = Shape<start=2>(x) c = Equal(k, i3)"
    subject, axes = traced(
        f"(float[B,2,3] x) => (y) {{ {branching(fixed, FLATTEN.format('p'), 'q = Gather(x, i9)')} }}"
    )
    result = freed(subject, axes)
    require_rows(subject, axes, result)
    assert "Scan" not in added(subject, result)


def test_a_branch_that_the_traced_call_fails_in_runs_row_by_row():
    by_length = "k = Shape<start=1, end=2>(x) c = Greater(k, i1)"
    nodes = branching(by_length, "p = ReduceMax(x, i1)", "q = Reshape(x, i1_1_3)")
    subject, axes = traced(f"(float[B,seq,3] x) => (y) {{ {nodes} }}")
    result = freed(subject, axes)
    require_rows(subject, axes, result)
    require_rows(subject, axes, result, sizes={"seq": 1})


def test_each_row_takes_its_own_branch():
    nodes = branching(
        "m = ReduceMean(x) k = Sub(m, m) c = Greater(m, k)", FLATTEN.format("p"), "q = Flatten(x)"
    )
    subject, axes = traced(f"(float[B,2,3] x) => (y) {{ {nodes} }}")
    require_rows(subject, axes, freed(subject, axes))


@pytest.mark.parametrize(
    ("then", "otherwise"),
    [("p = Identity(x)", "q = Transpose(x)"), ("p = NonZero(x)", "q = NonZero(x)")],
    ids=["by the branch", "within it"],
)
def test_rows_that_would_get_unlike_shapes_are_refused(then, otherwise):
    subject, axes = traced(f"(float[B,2,3] x) => (y) {{ {branching(BY_ROW, then, otherwise)} }}")
    with pytest.raises(
        ValidationError, match="the If node 'y' gives a shape that depends on the values of a row"
    ):
        freed(subject, axes)


def looping(first, step, *, count="s3", goes_on="more = Identity(go)", results="y", gathered=""):
    return f"""{results} = Loop({count}, , {first})
        <body = turn(int64 n, bool go, state) => (more, next{gathered}) {{
        {goes_on} {step} }}>"""


@pytest.mark.parametrize(
    ("nodes", "axis"),
    [
        (looping("w1x3", "h = Gather<axis=1>(x, n) k = Reshape(h, i1_3) next = Add(state, k)"), 0),
        (looping("x", "h = Reshape(state, i3_3) k = Softmax(h) next = Reshape(k, i1_3_3)"), 0),
        (looping("x", "next = Transpose<perm=[1,0,2]>(state)", count="s2"), 0),
        (looping("x", "next = Identity(w1x3x3)"), 0),
        (looping("x", "next = Concat<axis=1>(state, x)"), 0),
        (looping("w1", "next = Neg(state) item = Mul(x, state)", results="z, y", gathered=", item"), 1),
        (
            looping("w1", "next = Neg(state) item = Neg(state)", results="z, k", gathered=", item")
            + " y = Mul(x, k)",
            0,
        ),
        ("m = ReduceMax<keepdims=0>(x) " + looping("m", "next = Mul(state, m)"), "new"),
    ],
    ids=[
        "shared state",
        "own state",
        "moved state",
        "forgotten",
        "growing",
        "gathered",
        "shared result",
        "scalar",
    ],
)
def test_the_body_of_a_loop_is_rewritten(nodes, axis):
    subject, axes = traced(f"(float[B,3,3] x) => (y) {{ {nodes} }}")
    result = freed(subject, axes)
    require_rows(subject, axes, result, axis)
    assert added(subject, result)["Scan"] == nodes.count("ReduceMax")


def test_a_state_that_gets_its_rows_from_another_state_is_followed():
    subject, axes = traced("""(float[B,3] x) => (y) {
        a, y = Loop(s3, , w1x3, w1x3) <body = turn(int64 n, bool go, one, two) => (more, first, second) {
            more = Identity(go) first = Add(one, x) second = Concat<axis=1>(two, one) }> }""")
    require_rows(subject, axes, freed(subject, axes))


OWN_COUNT = "k = ArgMax<axis=1, keepdims=0>(x) count = Squeeze(k) "
UNTIL_LARGE = "m = ReduceMax<keepdims=0>(next) t = Cast<to=1>(s9) more = Less(m, t)"


@pytest.mark.parametrize(
    ("nodes", "axis"),
    [
        (OWN_COUNT + looping("x", "next = Add(state, state)", count="count"), 0),
        (
            "c = Cast<to=9>(s1) "
            + looping("x", f"next = Add(state, state) {UNTIL_LARGE}", goes_on="").replace(", ,", ", c,"),
            0,
        ),
        (
            looping(
                "x",
                "next = Neg(state) item = ReduceMax<keepdims=0>(state)",
                results="z, y",
                gathered=", item",
            ),
            "new",
        ),
    ],
    ids=["own count", "own condition", "gathered scalars"],
)
def test_a_loop_whose_rows_part_runs_row_by_row(nodes, axis):
    subject, axes = traced(f"(float[B,3] x) => (y) {{ {nodes} }}")
    require_rows(subject, axes, freed(subject, axes), axis)


@pytest.mark.parametrize(
    "loop",
    [
        looping("x", "next = Concat<axis=1>(state, x)", count="count"),
        looping("x", "next = Neg(state) item = Neg(next)", count="count", results="z, y", gathered=", item"),
    ],
    ids=["growing", "gathering"],
)
def test_a_loop_whose_result_follows_the_turns_of_a_row_is_refused(loop):
    subject, axes = traced(f"(float[B,3] x) => (y) {{ {OWN_COUNT} {loop} }}")
    with pytest.raises(
        ValidationError, match="the Loop node '[yz]' gives a shape that depends on the values"
    ):
        freed(subject, axes, inputs={"x": [[0, 0, 1]]})


def test_a_scan_runs_row_by_row():
    subject, axes = traced("""(float[3,B,2] x) => (y) {
        y = Scan(w1x2, x) <num_scan_inputs=1,
            body = turn(state, item) => (next) { next = Mul(state, item) }> }""")
    require_rows(subject, axes, freed(subject, axes))


def test_a_local_function_is_followed():
    subject, axes = traced("(float[B,2,3] x) => (y) { y = local.Flat(x) }")
    flat = """<domain: "local", opset_import: ["": 18]> Flat(a) => (b) {
        shape = Constant<value_ints=[1, 6]>() b = Reshape(a, shape) }"""
    subject.functions.append(onnx.parser.parse_function(flat))
    subject.opset_import.add(domain="local", version=1)
    result = freed(subject, axes)
    require_rows(subject, axes, result)
    assert "Scan" not in added(subject, result)


def test_each_item_of_a_sequence_holds_the_rows():
    subject, axes = traced("(float[B,4] x) => (seq(float[1,2]) y) { y = SplitToSequence<axis=1>(x, s2) }")
    result = freed(subject, axes)
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    assert [item.tolist() for item in bare(result, {"x": x})["y"]] == [x[:, :2].tolist(), x[:, 2:].tolist()]
    assert result.graph.output[0].type.sequence_type.elem_type.tensor_type.shape.dim[0].dim_param == "batch"


def test_a_state_that_is_declared_as_a_scalar_becomes_a_vector():
    subject, axes = traced("""(float[B] x) => (y) { m = Squeeze(x) y = Loop(s3, , m)
        <body = turn(int64 n, bool go, float state) => (bool more, float next) {
            more = Identity(go) next = Mul(state, m) }> }""")
    result = freed(subject, axes)
    require_rows(subject, axes, result, "new")
    onnx.checker.check_model(result, full_check=True)
    (loop,) = (node for node in result.graph.node if node.op_type == "Loop")
    assert not loop.attribute[0].g.input[2].type.tensor_type.HasField("shape")
