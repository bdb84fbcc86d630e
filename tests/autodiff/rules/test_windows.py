"""Convolution and pooling over generated geometries."""

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from onnxbind import Session
from onnxbind.autodiff import append_gradients, gradient
from tests.autodiff.checking import check, parse, random_feeds, run


@st.composite
def windows(draw, *, dilated=True):
    """The spatial sizes of an input, the kernel, and the attributes as text."""
    rank = draw(st.integers(1, 3))

    def each(low, high):
        return draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    kernel, strides = each(1, 3), each(1, 3)
    padding = draw(st.sampled_from(["NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    # onnxruntime pads SAME wrongly with dilations, or with strides past the kernel.
    dilations = each(1, 2) if dilated and padding == "NOTSET" else [1] * rank
    strides = list(map(min, strides, kernel)) if padding.startswith("SAME") else strides
    sizes = [
        (taps - 1) * step + 1 + spare for taps, step, spare in zip(kernel, dilations, each(0, 4), strict=True)
    ]
    text = f'kernel_shape = {kernel}, strides = {strides}, dilations = {dilations}, auto_pad = "{padding}"'
    if padding == "NOTSET":
        text += f", pads = {[draw(st.integers(0, taps - 1)) for taps in kernel * 2]}"
    return sizes, kernel, text


# Groups, then the channels into and out of each.
CHANNELS = st.sampled_from([(1, 1, 2), (1, 3, 2), (2, 2, 1), (3, 1, 2), (1, 16, 3)])


@settings(max_examples=30)
@given(windows(), CHANNELS)
def test_conv(window, channels):
    (sizes, kernel, attributes), (group, taken, made) = window, channels
    x, w = [2, group * taken, *sizes], [group * made, taken, *kernel]
    inputs = f"float{x} x, float{w} w, float[{group * made}] b"
    check(parse(inputs, f"y = Conv <{attributes}, group = {group}> (x, w, b)"))


@settings(max_examples=30)
@given(windows())
def test_depthwise_conv(window):
    sizes, kernel, attributes = window
    inputs = f"float{[2, 3, *sizes]} x, float{[3, 1, *kernel]} w"
    check(parse(inputs, f"y = Conv <{attributes}, group = 3> (x, w)"))


def test_a_late_layer_with_many_filters_on_a_small_map():
    check(parse("float[2,16,3,2] x, float[80,16,3,2] w", "y = Conv <pads = [1, 1, 0, 0]> (x, w)"))


@settings(max_examples=20)
@given(windows(), CHANNELS, st.booleans())
def test_conv_transpose(window, channels, padded):
    (sizes, kernel, attributes), (group, taken, made) = window, channels
    assume(min(sizes) >= 3)
    if padded and "NOTSET" in attributes:
        strides = attributes.split("strides = [")[1].split("]")[0].split(",")
        attributes += f", output_padding = {[int(stride) - 1 for stride in strides]}"
    inputs = f"float{[2, group * taken, *sizes]} x, float{[group * taken, made, *kernel]} w"
    check(parse(inputs, f"y = ConvTranspose <{attributes}, group = {group}> (x, w)"))


@pytest.mark.parametrize(
    "operator", ["MaxPool <", "AveragePool <count_include_pad = 1,", "AveragePool <", "LpPool <p = 3,"]
)
@settings(max_examples=15)
@given(window=windows(), ceil=st.booleans())
def test_pooling(operator, window, ceil):
    sizes, _, attributes = window
    attributes += f", ceil_mode = {int(ceil and 'NOTSET' in attributes)}"
    model = parse(
        f"float{[2, 2, *sizes]} x", f"y = {operator} {attributes}> (x)", 19 if "Lp" in operator else 22
    )
    # With ceil_mode, older versions of onnx infer a window that the runtime leaves out.
    inferred = onnx.shape_inference.infer_shapes(model).graph.output[0].type.tensor_type.shape.dim
    assume(run(model, random_feeds(model))["y"].shape == tuple(dim.dim_value for dim in inferred))
    check(model)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_max_pool_without_strides_on_the_reference_evaluator(rank):
    attributes = f"kernel_shape = {[2, 3, 2][:rank]}, pads = {[1] * rank + [0] * rank}"
    model = parse(f"float{[2, 2] + [4] * rank} x", f"y = MaxPool <{attributes}> (x)")
    feeds = random_feeds(model)
    feeds["y_grad"] = run(model, feeds)["y"]
    derived = gradient(model, "y", ["x"])
    found = Session(derived, backend="reference").run(feeds)
    np.testing.assert_allclose(found["x_grad"], run(derived, feeds)["x_grad"], rtol=1e-5)


@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool"])
def test_windows_that_tile_an_odd_length(operator):
    check(parse("float[2,2,5,4] x", f"y = {operator} <kernel_shape = [2, 2], strides = [2, 2]> (x)"))


@pytest.mark.parametrize("operator", ["MaxPool <", "AveragePool <", "AveragePool <count_include_pad = 1,"])
@pytest.mark.parametrize("width", [5, 6])
def test_a_window_that_would_start_in_the_padding(operator, width):
    attributes = "kernel_shape = [2, 3], strides = [2, 2], pads = [1, 0, 1, 0], ceil_mode = 1"
    model = parse(f"float[1,2,5,{width}] x", f"y = {operator} {attributes}> (x)", 19)
    check(model)
    feeds = random_feeds(model)
    np.testing.assert_allclose(
        run(append_gradients(model, "y", ["x"]).model, feeds)["y"], run(model, feeds)["y"], rtol=1e-5
    )


@pytest.mark.parametrize("counts_padding", [0, 1])
@pytest.mark.parametrize("kernel", [[100_000, 100_000], [2, 100_000], [20, 4]])
def test_an_average_with_a_kernel_far_larger_than_the_image(kernel, counts_padding):
    attributes = (
        f"kernel_shape = {kernel}, strides = {kernel}, ceil_mode = 1, count_include_pad = {counts_padding}"
    )
    check(parse("float[2,2,3,5] x", f"y = AveragePool <{attributes}> (x)", 19))


def test_a_long_grouped_kernel():
    check(
        parse("float[2,4,90] x, float[6,2,70] w", "y = Conv <group = 2, strides = [3], pads = [2, 1]> (x, w)")
    )


def test_the_weights_tell_the_rank_of_an_undeclared_input():
    check(parse("float[1,2,4,4] x, float[3,2,2,2] w", "y = Conv(x, w)"), declarations=["no rank"])
