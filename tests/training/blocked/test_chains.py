"""What lies between convolutions: it stays blocked where it can, and gives the same numbers in any case."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

from tests.training.blocked.nets import (
    BLOCK,
    Net,
    assert_same_step,
    checked,
    needs_blocks,
    operators,
    plainly,
    session_of,
)

pytestmark = needs_blocks

UNEVEN = BLOCK + 3


def positive(net, x):
    return net("Add", net("Mul", x, x), 0.5)


def masked_maximum(net, x, c):
    """Spare channels of zeros would be wholly masked, and so infinite."""
    kept = net("Where", net("Greater", net("Abs", x), 0.01), x, -np.inf)
    return net("MaxPool", kept, kernel_shape=[3, 3], pads=[1] * 4)


def means(net, x, axes):
    return net("ReduceMean", x, axes)


def gated(net, x, c):
    return net("Mul", x, net("Sigmoid", net.conv(net("GlobalAveragePool", x), c, c)))


def halves_exchanged(net, x, c):
    first, second = net("Split", net("Concat", x, net("Tanh", x), axis=1), [c, c], axis=-3, outputs=2)
    return net("Sub", second, first)


# These keep an image blocked.
STEPS = {
    **{
        name: lambda net, x, c, name=name: net(name, x)
        for name in [
            "Abs",
            "Elu",
            "Erf",
            "HardSigmoid",
            "HardSwish",
            "Neg",
            "Relu",
            "Sigmoid",
            "Softplus",
            "Tanh",
        ]
    },
    "LeakyRelu": lambda net, x, c: net("LeakyRelu", x, alpha=0.3),
    "Clip": lambda net, x, c: net("Clip", x, -0.5, 1.0),
    "Clip above": lambda net, x, c: net("Clip", x, "", 0.5),
    "Log": lambda net, x, c: net("Log", net("Abs", x)),
    "Div": lambda net, x, c: net("Div", net("Tanh", x), net("Abs", x)),
    "Div by a number": lambda net, x, c: net("Div", x, 3.0),
    "Sqrt": lambda net, x, c: net("Sqrt", positive(net, x)),
    "Where": lambda net, x, c: net("Where", net("Less", x, 0.3), net("Neg", x), x),
    "norm": lambda net, x, c: net.norm(x, c, momentum=0.7, epsilon=0.01),
    "norm with no epsilon": lambda net, x, c: net.norm(x, c, epsilon=0.0),
    "norm and Relu": lambda net, x, c: net("Relu", net.norm(x, c)),
    "norm and Clip": lambda net, x, c: net("Clip", net.norm(x, c), -0.5, 1.0),
    "norm and Clip below": lambda net, x, c: net("Clip", net.norm(x, c), 0.25),
    "residual": lambda net, x, c: net("Relu", net("Add", net.norm(net.conv(x, c, c), c), x)),
    "two norms": lambda net, x, c: net("Sub", net.norm(net.conv(x, c, c), c), net.norm(x, c)),
    "minus a norm": lambda net, x, c: net("Sub", x, net.norm(net("Tanh", x), c)),
    "scale": lambda net, x, c: net("Mul", net.weight(c, 1, 1), x),
    "shift and scale": lambda net, x, c: net(
        "Mul", net("Sub", x, net.weight(1, c, 1, 1)), net.weight(c, 1, 1)
    ),
    "from a vector": lambda net, x, c: net("Sub", net.weight(1, c, 1, 1), x),
    "centred": lambda net, x, c: net("Sub", x, means(net, x, [0, -1, 2])),
    "centred by sample": lambda net, x, c: net("Sub", x, means(net, x, [2, 3])),
}
OTHER_STEPS = {
    "gate": gated,
    "halves": halves_exchanged,
    "masked maximum": masked_maximum,
    "by column": lambda net, x, c: net("Sub", x, means(net, x, [2])),
    "by pixel": lambda net, x, c: net("Mul", x, means(net, x, [1])),
    "by sample": lambda net, x, c: net("Mul", x, means(net, x, [1, 2, 3])),
    "whole": lambda net, x, c: net("Sub", x, net("ReduceMean", x)),
    "two gates": lambda net, x, c: net("Sum", x, means(net, x, [2, 3]), means(net, x, [1, 2, 3])),
    "softmax": lambda net, x, c: net("Softmax", x, axis=1),
    "pool": lambda net, x, c: net("MaxPool", x, kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1]),
    "pool by two": lambda net, x, c: net("MaxPool", x, kernel_shape=[1, 2], ceil_mode=1, pads=[0, 1, 0, 0]),
    "mask made plain": lambda net, x, c: net(
        "Mul", x, net("Cast", net("Cast", net("Less", x, 0.0), to=7), to=1)
    ),
    "plain mask": lambda net, x, c: net("Where", net("Less", net("Sin", x), 0.0), x, net("Tanh", x)),
    "rows joined": lambda net, x, c: net("Concat", x, net("Tanh", x), axis=2),
    "padded": lambda net, x, c: net("Tanh", net("Pad", x, [0, 0, 1, 0, 0, 0, 0, 2])),
    "measured": lambda net, x, c: net("Mul", x, net("Cast", net("Shape", x, start=1, end=-2), to=1)),
    "counted": lambda net, x, c: net("Div", net("Mul", x, 100.0), net("Cast", net("Size", x), to=1)),
}
ALL_STEPS = STEPS | OTHER_STEPS


def between_convolutions(steps, channels, sizes=(3, 3, 4, 8), free="n"):
    net = Net(*sizes, free=free)
    x = net.start(channels)
    for step in steps:
        x = ALL_STEPS[step](net, x, channels)
    return net, net.conv(x, channels, BLOCK)


@pytest.mark.parametrize("free", ["n", "nhw"])
@pytest.mark.parametrize("channels", [BLOCK, UNEVEN])
@pytest.mark.parametrize("step", ALL_STEPS)
def test_a_step_between_convolutions(step, channels, free):
    checked(*between_convolutions([step], channels, free=free))


@pytest.mark.parametrize(
    "step", [*STEPS, "halves", "masked maximum", "pool", "padded", "measured", "counted"]
)
def test_a_step_leaves_an_image_blocked(step):
    net, y = between_convolutions([step], BLOCK)
    assert operators(net.artifacts(y).eval_model)["blocked ReorderOutput"] == 1


# The others have poles or ties, where rounding decides.
CALM = sorted(
    ALL_STEPS.keys() - {"Log", "Div", "norm with no epsilon", "masked maximum", "pool", "pool by two"}
)


@given(
    st.lists(st.sampled_from(CALM), min_size=2, max_size=4),
    st.sampled_from([2, BLOCK, UNEVEN]),
    st.sampled_from(["", "n", "nhw"]),
    st.sampled_from([{}, {"freeze_batch_norm": True}, {"recompute": True}]),
)
def test_any_chain_of_steps(steps, channels, free, choices):
    checked(*between_convolutions(steps, channels, free=free), **choices)


@pytest.mark.parametrize("step", ["norm and Relu", "norm and Clip", "residual", "two norms"])
def test_a_normalisation_and_its_gradient_reorder_no_image(step):
    convolutions = int(step in ("residual", "two norms"))
    alone = checked(*between_convolutions([], UNEVEN))
    found = checked(*between_convolutions([step], UNEVEN))
    # A pointwise layer's weight gradient reorders its narrower image, and its own result.
    assert found["blocked ReorderOutput"] == alone["blocked ReorderOutput"] + 2 * convolutions


def test_a_normalisation_with_relu_takes_two_passes_each_way():
    alone = checked(*between_convolutions([], BLOCK))
    found = checked(*between_convolutions(["norm and Relu"], BLOCK))
    assert found["blocked Conv"] == alone["blocked Conv"] + 4
    assert found["Relu"] == 0


def test_in_evaluation_a_normalisation_with_a_clip_or_a_residual_takes_one_pass():
    net, y = between_convolutions(["norm and Clip", "residual"], BLOCK)
    found = operators(net.artifacts(y).eval_model)
    assert found["blocked Conv"] == 4 + 2
    assert found["Clip"] == found["Relu"] == 0


@pytest.mark.parametrize(("side", "channels"), [(64, 17), (32, 64), (40, 16)])
def test_the_statistics_of_large_images(side, channels):
    small = checked(*between_convolutions([], channels, (2, 3, side, side)))
    found = checked(*between_convolutions(["norm"], channels, (2, 3, side, side)))
    assert found["Scan"] - small["Scan"] == (2 if side * side * channels >= 1 << 16 else 0)


@pytest.mark.parametrize("free", ["n", "nhw"])
def test_the_statistics_of_a_flat_image_far_from_zero_keep_their_precision(free):
    net = Net(2, 1, 400, 400, free=free)
    copies = net("Conv", "x", net.constant(np.ones((BLOCK, 1, 1, 1), np.float32)))
    net.trained.append(net.initializers[-1].name)
    made = net.artifacts(net.norm(copies, BLOCK, momentum=0.0))
    x = np.full(net.sizes, 100.1, np.float32)
    x[:, :, ::2] += np.float32(0.7)
    with session_of(made) as session:
        session.train_step({"x": x})
        mean, variance = (session.checkpoint.parameters[name] for name in net.nodes[1].input[3:])
    np.testing.assert_allclose(mean, x.mean(dtype=np.float64), rtol=1e-5)
    np.testing.assert_allclose(variance, x.var(dtype=np.float64), rtol=1e-4)


@pytest.mark.parametrize("op_type", ["ReduceSum", "ReduceMean"])
@pytest.mark.parametrize("axes", [[2, 3], [3, 0, -2], [1, 2, 3]])
@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize("opset", [17, 18])
def test_a_reduction_as_an_output(op_type, axes, keepdims, opset):
    net = Net(3, 3, 4, 5, opset=opset)
    x = net.start(UNEVEN)
    if (op_type, opset) == ("ReduceMean", 17):
        checked(net, net(op_type, x, axes=axes, keepdims=keepdims))
    else:
        checked(net, net(op_type, x, axes, keepdims=keepdims))


@pytest.mark.parametrize("free", ["n", "nhw"])
@pytest.mark.parametrize("op_type", ["Add", "Mul"])
def test_blocked_images_that_broadcast_are_not_taken_for_equals(op_type, free):
    net = Net(3, 3, 4, 4, free=free)
    x = net.start(BLOCK)
    first_row = net.conv(x, BLOCK, BLOCK, strides=[4, 1])
    first_column = net.conv(x, BLOCK, BLOCK, strides=[1, 4])
    joined = net(op_type, net.norm(first_row, BLOCK), first_column)
    checked(net, net("ReduceSum", joined, [2, 3]))


def test_a_branch_reads_a_blocked_image_from_outside():
    net = Net(2, 3, 4, 4)
    x = net.start(BLOCK)
    branches = {
        name: helper.make_graph(
            [helper.make_node(op_type, [x], [name])], name, [], [helper.make_tensor_value_info(name, 1, None)]
        )
        for name, op_type in [("then_branch", "Tanh"), ("else_branch", "Neg")]
    }
    checked(net, net("If", net("Greater", net("ReduceMax", "x", keepdims=0), 0.0), **branches))


@pytest.mark.parametrize("step", ["norm and Relu", "norm and Clip"])
@pytest.mark.parametrize("freezes", [False, True])
def test_an_activation_does_not_hide_a_nan(step, freezes):
    net, y = between_convolutions([step], BLOCK)
    x = net.normal(*net.sizes)
    x[0, 0, 0, 0] = np.nan
    with session_of(net.artifacts(y, freeze_batch_norm=freezes)) as session:
        assert np.isnan(session.train_step({"x": x}).at(0))
        assert np.isnan(session.eval_step({"x": x}).at(0))


@pytest.mark.parametrize("step", ["Tanh", "norm and Clip"])
def test_an_infinity_that_an_activation_tames_leaves_no_nan(step):
    net = Net(2, 3, 4, 4)
    made = net.artifacts(net.conv(ALL_STEPS[step](net, net.conv("x", 3, UNEVEN), UNEVEN), UNEVEN, BLOCK))
    x = net.normal(*net.sizes)
    x[0, 0, 0, 0] = np.inf
    feeds = {name: np.array(value) for name, value in made.checkpoint.parameters.items()}
    expected, *_ = plainly(made.eval_model, feeds | {"x": x}).values()
    assert np.isfinite(expected)
    with session_of(made) as session:
        np.testing.assert_allclose(session.eval_step({"x": x}).at(0), expected, rtol=1e-4)


def test_a_batch_with_one_value_for_each_channel_leaves_the_statistics():
    net, y = between_convolutions(["norm"], UNEVEN, (1, 3, 1, 1))
    assert_same_step(net.artifacts(y), net.normal(*net.sizes))
