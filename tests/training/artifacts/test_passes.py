"""Each faster formulation gives the gradients that plain numpy does."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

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


@pytest.mark.parametrize("rows", [0, 1, 5])
def test_wide_layers_with_their_operands_exchanged(rows):
    x, w, b, v, dy = normal(rows, 300), normal(260, 300), normal(260), normal(260, 270), normal(rows, 270)
    nodes = "h = Gemm<transB=1, alpha=0.5>(x, w, b) r = Relu(h) y = MatMul(r, v)"
    found = gradients(nodes, {"x": x}, dy, w=w, b=b, v=v)
    hidden = np.maximum(0.5 * x @ w.T + b, 0)
    back = (dy @ v.T) * (hidden > 0)
    for name, expected in {"v": hidden.T @ dy, "b": back.sum(0), "w": 0.5 * back.T @ x}.items():
        assert_allclose(found[name], expected, atol=1e-3)
