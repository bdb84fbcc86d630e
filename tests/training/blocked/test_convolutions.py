"""Each convolution and both of its gradients, whichever way a session computes them."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.training.blocked.nets import BLOCK, Net, assert_same_step, checked, needs_blocks, operators
from tests.training.models import model_of

pytestmark = needs_blocks

CHANNELS = st.sampled_from([1, 3, BLOCK // 2 + 1, BLOCK, BLOCK + 4, 2 * BLOCK, 3 * BLOCK + 1, 100, 128])
FREE = st.sampled_from(["", "n", "n", "nhw", "w"])


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@st.composite
def geometries(draw):
    kernel = draw(st.sampled_from([(1, 1), (3, 3)]) | pairs(1, 5))
    strides = draw(st.just((1, 1)) | pairs(1, 3))
    dilations = draw(st.just((1, 1)) | pairs(1, 2))
    pads = draw(st.just((0, 0, 0, 0)) | st.tuples(*[st.integers(0, 3)] * 4))
    sides = draw(pairs(1, 4) | pairs(4, 12) | st.just((8, 8)))
    return sides, kernel, {"strides": strides, "dilations": dilations, "pads": pads}


def room(sides, kernel, attributes):
    """By how much the padded image is longer than the kernel, along the tighter axis."""
    pads, dilations = attributes["pads"], attributes["dilations"]
    return min(sides[at] + pads[at] + pads[at + 2] - (kernel[at] - 1) * dilations[at] - 1 for at in (0, 1))


@given(geometries(), CHANNELS, CHANNELS, st.integers(1, 3), FREE, st.booleans(), st.booleans())
def test_a_dense_convolution(geometry, channels, filters, batch, free, has_bias, is_first):
    sides, kernel, attributes = geometry
    assume(room(*geometry) >= 0)
    net = Net(batch, channels, *sides, free=free)
    x = "x" if is_first else net.start(channels)
    checked(net, net.conv(x, channels, filters, kernel, has_bias=has_bias, **attributes))


@given(geometries(), st.sampled_from([128, 131]), st.sampled_from([128, 133]), st.booleans())
@settings(max_examples=25)
def test_a_late_convolution_or_its_transpose(geometry, channels, filters, is_transposed):
    sides, kernel, attributes = geometry
    sides = [min(side, 4) for side in sides]
    assume(room(sides, kernel, attributes) >= 0)
    net = Net(1, 3, *sides, free="")
    y = net.conv(net.start(channels), channels, filters, kernel, **attributes)
    if is_transposed:
        assume(not any(attributes["pads"]))
        y = net(
            "ConvTranspose", y, net.weight(filters, channels, *kernel), net.weight(channels), **attributes
        )
    checked(net, y)


@given(geometries(), CHANNELS, st.integers(1, 3), FREE, st.booleans())
def test_a_depthwise_convolution(geometry, channels, batch, free, is_first):
    sides, kernel, attributes = geometry
    assume(room(*geometry) >= 0)
    net = Net(batch, channels, *sides, free=free)
    x = "x" if is_first else net.start(channels)
    checked(net, net.conv(x, channels, channels, kernel, group=channels, **attributes))


@given(geometries(), CHANNELS, CHANNELS, FREE, st.booleans(), pairs(0, 2))
def test_a_transposed_convolution(geometry, channels, filters, free, is_depthwise, extras):
    sides, kernel, attributes = geometry
    extras = [extra % stride for extra, stride in zip(extras, attributes["strides"], strict=True)]
    for at in (0, 1):
        reach = (sides[at] - 1) * attributes["strides"][at] + (kernel[at] - 1) * attributes["dilations"][at]
        assume(reach >= attributes["pads"][at] + attributes["pads"][at + 2])
    group = channels if is_depthwise else 1
    filters = channels if is_depthwise else filters
    net = Net(2, 3, *sides, free=free)
    operands = net.start(channels), net.weight(channels, filters // group, *kernel), net.weight(filters)
    checked(net, net("ConvTranspose", *operands, group=group, output_padding=extras, **attributes))


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize("strides", [(1, 1), (2, 3)])
@pytest.mark.parametrize("free", ["n", "nhw"])
def test_automatic_padding(mode, strides, free):
    net = Net(2, 3, 8, 10, free=free)
    found = checked(net, net.conv(net.start(BLOCK), BLOCK, BLOCK, (4, 3), auto_pad=mode, strides=strides))
    depends_on_the_size = free == "nhw" and strides != (1, 1) and mode != "VALID"
    assert found["Conv"] == int(depends_on_the_size)


@pytest.mark.parametrize("attributes", [{"auto_pad": "SAME_UPPER"}, {"output_shape": [6, 6]}])
def test_a_transposed_convolution_that_works_out_its_own_padding_stays_plain(attributes):
    net = Net(2, 3, 6, 6)
    found = checked(net, net("ConvTranspose", net.start(BLOCK), net.weight(BLOCK, BLOCK, 3, 3), **attributes))
    assert found["ConvTranspose"] == 1


@pytest.mark.parametrize(("filters", "group"), [(2 * BLOCK, 2), (4 * BLOCK, 2 * BLOCK), (BLOCK, BLOCK)])
def test_other_groups_stay_plain(filters, group):
    net = Net(2, 3, 6, 6)
    found = checked(net, net.conv(net.start(2 * BLOCK), 2 * BLOCK, filters, (3, 3), group=group))
    assert found["Conv"] == 1


@pytest.mark.parametrize("attribute", ["strides = [1]", "dilations = [0, 1]", "pads = [1, 1]"])
def test_a_malformed_convolution_is_left_for_the_runtime_to_refuse(attribute):
    text = f"(float[n,3,4,4] x, float[20,3,1,1] w) => (float[n,20,4,4] y) {{ y = Conv <{attribute}> (x, w) }}"
    assert operators(model_of(text))["Conv"] == 1


def test_a_convolution_of_one_dimension_stays_plain():
    net = Net(2, 3, 4, 4)
    found = checked(
        net, net("Conv", net("Reshape", net.start(BLOCK), [0, 0, -1]), net.weight(BLOCK, BLOCK, 3))
    )
    assert found["Conv"] == 1


@pytest.mark.parametrize(
    ("channels", "filters", "side", "kernel", "group", "strides"),
    [
        pytest.param(BLOCK, BLOCK, 8, 3, 1, 1, id="dense"),
        pytest.param(BLOCK, 2 * BLOCK + 4, 8, 1, 1, 1, id="widening"),
        pytest.param(2 * BLOCK + 4, BLOCK + 1, 8, 1, 1, 1, id="narrowing"),
        pytest.param(BLOCK, BLOCK, 7, 1, 1, 1, id="pointwise on an odd side"),
        pytest.param(BLOCK, BLOCK, 8, 3, BLOCK, 1, id="depthwise"),
        pytest.param(BLOCK, BLOCK, 8, 3, BLOCK, 2, id="depthwise with a stride"),
        pytest.param(64, 64, 2, 3, 1, 1, id="late"),
        pytest.param(64, 64, 4, 3, 1, 2, id="late with a stride"),
        pytest.param(64, 64, 2, 1, 1, 1, id="late and pointwise"),
    ],
)
def test_the_usual_layers_need_no_plain_kernel(channels, filters, side, kernel, group, strides):
    net = Net(3, 3, side, side)
    geometry = {"pads": [kernel // 2] * 4, "strides": [strides] * 2}
    found = checked(net, net.conv(net.start(channels), channels, filters, [kernel] * 2, group, **geometry))
    assert found["Conv"] == 0
    assert found["ConvTranspose"] == 0
    assert found["Transpose"] <= 3  # The stored weight gradients have three to five each.


def only_layer(channels, filters, side, kernel=1, free="n", **attributes):
    net = Net(2, channels, side, side, free=free)
    return checked(net, net.conv("x", channels, filters, [kernel] * 2, has_bias=False, **attributes))


def test_a_late_layer_leaves_its_weights_where_they_are():
    assert only_layer(64, 64, 2, 3, pads=[1] * 4)["blocked Conv"] == 0
    assert only_layer(64, 64, 3, 3, pads=[1] * 4)["blocked Conv"] == 1
    assert only_layer(64, 64, 5, 3, pads=[1] * 4, free="")["blocked Conv"] == 0
    assert only_layer(64, 64, 6, 3, pads=[1] * 4, free="")["blocked Conv"] == 1


def test_a_layer_that_is_mostly_spare_channels_stays_plain():
    assert only_layer(BLOCK + 1, BLOCK + 1, 6, 3)["Conv"] == 1
    assert only_layer(BLOCK + 4, BLOCK + 4, 6, 3)["Conv"] == 0
    assert only_layer(BLOCK + 1, BLOCK + 1, 6, 1)["Conv"] == 0


def test_a_gradient_goes_sample_by_sample_only_where_that_of_a_sample_is_small():
    assert only_layer(16, 32, 4)["Scan"] == 1
    assert only_layer(20, 32, 4)["Scan"] == 0
    assert only_layer(3, BLOCK, 8, 3)["Scan"] == 1
    assert only_layer(3, BLOCK, 7, 3)["Scan"] == 0


@pytest.mark.parametrize(
    ("filters", "free", "sums"), [(17, "n", 3), (18, "n", 0), (127, "nhw", 3), (128, "nhw", 0)]
)
def test_a_dense_gradient_is_summed_over_samples_only_where_their_images_are_large(filters, free, sums):
    found = only_layer(32, filters, 8, 3, free=free)
    assert found["ReduceSum"] == 1 + sums  # One is the loss.


def test_half_a_block_of_filters_starts_no_chain():
    assert not any(name.startswith("blocked") for name in only_layer(3, BLOCK // 2, 8, 3))
    assert only_layer(3, BLOCK // 2 + 1, 8, 3)["Conv"] == 0


@pytest.mark.parametrize(("channels", "plain_kernels"), [(BLOCK // 4 + 1, 0), (BLOCK // 4, 2)])
def test_a_chain_ends_at_a_quarter_of_a_block(channels, plain_kernels):
    net = Net(2, 3, 8, 8)
    found = checked(net, net.conv(net.start(channels), channels, channels, (3, 3)))
    assert found["Conv"] == plain_kernels


def test_the_gradient_of_a_single_channel_stays_plain():
    net = Net(2, 1, 8, 8)
    found = checked(
        net, net("Tanh", net.conv(net.conv(net("Mul", "x", net.weight(1)), 1, BLOCK), BLOCK, BLOCK))
    )
    assert found["ConvTranspose"] == 1


@pytest.mark.parametrize(
    ("kernel", "pads", "plain_kernels"), [((3, 5), 0, 0), ((3, 6), 0, 1), ((7, 3), 2, 0)]
)
def test_the_gradient_of_a_kernel_that_takes_much_of_the_image_stays_plain(kernel, pads, plain_kernels):
    net = Net(2, 3, 8, 8)
    found = checked(
        net, net.conv(net.start(BLOCK), BLOCK, BLOCK, kernel, BLOCK, strides=[2, 2], pads=[pads, 0, pads, 0])
    )
    assert found["ConvTranspose"] == plain_kernels


@pytest.mark.parametrize(("group", "stride", "plain_kernels"), [(BLOCK, 2, 0), (BLOCK, 3, 1), (1, 2, 1)])
def test_enlarging_stays_plain_where_most_products_would_be_with_zeros(group, stride, plain_kernels):
    net = Net(2, 3, 4, 4)
    operands = net.start(BLOCK), net.weight(BLOCK, BLOCK // group, 3, 3)
    found = checked(net, net("ConvTranspose", *operands, group=group, strides=[stride] * 2))
    assert found["ConvTranspose"] == plain_kernels


def test_a_huge_kernel_stays_plain_if_it_is_dense_and_reads_whole_blocks():
    assert only_layer(BLOCK, BLOCK, 10, 8, pads=[4] * 4)["Conv"] == 0
    assert only_layer(BLOCK, BLOCK, 10, 9, pads=[4] * 4)["blocked Conv"] == 0
    assert only_layer(BLOCK, BLOCK, 10, 6)["blocked Conv"] == 0
    assert only_layer(BLOCK, BLOCK, 10, 9, group=BLOCK)["Conv"] == 0
    assert only_layer(3, BLOCK, 10, 9)["blocked Conv"] == 1


def test_constant_weights_are_left_to_the_runtime_unless_a_chain_has_begun():
    net = Net(2, 3, 8, 8)
    frozen = net("Conv", "x", net.normal(BLOCK, 3, 3, 3))
    found = checked(net, net("Conv", net.conv(frozen, BLOCK, BLOCK), net.normal(BLOCK, BLOCK, 3, 3)))
    assert found["Conv"] == 1


@pytest.mark.parametrize(("channels", "plain_kernels"), [(3, 0), (BLOCK, 1)])
def test_an_input_with_free_channels(channels, plain_kernels):
    net = Net(2, channels, 8, 8, free="nchw")
    assert checked(net, net.conv("x", channels, BLOCK, (3, 3)))["Conv"] == plain_kernels


@pytest.mark.parametrize("group", [1, BLOCK])
@pytest.mark.parametrize(
    ("pads", "more", "attributes", "is_joined"),
    [
        ([0, 0, 0, 1, 0, 0, 2, 3], [], {}, True),
        ([0, 0, 0, 1, 0, 0, 2, 3], [0.0], {}, True),
        ([0, 0, 0, 0, 0, 0, 0, 0], [], {}, True),
        ([0, 0, -1, 1, 0, 0, 2, 0], [], {}, False),
        ([0, 0, 0, 1, 0, 0, 2, 3], [1.5], {}, False),
        ([0, 0, 0, 1, 0, 0, 2, 3], [], {"mode": "edge"}, False),
        ([0, 1, 0, 1, 0, -1, 2, 3], [], {}, False),
        ([0, 0, 1, 0, 0, 0, 1, 0], ["", [3, 2, 0, 1]], {}, False),
    ],
)
def test_padding_in_a_node_of_its_own(pads, more, attributes, is_joined, group):
    net = Net(2, 3, 8, 8)
    padded = net("Pad", net.start(BLOCK), pads, *more, **attributes)
    made = net.artifacts(net.conv(padded, BLOCK, BLOCK, (3, 3), group, strides=[2, 2], pads=[1, 0, 0, 1]))
    assert_same_step(made, net.normal(*net.sizes))
    assert operators(made.eval_model)["Pad"] == int(not is_joined)


def test_one_session_takes_batches_and_images_of_any_size():
    net = Net(2, 3, 8, 8, free="nhw")
    depthwise = net.conv(net.norm(net.start(20), 20), 20, 20, (3, 3), 20, strides=[2, 2], pads=[1] * 4)
    made = net.artifacts(net.conv(depthwise, 20, 24, (3, 3), pads=[1] * 4))
    for sizes in [(1, 3, 9, 4), (17, 3, 6, 7), (2, 3, 1, 2)]:
        assert_same_step(made, net.normal(*sizes))
