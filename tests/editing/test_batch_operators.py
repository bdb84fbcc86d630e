"""A batch through single operators: on an axis that they leave alone, and on one that they work along."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.editing.models import bare, types
from tests.editing.rows import added, freed, require_rows, traced

# The inputs, the nodes, and the axis of the rows in `y`. No row has to be moved for these.
IN_PLACE = [
    ("float[B,3] x", "y = Add(x, w3)", 0),
    ("float[B,3] x", "y = Add(x, w2x1x3)", 1),
    ("float[2,B,3] x, float[B,1] z", "y = Mul(x, z)", 1),
    ("float[B,3] x", "c = Greater(x, w3) y = Where(c, w1x3, x)", 0),
    ("float[B,3] x", "y = CastLike(x, w3)", 0),
    ("float[B,3] x", "k = CastLike(i1_2_3, x) y = Add(x, k)", 0),
    ("float[B,3] x", "y = MatMul(x, w3x2)", 0),
    ("float[B,3] x", "y = MatMul(x, w3)", 0),
    ("float[3,B] x", "y = MatMul(w2x3, x)", 1),
    ("float[3,B] x", "y = MatMul(w3, x)", 0),
    ("float[B,2,3] x, float[B,3,4] z", "y = MatMul(x, z)", 0),
    ("float[B,2,2,3] x", "y = MatMul(x, w2x3x4)", 0),
    ("float[B,3,4] x", "y = MatMul(w1x2x3, x)", 0),
    ("float[B,3] x", "y = Gemm(x, w3x2, w2)", 0),
    ("float[B,3] x, float[B,2] z", "y = Gemm<transB=1>(x, w2x3, z)", 0),
    ("float[3,B] x", "y = Gemm<transA=1>(x, w3x2, w1x2)", 0),
    ("float[3,B] x, float[B] z", "y = Gemm(w2x3, x, z)", 1),
    ("float[B,3] x", "y = Gemm<transB=1>(w2x3, x)", 1),
    ("float[B,3] x", 'y = Einsum<equation="bi, ij -> jb">(x, w3x2)', 1),
    ("float[2,B,3] x", 'y = Einsum<equation="a...i,ij->...aj">(x, w3x2)', 0),
    ("float[2,B,3] x", "y = ReduceSum(x, i0)", 1),
    ("float[2,B,3] x", "y = ReduceMean<keepdims=0>(x, i0_m1)", 0),
    ("float[2,B,3] x", "y = ArgMax<keepdims=0>(x)", 0),
    ("float[B,3] x", "y = Softmax(x)", 0),
    ("float[3,B] x", "y = Softmax<axis=0>(x)", 1),
    ("float[2,B,3] x", "y = LayerNormalization(x, w3)", 1),
    ("float[B,2,3] x", "y = LayerNormalization<axis=1>(x, w2x3)", 0),
    ("float[B,3] x", "y = LpNormalization(x)", 0),
    ("float[B,5] x", "y, k = TopK(x, i2)", 0),
    ("float[B,5] x", "k, y = TopK(x, i2)", 0),
    ("float[5,B] x", "y = CumSum(x, s0)", 1),
    ("float[5,B] x", "y = Slice(x, i1, i3)", 1),
    ("float[B,5] x", "y = Slice(x, i1, i3, im1)", 0),
    ("float[4,B] x", "a, y = Split<num_outputs=2>(x)", 1),
    ("float[B,2] x", "y = Concat<axis=1>(w1x3, x, x)", 0),
    ("float[B,2] x", "y = Pad(x, i0_1_0_2)", 0),
    ("float[2,B] x", "y = Pad(x, i1_1, , i0)", 1),
    ("float[B,2] x", "y = Tile(x, i1_3)", 0),
    ("float[B,1] x", "y = Expand(x, i2_1_3)", 1),
    ("float[B,1] x", "y = Expand(x, i3)", 0),
    ("float[B,2,3] x", "y = Transpose(x)", 2),
    ("float[B,2,3] x", "y = Transpose<perm=[1,0,2]>(x)", 1),
    ("float[B,3] x", "y = Unsqueeze(x, i0_m1)", 1),
    ("float[1,B,3] x", "y = Squeeze(x, i0)", 0),
    ("float[B,2,3] x", "y = Flatten(x)", 0),
    ("float[3,B] x", "y = Gather(x, i2_0)", 1),
    ("float[B,3,2] x", "y = Gather<axis=-2>(x, s1)", 0),
    ("int64[B,2] x", "y = Gather<axis=1>(w3x2x4, x)", 1),
    ("float[B,3] x, int64[B,2] k", "y = GatherElements<axis=1>(x, k)", 0),
    ("float[B,1] x, int64[B,1] k", "y = ScatterElements<axis=1>(w1x3, k, x)", 0),
    ("int64[B,2] x", "y = OneHot<axis=0>(x, s3, w2)", 1),
    ("float[B,3,3] x", "y = Trilu(x)", 0),
    ("float[B,2,4,4] x", "y = Conv(x, w3x2x2x2)", 0),
    ("float[B,2,4,4] x", "y = MaxPool<kernel_shape=[2,2]>(x)", 0),
    ("float[B,1,2,2] x", "y = Resize(x, , , i1_1_4_4)", 0),
    ("float[B,1,2,2] x", "y = Resize<axes=[2,3]>(x, , , i4_4)", 0),
    ("float[B,1,2,2] x", "y = Resize<axes=[3,-4]>(x, , , i4_1)", 0),
    ("float[B,1,2,2] x", "k = Cast<to=1>(i1_1_2_2) y = Resize(x, , k)", 0),
    ("float[B,1,3,3] x", "y = GridSample(x, w1x2x2x2)", 0),
    ("float[3,B,2] x", "y = LSTM<hidden_size=2>(x, w1x8x2, w1x8x2, , , w1x1x2, w1x1x2)", 2),
    ("float[3,B,2] x", "a, y = GRU<hidden_size=2>(x, w1x6x2, w1x6x2, , , w1x1x2)", 1),
    ("float[3,B] x, int64[B] k", "y = ReverseSequence(x, k)", 1),
    ("float[B,3] x, int64[B] k", "y = ReverseSequence<batch_axis=0, time_axis=1>(x, k)", 0),
    ("float[B,3] x", "k = Abs(w3) y = QuantizeLinear(x, k)", 0),
    ("float[3,B] x", "k = Abs(w1) y = QuantizeLinear(x, k)", 1),
    ("float[B,3] x", "y = com.microsoft.BiasGelu(x, w3)", 0),
    ("float[B,3] x", "y = ai.onnx.ml.Normalizer(x)", 0),
    ("float[B,3] x", "y = ai.onnx.ml.ArrayFeatureExtractor(x, i2_0)", 0),
    ("int64[B] x", "y = ai.onnx.ml.ArrayFeatureExtractor(w3, x)", 1),
    ("float[B,4] x", "q = SplitToSequence<axis=1>(x, s2) y = SequenceAt(q, s1)", 0),
    ("float[3,B] x", "q = SplitToSequence<keepdims=0>(x) y = ConcatFromSequence<axis=0, new_axis=1>(q)", 1),
    ("float[B,2] x", "q = SequenceConstruct(x, w1x3) y = ConcatFromSequence<axis=1>(q)", 0),
    ("float[B,2] x", "q = SequenceConstruct(x) k = SequenceLength(q) y = Gather<axis=1>(x, k)", 0),
]
# These work along the axis of the rows, which have to go elsewhere for them.
MOVED = [
    ("float[B,3] x", "h = Concat<axis=0>(x, w1x3) y = ReduceMax(h, i0)", 0),
    ("float[B,3] x", "h = Softmax<axis=0>(x) y = Add(h, x)", 0),
    ("float[B,3] x", "h = Pad(x, i1_0_0_0) y = Reshape(h, i1_6)", 0),
    ("float[B,3] x", "h = Tile(x, i2_1) y = Reshape(h, i1_6)", 0),
    ("float[B,3] x", "h = Expand(x, i2_3) y = Reshape(h, i1_6)", 0),
    ("float[B,2,3] x", "y = Gather(x, s0)", "new"),
    ("float[B,1,3] x", "y = Squeeze(x)", "new"),
    ("float[B,1] x", "y = Squeeze(x)", "new"),
    ("float[B,3] x", "h = Squeeze(x, i0) y = MatMul(h, w3x2)", "new"),
    ("float[B,1] x", "h = Squeeze(x) k = Neg(h) y = Unsqueeze(k, i0_1)", 0),
    ("float[B,3] x", "k = ReduceMax(x, i1) h = Squeeze(k) y = Div(x, h)", 0),
    ("float[2,B,3] x", "k = ReduceMax<keepdims=0>(x, i0_2) h = Squeeze(k) y = Div(x, h)", 1),
    ("float[B,3] x", "y = Mul(x, w2x3)", "new"),
    ("float[B,3] x", "h = Transpose(x) y = MatMul(x, h)", 0),
    ("float[B,2,3] x", "y = Reshape(x, i3_2)", 0),
    ("float[2,B,3] x", "y = Reshape(x, i3_2)", 0),
    ("float[B,2,3] x", "y = Flatten<axis=0>(x)", 0),
    ("float[3,B,2] x", "y = Flatten<axis=2>(x)", 0),
    ("float[B,2,3] x", "h = Reshape(x, i2_3) y = Add(h, w2x3)", 0),
    ("float[2,B,3] x", "h = Reshape(x, i2_3) y = Add(h, w2x3)", 0),
    ("float[B,4] x", "h = Reshape(x, i4) y = Gather(h, i3_0)", 0),
    ("float[B,3] x", "k = Unsqueeze(i0_2, i0) y = GatherND(x, k)", 0),
    ("float[B,3] x", "k = Unsqueeze(i0_2, i0) y = ScatterND(x, k, w1)", 0),
    ("float[B] x", "k = Unsqueeze(i0_2, i0) y = ScatterND(w1x3, k, x)", 0),
    ("float[B,4] x", "h = Reshape(x, i2_1_2) y = Conv(h, w1x1x2)", 0),
    (
        "float[B,2,4] x",
        "e = Slice(x, i4, i9, i2) h = Transpose(e) k = Transpose(h) y = Concat<axis=2>(x, k)",
        0,
    ),
]
# No axis is left for the rows in these, or the operator has no rule.
BY_ROW = [
    ("float[B,3] x", "k = ReduceMax(x) y = Div(x, k)", 0),
    ("float[B,3] x", "y = ReduceMean<keepdims=0>(x)", "new"),
    ("float[B,3] x", "h = Squeeze(x) y = Softmax(h)", "new"),
    ("float[B,3] x", "y = Gemm<transB=1>(x, x)", 0),
    ("float[B,3] x", "h = Squeeze(x) y = MatMul(h, h)", "new"),
    ("float[B,3] x", "h = Squeeze(x) y = MatMul(w2x3, h)", "new"),
    ("float[B,3] x, int64[B] k", "h = Squeeze(x) y = Gather(h, k)", 0),
    ("float[B,3] x, float[B] z", "k = Squeeze(z) y = Clip(x, k)", 0),
    ("float[B,2,2] x", "y = Det(x)", 0),
    ("float[B,2,2] x", 'y = Einsum<equation="bii->bi">(x)', 0),
    ("float[B,3] x", 'y = Einsum<equation="bi,ij">(x, w3x2)', 0),
    ("float[B,1,4] x", "a, y = MaxPool<kernel_shape=[2]>(x)", 0),
    ("float[B,3] x", "y, a, b = DynamicQuantizeLinear(x)", 0),
    ("float[B,2,2] x", "y = com.microsoft.Inverse(x)", 0),
    ("float[B,3,4] x", "y = com.microsoft.Attention<num_heads=2>(x, w4x12, w12)", 0),
    ("float[B,3] x", "h = Squeeze(x) y = ai.onnx.ml.Normalizer(h)", "new"),
]


def checked(inputs, nodes, axis, *, is_static=True, rows=1, opset=18):
    """A free size in any input makes the rewriting rely on no traced number."""
    extra = "" if is_static else ", float[other] unread"
    subject, axes = traced(f"({inputs}{extra}) => (y) {{ {nodes} }}", rows, opset)
    result = freed(subject, axes)
    require_rows(subject, axes, result, axis, counts=(1, 3))
    return added(subject, result)


on_both_kinds = pytest.mark.parametrize("is_static", [True, False], ids=["static", "dynamic"])


@on_both_kinds
@pytest.mark.parametrize(("inputs", "nodes", "axis"), IN_PLACE)
def test_rows_pass_through_an_axis_that_the_operator_leaves_alone(inputs, nodes, axis, is_static):
    more = checked(inputs, nodes, axis, is_static=is_static)
    assert more.keys().isdisjoint({"Scan", "Transpose"})
    assert "Reshape" not in more or "Flatten" in nodes


@on_both_kinds
@pytest.mark.parametrize(("inputs", "nodes", "axis"), MOVED)
def test_rows_leave_an_axis_that_the_operator_works_along(inputs, nodes, axis, is_static):
    assert "Scan" not in checked(inputs, nodes, axis, is_static=is_static)


@on_both_kinds
@pytest.mark.parametrize(("inputs", "nodes", "axis"), BY_ROW)
def test_a_node_with_no_room_for_rows_runs_once_for_each(inputs, nodes, axis, is_static):
    assert checked(inputs, nodes, axis, is_static=is_static)["Scan"] == 1


@pytest.mark.parametrize(
    ("opset", "inputs", "nodes", "axis"),
    [
        (7, "float[B,2,3] x", "y = Reshape(x, i1_6)", 0),
        (9, "float[B,5] x", "y = Slice<starts=[1], ends=[3], axes=[1]>(x)", 0),
        (9, "float[5,B] x", "y = Slice<starts=[1], ends=[3]>(x)", 1),
        (9, "float[B,2] x", "y = Pad<pads=[0,1,0,1]>(x)", 0),
        (12, "float[B,2,3] x", "y = Softmax(x)", 0),
        (12, "float[B,2,3] x", "y = ReduceSum<axes=[1]>(x)", 0),
        (12, "float[B,1,3] x", "y = Squeeze<axes=[1]>(x)", 0),
        (12, "float[B,1,3] x", "y = Squeeze(x)", "new"),
        (13, "float[B,1,3] x", "y = Squeeze(x)", "new"),
        (13, "float[2,B,3] x", "y = Softmax<axis=0>(x)", 1),
        (20, "float[B,2,3] x", "y = AffineGrid(x, i1_1_2_2)", 0),
        (23, "float[B,2,3,4] x", "y = Attention(x, x, w1x2x3x4, w1x1x3x3)", 0),
        (23, "float[B,2,3,4] x", "y = Attention(x, x, x, w3x3)", 0),
        (23, "float[B,2,3,4] x", "y = RotaryEmbedding(x, w1x3x2, w1x3x2)", 0),
        (23, "float[B,2,3,4] x, int64[B,3] k", "y = RotaryEmbedding(x, w3x2, w3x2, k)", 0),
    ],
)
def test_an_operator_is_read_by_its_opset(opset, inputs, nodes, axis):
    assert checked(inputs, nodes, axis, opset=opset).keys().isdisjoint({"Scan", "Transpose"})


def test_an_old_softmax_works_across_every_later_axis():
    assert "Reshape" in checked("float[2,B,3] x", "y = Softmax(x)", 1, opset=12)


@pytest.mark.parametrize(
    ("nodes", "axis"),
    [
        ("y = Reshape(x, i1_m1)", 0),
        ("y = Reshape(x, i0_0_2_2)", 0),
        ("h = Transpose<perm=[1,0,2]>(x) y = Reshape(h, i0_0_2_2)", 1),
        ("h = Transpose<perm=[1,0,2]>(x) k = Reshape(h, im1_2_2) y = Softmax<axis=1>(k)", 0),
        ("h = Transpose<perm=[1,0,2]>(x) k = Reshape(h, i0_4) y = MatMul(k, w4x2)", 0),
        ("h = Transpose<perm=[1,0,2]>(x) k = Reshape(h, im1_2) y = CumSum(k, s0)", 0),
        ("h = Transpose<perm=[1,2,0]>(x) y = Flatten(h)", 0),
        ("k = Shape(x) h = Flatten(x) y = Reshape(h, k)", 0),
        ("k = Shape<start=1>(x) h = ConstantOfShape(k) y = Add(x, h)", 0),
        ("k = Shape<end=1>(x) h = Cast<to=1>(k) y = Div(x, h)", 0),
        ("k = Size(x) h = Cast<to=1>(k) y = Div(x, h)", 0),
        ("k = Shape(x) h = ReduceMax(x, i2) y = Expand(h, k)", 0),
        ("k = Shape(x) h = ConstantOfShape(k) y = Concat<axis=2>(x, h)", 0),
        ("k = Shape(x) y = ConstantOfShape(k)", 0),
        ("y = Shape(x)", None),
    ],
)
@pytest.mark.parametrize("length", ["3", "seq"])
def test_sizes_that_the_graph_computes_are_those_of_one_row(nodes, axis, length):
    checked(f"float[B,{length},4] x", nodes, axis)


@on_both_kinds
@pytest.mark.parametrize(
    ("inputs", "nodes", "axis"),
    [
        ("float[B,2,3] x", "y = Reshape(x, i2_6)", 0),
        ("float[B,2,3] x", "y = Reshape(x, i4_3)", 0),
        ("float[3,B,4] x", "h = Reshape(x, i3_4_2) k = Softmax(h) y = Reshape(k, i3_2_4)", 1),
        ("float[B,3] x", "h = Tile(w1x2, i2_1) y = Concat<axis=1>(h, x)", 0),
        ("float[B,2,3] x", "h = Reshape(x, i4_3) k = Tile(w2x3, i2_1) y = Add(h, k)", 0),
        ("float[B,1] x", "y = Expand(x, i2_3)", 0),
        ("float[B,1,2,2] x", "y = Resize(x, , , i2_1_4_4)", 0),
        ("float[B,3] x", "k = Shape(x) h = Neg(x) y = Reshape(h, k)", 0),
        ("float[B,3] x", "k = Shape(x) h = ConstantOfShape(k) y = Concat<axis=1>(x, h)", 0),
    ],
)
def test_a_model_that_was_traced_with_two_rows_is_freed_too(inputs, nodes, axis, is_static):
    checked(inputs, nodes, axis, is_static=is_static, rows=2)


@pytest.mark.parametrize(
    "nodes",
    [
        "k = RandomNormal<shape=[1,3]>() y = Add(x, k)",
        "k = RandomUniformLike(w1x3) y = Add(x, k)",
        "k = RandomNormalLike(x) y = Add(x, k)",
    ],
)
def test_each_row_draws_its_own_noise(nodes):
    subject, axes = traced(f"(float[B,3] x) => (float[1,3] y) {{ {nodes} }}")
    with pytest.warns(UserWarning, match="'y' could not be verified: it is random"):
        result = freed(subject, axes)
    assert np.unique(bare(result, {"x": np.zeros((4, 3), np.float32)})["y"]).size == 12
    assert types(result)["y"] == "float[batch,3]"


STEPS = [
    "Transpose<perm=[1,0,2]>({})",
    "Transpose<perm=[2,0,1]>({})",
    "Reshape({}, i1_m1_2)",
    "Reshape({}, im1_1_3)",
    "Reshape({}, i2_3_m1)",
    "Reshape({}, i3_m1_1)",
    "Softmax<axis=0>({})",
    "Softmax<axis=1>({})",
    "CumSum({}, s2)",
    "Concat<axis=0>({0}, {0})",
    "Slice({}, im1, im99, i1, im1)",
    "Mul({0}, {0})",
]


@settings(max_examples=60, deadline=None)
@given(
    st.lists(st.sampled_from(STEPS), min_size=2, max_size=6), st.sampled_from(["B,3,4", "3,B,4", "B,seq,6"])
)
def test_any_chain_of_moves_keeps_each_row_whole(steps, shape):
    nodes = " ".join(f"v{place + 1} = {step.format(f'v{place}')}" for place, step in enumerate(steps))
    last = f"v{len(steps)}"
    subject, axes = traced(f"(float[{shape}] v0) => (y) {{ {nodes} y = Reshape({last}, i1_m1) }}")
    require_rows(subject, axes, freed(subject, axes, verify=False), counts=[3])


def test_each_row_draws_its_own_scalar():
    subject, axes = traced("(float[B] x) => (y) { k = Squeeze(w1) h = RandomNormalLike(k) y = Add(x, h) }")
    result = freed(subject, axes, verify=False)
    assert np.unique(bare(result, {"x": np.zeros(4, np.float32)})["y"]).size == 4
