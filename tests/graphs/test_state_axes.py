"""Following an axis through a graph, and what that shows about a state."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from onnxbind import Signature
from onnxbind.graphs import Length, StateAxes, outline
from onnxbind.graphs._axes import AxisIndex, ValueAxis
from tests.sessions.models import model

CONSTANTS = """<int64 index = {1}, int64[1] one = {1}, int64[2] ends = {0, -1}, int64[3] fold = {0, 0, -1},
    float[5,4] w = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}, float[1,1,1,1] wide = {1}>"""
SIZES = (2, 3, 5)  # No two are alike, and no node makes one of them anew, so a size tells an axis.


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Transpose(x)",
        "y = Transpose<perm = [1, 2, 0]>(x)",
        "y = Add(wide, x)",
        "y = Unsqueeze(x, ends)",
        "more = Unsqueeze(x, one) y = Squeeze(more, one)",
        "y = ReduceSum(x, one)",
        "y = ReduceSum<keepdims = 0>(x, one)",
        "axes = Constant<value_ints = [-1]>() y = ReduceMax<keepdims = 0>(x, axes)",
        "y = Gather<axis = 1>(x, index)",
        "y = Gather<axis = -3>(x, one)",
        "ids = Cast<to = 7>(x) y = Gather(w, ids)",
        "y = MatMul(x, w)",
        "flat = Gather<axis = 1>(x, index) y = Gemm(flat, w)",
        "two = ReduceSum<keepdims = 0>(x, one) turned = Transpose(two) y = Gemm<transA = 1>(turned, w)",
        "product = MatMul(x, w) y = Reshape(product, fold)",
    ],
)
def test_an_axis_is_followed_to_where_a_run_has_it(nodes):
    made = model(f"g(float[a,b,c] x) => (float[] result) {CONSTANTS} {{ {nodes} result = Identity(y) }}")
    (y,) = ReferenceEvaluator(made).run(["y"], {"x": np.zeros(SIZES, np.float32)})
    index = AxisIndex(outline(made))
    for place, size in enumerate(SIZES):
        reached = index.follow([ValueAxis("x", place, 3)], index.onward).axes
        expected = [ValueAxis("y", at, y.ndim) for at, found in enumerate(y.shape) if found == size]
        assert [axis for axis in reached if axis.value == "y"] == expected


def axes_of(inputs, nodes):
    made = model(f"g({inputs}) => (float[] next) {CONSTANTS} {{ {nodes} }}", opset=24)
    return StateAxes(outline(made), Signature.from_model(made).inputs)


@pytest.mark.parametrize(
    ("inputs", "nodes", "place"),
    [
        ("float[batch] z, float[?,?,3] x", "next = GRU(x, w, w)", ("x", 1)),
        ("float[batch] z, float[?,?,3] x", "next = GRU<layout = 1>(x, w, w)", ("x", 0)),
        ("float[?,?,3] x", "t = Transpose<perm = [1, 0, 2]>(x) next = GRU(t, w, w)", ("x", 0)),
        ("float[?,1,n,4] x", "next = Attention(x, x, x)", ("x", 0)),
        ("float[n] z, float[?,batch_size] x", "next = Neg(x)", ("x", 1)),
        ("float[?] z, float[t,N] x", "next = Neg(x)", ("x", 1)),
        ("float[?,n] x", "next = Concat<axis = 1>(w, x)", ("x", 0)),
        ("float[?,?,4] x", "next = Concat<axis = 0>(w, x)", ("x", 1)),
        ("float[?,4] x", "next = Concat<axis = 0>(w, x)", None),
        ("float[?,?] z, float[?] x", "next = Neg(x)", ("z", 0)),
    ],
)
def test_the_batch_axis_of_a_call(inputs, nodes, place):
    axes = axes_of(inputs, nodes)
    assert axes.batch(axes.roles.inputs) == place


@pytest.mark.parametrize(
    ("dims", "node", "length", "rows"),
    [
        ("2,?,?,?,?", 'y, next = com.microsoft.Attention(x, w, w, "", s)', Length(3, 0, keeps_all=True), 1),
        (
            "2,?,?,?,?",
            'y, next = com.microsoft.Attention<past_present_share_buffer = 1>(x, w, w, "", s)',
            Length(3, None),
            1,
        ),
        (
            "?,?,?,?",
            'y, next = com.microsoft.MultiHeadAttention(x, x, x, "", "", "", s, x, index)',
            Length(2, None),
            0,
        ),
        ("?,?,?,?", "next = TensorScatter(s, x)", Length(2, None), 0),
        ("?,?,?,?", "y, next = com.microsoft.LinearAttention(x, x, x, s)", None, 0),
        ("?,?,?", 'y, next = GRU(x, w, w, "", "", s)', None, 1),
        ("?,?", "mixed = MatMul(s, w) next = Concat<axis = 0>(mixed, x)", None, None),
    ],
)
def test_what_an_operator_shows_about_its_state(dims, node, length, rows):
    axes = axes_of(f"float[] x, float[{dims}] s", node)
    assert axes.length("s", "next", ()) == length
    assert axes.rows("s", range(len(dims.split(","))), None) == rows
