"""Each faster formulation is used, and gives the gradients that plain numpy does."""

from unittest import mock

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

from onnxbind.sessions import open_repeated
from onnxbind.values import sample
from tests.training.models import model_of, normal, session_on


def gradients(nodes, inputs, cotangent, backend=None, **weights):
    """Of the sum of `y` times `cotangent`. All sizes that the session is fed are dynamic."""
    feeds = inputs | {"dy": cotangent}
    declared = ", ".join(f"float[n{',?' * (value.ndim - 1)}] {name}" for name, value in feeds.items())
    text = f"({declared}) => (float loss) {{ {nodes} p = Mul(y, dy) loss = ReduceSum<keepdims=0>(p) }}"
    session = session_on(model_of(text, **weights), loss=None, backend=backend)
    session.train_step(feeds)
    return session.gradients


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("sizes", "kernel"),
    [((6,), (2,)), ((4, 6), (2, 2)), ((5, 7), (2, 2)), ((4, 3), (2, 1)), ((2, 5, 4), (2, 2, 2))],
)
def test_max_pool_after_relu_sends_the_gradient_to_the_first_of_equals(sizes, kernel, dynamic):
    x = np.round(normal(2, 3, *sizes))
    dy = normal(2, 3, *np.floor_divide(sizes, kernel))
    expected = np.zeros_like(x)
    for place in np.ndindex(dy.shape):
        window = (*place[:2], *(slice(at * k, at * k + k) for at, k in zip(place[2:], kernel, strict=True)))
        expected[window].flat[x[window].argmax()] = dy[place] * (x[window].max() > 0)
    source = "shape = Shape(zeros) h = Reshape(x, shape)" if dynamic else "h = Identity(x)"
    nodes = f"{source} r = Relu(h) y = MaxPool<kernel_shape={list(kernel)}, strides={list(kernel)}>(r)"
    assert_array_equal(gradients(nodes, {"zeros": 0 * x}, dy, x=x)["x"], expected)


@pytest.mark.parametrize(("channels", "filters"), [(1, 16), (3, 2), (16, 5)])
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (3, 2)])
def test_each_form_of_a_convolutions_weight_gradient(channels, filters, stride, dilation):
    x = normal(2, channels, 9, 8)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 0), (2, 1)])
    windows = sliding_window_view(padded, (2 * dilation + 1, dilation + 1), axis=(2, 3))
    windows = windows[:, :, ::stride, ::stride, ::dilation, ::dilation]
    dy = normal(2, filters, *windows.shape[2:4])
    nodes = f"y = Conv<pads=[1,2,0,1], strides={[stride] * 2}, dilations={[dilation] * 2}>(x, w)"
    found = gradients(nodes, {"x": x}, dy, w=normal(filters, channels, 3, 2))["w"]
    assert_allclose(found, np.einsum("nchwij,nfhw->fcij", windows, dy), atol=1e-4)


def nodes_that_run(model, backend=None, **choices):
    """The train step's nodes, as the runtime gets them."""
    seen = []

    def spy(model, *arguments, **keywords):
        seen.append(list(model.graph.node))
        return open_repeated(model, *arguments, **keywords)

    with mock.patch("onnxbind.training._session._runtime.open_repeated", spy):
        session = session_on(model, backend=backend, **choices)
        session.train_step(sample(session.train_signature))
    return seen[0]


def operators_that_run(model, backend=None, **choices):
    return [node.op_type for node in nodes_that_run(model, backend, **choices)]


def small_cnn():
    text = """(float[n,1,6,6] x) => (float[n,8] y) {
        h = Conv(x, w) r = Relu(h) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r) y = Flatten(p) }"""
    return model_of(text, w=normal(2, 1, 3, 3))


def test_pooling_comes_before_relu_and_gives_no_unread_indices():
    nodes = nodes_that_run(small_cnn())
    operators = [node.op_type for node in nodes]
    assert operators.index("MaxPool") < operators.index("Relu")
    text = "(float[n,1,4] x) => (float[n,1,2] y) { p, i = MaxPool<kernel_shape=[3]>(x) y = Mul(p, w) }"
    nodes = nodes_that_run(model_of(text, w=normal(2)), loss="mse")
    assert [len(node.output) for node in nodes if node.op_type == "MaxPool"] == [1]


def test_the_cpu_rewrites_fire_on_onnxruntime_only():
    on_cpu, elsewhere = (operators_that_run(small_cnn(), backend) for backend in ("onnxruntime", "reference"))
    assert ("HardSigmoid" in on_cpu, "SoftmaxCrossEntropyLoss" in on_cpu) == (True, False)
    assert ("HardSigmoid" in elsewhere, "SoftmaxCrossEntropyLoss" in elsewhere) == (False, True)


def test_a_layer_norm_that_is_spelt_out_is_fused():
    text = """(float[n,4] x) => (float[n,4] y) <float two = {2}, float eps = {0.00001}> {
        m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) s = Pow(d, two) v = ReduceMean<axes=[-1]>(s)
        p = Add(v, eps) r = Sqrt(p) q = Div(d, r) t = Mul(q, scale) y = Add(t, bias) }"""
    operators = operators_that_run(model_of(text, scale=normal(4), bias=normal(4, seed=1)))
    assert ("LayerNormalization" in operators, "Pow" in operators) == (True, False)


@pytest.mark.parametrize(("width", "is_scattered"), [(128, False), (4, True)])
def test_a_wide_tables_gradient_is_taken_as_rows(width, is_scattered):
    model = model_of(f"(int64[n] i) => (float[n,{width}] y) {{ y = Gather(w, i) }}", w=normal(9, width))
    assert ("ScatterElements" in operators_that_run(model, loss="mse")) == is_scattered
