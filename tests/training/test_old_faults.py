"""Models that onnxruntime-training 1.19 fails on, or differentiates wrongly, against finite differences."""

import numpy as np
import onnx
import pytest

from onnxbind.training._artifacts import build_artifacts
from tests.training.models import model_of, normal, session_on

CASES = {
    "LayerNormalization without its optional outputs": (
        "y = LayerNormalization(h, a)",
        "n,2,4,4",
        {"a": (4,)},
    ),
    "ConvTranspose": ("y = ConvTranspose<strides=[2,2]>(h, a)", "n,3,9,9", {"a": (2, 3, 3, 3)}),
    "Resize": (
        's = Constant<value=float[4] {1,1,2,2}>() y = Resize<mode="linear">(h, , s)',
        "n,2,8,8",
        {},
    ),
    "AveragePool with a dynamic batch": ("y = AveragePool<kernel_shape=[3,3]>(h)", "n,2,2,2", {}),
    "the exponent of Pow": ("base = Sigmoid(h) y = Pow(base, a)", "n,2,4,4", {"a": (4,)}),
    "Gelu's tanh form": ('y = Gelu<approximate="tanh">(h)', "n,2,4,4", {}),
    **{
        f"{kind} without its optional inputs": (
            f"axes = Constant<value_ints=[1]>() s = ReduceSum<keepdims=0>(h, axes) "
            f"y = {kind}<hidden_size=3>(s, a, b)",
            "n,1,4,3",
            {"a": (1, 3 * gates, 4), "b": (1, 3 * gates, 3)},
        )
        for kind, gates in (("LSTM", 4), ("GRU", 3))
    },
}


@pytest.mark.parametrize("case", CASES)
def test_it_trains_with_the_right_gradient(case):
    nodes, shape, extra = CASES[case]
    weights = {name: normal(*sizes) / 2 for name, sizes in ({"w": (2, 4, 4)} | extra).items()}
    model = model_of(f"(float[n,2,4,4] x) => (float[{shape}] y) {{ h = Add(x, w) {nodes} }}", 20, **weights)
    onnx.checker.check_model(build_artifacts(model, loss="mse").training_model, full_check=True)
    session = session_on(model, loss="mse", requires_grad=weights)
    feeds = [normal(3, 2, 4, 4), normal(3, *map(int, shape.split(",")[1:]), seed=1)]
    session.train_step(feeds)
    for name, value in weights.items():
        gradient = session.gradients[name]
        step = 0.02 * gradient / np.linalg.norm(gradient)
        losses = []
        for moved in (value + step, value - step, value):
            session.checkpoint.parameters[name] = moved
            losses.append(float(session.eval_step(feeds).at(0)))
        assert (losses[0] - losses[1]) / 0.04 == pytest.approx(np.linalg.norm(gradient), rel=2e-3)
