"""Which layers get adapters or make way for a new head, and what the export then computes."""

import numpy as np
import onnx
import pytest

from onnxbind import ValidationError
from onnxbind.training import LoRA
from onnxbind.training._artifacts import build_artifacts
from tests.training.artifacts.small_graphs import graph, run, torchscript
from tests.training.models import normal, session_on

X = normal(2, 4)
SQUARE = normal(4, 4)
LAST = normal(4, 3)
BYTES = np.int8(SQUARE * 20)
IMAGES = {"inputs": "float[n,2,5,5] x", "outputs": "float[n,a,b,c] y"}
KERNEL = normal(2, 2, 3, 3)


def adapted(model, targets=None):
    """The shape of A and of B, for each module that gets an adapter."""
    shapes = {}
    checkpoint = build_artifacts(model, loss="mse", lora=LoRA(2, targets=targets)).checkpoint
    for name in checkpoint.trainable:
        shapes.setdefault(name.rpartition(".lora_")[0], []).append(checkpoint.parameters[name].shape)
    return shapes


def before_a_head(nodes, **weights):
    return graph(f"{nodes} y = MatMul(h, last)", {**weights, "last": LAST}, outputs="float[n,3] y")


def with_random_adapters(model, path, **lora):
    """Exports to `path`, and gives B times A for each module."""
    session = session_on(model, loss="mse", lora=LoRA(2, alpha=6, **lora))
    session.from_buffer(normal(session.to_buffer().size))
    session.export_for_inference(path)
    arrays = session.checkpoint.parameters
    modules = {name.rpartition(".lora_")[0] for name in arrays}
    halves = {m: [arrays[f"{m}.lora_{letter}.weight"] for letter in "BA"] for m in modules}
    return {m: 3 * np.tensordot(up.reshape(len(up), -1), down, 1) for m, (up, down) in halves.items()}


def has_adapters(path):
    return any("lora" in tensor.name for tensor in onnx.load(path).graph.initializer)


@pytest.mark.parametrize(
    ("nodes", "is_by_output", "is_merged"),
    [
        ("h = MatMul(x, w)", False, True),
        ("h = Gemm<transB=1>(x, w)", True, True),
        ("t = Transpose(w) h = MatMul(x, t)", True, True),
        ("h = com.microsoft.FusedGemm<activation='LeakyRelu', activation_alpha=1.0>(x, w)", False, True),
        (
            "h = com.microsoft.FusedGemm<activation='LeakyRelu', activation_alpha=1.0, transB=1>(x, w)",
            True,
            True,
        ),
        ("c = Cast<to=1>(w) h = MatMul(x, c)", False, False),
    ],
)
def test_an_adapter_adds_its_product_to_the_layers_weight(nodes, is_by_output, is_merged, tmp_path):
    model = before_a_head(nodes.replace("'", '"'), w=SQUARE)
    [change] = with_random_adapters(model, tmp_path / "m.onnx").values()
    weight = SQUARE.T if is_by_output else SQUARE
    np.testing.assert_allclose(run(tmp_path / "m.onnx", x=X), X @ (weight + change.T) @ LAST, rtol=1e-4)
    assert has_adapters(tmp_path / "m.onnx") != is_merged


def test_an_adapter_is_not_scaled_with_its_layer(tmp_path):
    model = before_a_head("h = Gemm<alpha=0.5>(x, w)", w=SQUARE)
    [change] = with_random_adapters(model, tmp_path / "m.onnx").values()
    np.testing.assert_allclose(run(tmp_path / "m.onnx", x=X), X @ (SQUARE / 2 + change.T) @ LAST, rtol=1e-4)


def test_a_layer_that_is_applied_twice_has_one_adapter(tmp_path):
    model = before_a_head("g = MatMul(x, w) h = MatMul(g, w)", w=SQUARE)
    [change] = with_random_adapters(model, tmp_path / "m.onnx").values()
    weight = SQUARE + change.T
    np.testing.assert_allclose(run(tmp_path / "m.onnx", x=X), X @ weight @ weight @ LAST, rtol=1e-4)


def test_a_weight_that_something_else_reads_is_left_as_it_is(tmp_path):
    model = before_a_head("t = Transpose(w) g = MatMul(x, t) s = ReduceSum(t) h = Add(g, s)", w=SQUARE)
    [change] = with_random_adapters(model, tmp_path / "m.onnx").values()
    expected = (X @ (SQUARE + change).T + SQUARE.sum()) @ LAST
    np.testing.assert_allclose(run(tmp_path / "m.onnx", x=X), expected, rtol=1e-4)


def test_a_convolutions_adapter_takes_its_window(tmp_path):
    def convolution(kernel):
        return graph("h = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w) y = Relu(h)", {"w": kernel}, **IMAGES)

    [change] = with_random_adapters(convolution(KERNEL), tmp_path / "m.onnx").values()
    images = normal(1, 2, 5, 5)
    expected = run(convolution(KERNEL + change), x=images)
    np.testing.assert_allclose(run(tmp_path / "m.onnx", x=images), expected, atol=1e-4)


def test_an_adapter_goes_around_a_layer_on_integers(tmp_path):
    nodes = "q, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, w, z) f = Cast<to=1>(i) h = Mul(f, s)"
    model = before_a_head(nodes, w=BYTES)
    [change] = with_random_adapters(model, tmp_path / "m.onnx").values()
    expected = run(model, x=X) + X @ change.T @ LAST
    np.testing.assert_allclose(run(tmp_path / "m.onnx", x=X), expected, rtol=1e-3)


@pytest.mark.parametrize(
    "ending",
    [
        "y = Identity(z)",
        "b = Add(bias, z) y = Softmax(b)",
        "f = Flatten(z) c = Cast<to=1>(bias) y = Add(f, c)",
    ],
)
def test_by_default_the_head_gets_no_adapter(ending):
    weights = {"w": normal(4, 5), "last": normal(5, 3), "bias": normal(3)}
    model = graph(f"h = MatMul(x, w) z = MatMul(h, last) {ending}", weights, outputs="float[n,3] y")
    assert adapted(model) == {"w": [(2, 4), (5, 2)]}


@pytest.mark.parametrize("ending", ["y = Relu(z)", "y = Add(z, x)"])
def test_a_last_layer_that_does_not_give_the_output_is_no_head(ending):
    model = graph(f"z = MatMul(x, w) {ending}", {"w": SQUARE}, outputs="float[n,4] y")
    assert list(adapted(model)) == ["w"]


def test_convolutions_get_adapters_by_default_only_where_there_is_no_linear_layer():
    weights = {"k": KERNEL, "w": normal(3, 3)}
    assert list(adapted(graph("h = Conv(x, k) y = Relu(h)", weights, **IMAGES))) == ["k"]
    assert list(adapted(graph("h = Conv(x, k) g = MatMul(h, w) y = Relu(g)", weights, **IMAGES))) == ["w"]


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(before_a_head("h = Relu(x)"), id="only a head"),
        pytest.param(before_a_head("h = Gemm<transA=1>(x, w)", w=SQUARE), id="a transposed input"),
        pytest.param(before_a_head("h = MatMul(x, inv_freq)", inv_freq=SQUARE), id="a buffer"),
        pytest.param(before_a_head("r = Relu(w) h = MatMul(x, r)", w=SQUARE), id="a computed weight"),
        pytest.param(before_a_head("h = MatMul(x, w)", w=normal(2, 4, 4)), id="a batch of weights"),
        pytest.param(
            before_a_head(
                "q = Cast<to=3>(x) i = MatMulInteger(q, w) f = Cast<to=1>(i) h = Mul(f, f)", w=BYTES
            ),
            id="integers that stand for no real input",
        ),
        pytest.param(
            before_a_head(
                "q, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, w) h = Cast<to=1>(i)", w=BYTES
            ),
            id="integers that are never scaled",
        ),
        pytest.param(
            graph("h = Conv<group=2>(x, k) y = Relu(h)", {"k": KERNEL[:, :1]}, **IMAGES), id="groups"
        ),
    ],
)
def test_what_can_take_no_adapter(model):
    with pytest.raises(ValidationError, match="a model with a linear layer before its head"):
        adapted(model)


def two_blocks():
    nodes = "a = MatMul(x, val_1) b = MatMul(a, val_2) y = MatMul(b, val_3)"
    names = {"a": "/layers.0/q_proj/MatMul", "b": "/layers.1/q_proj/MatMul", "y": "/out_proj/MatMul"}
    weights = {f"val_{number}": normal(4, 4, seed=number) for number in (1, 2, 3)}
    return torchscript(nodes, weights, names=names, outputs="float[n,4] y")


@pytest.mark.parametrize(
    ("target", "modules"),
    [
        ("q_proj", ["layers.0.q_proj", "layers.1.q_proj"]),
        ("layers.1.q_proj", ["layers.1.q_proj"]),
        ("*.0.*.weight", ["layers.0.q_proj"]),
        ("out_proj", ["out_proj"]),
        ("val_2", ["layers.1.q_proj"]),
        ("/layers.0/*", ["layers.0.q_proj"]),
    ],
)
def test_targets_are_ends_of_modules_or_globs_over_any_name(target, modules):
    assert list(adapted(two_blocks(), [target])) == modules


def test_a_part_of_a_word_is_no_target():
    with pytest.raises(ValidationError, match=r"got 'proj'.*the layers are 'layers\.\*\.q_proj', 'out_proj'"):
        adapted(two_blocks(), ["proj"])


def test_a_fused_layer_can_have_no_dropout():
    model = before_a_head('h = com.microsoft.FusedGemm<activation="Relu">(x, w)', w=SQUARE)
    with pytest.raises(ValidationError, match="dropout.*w is fused"):
        build_artifacts(model, lora=LoRA(2, dropout=0.5))


@pytest.mark.parametrize(("dropout", "is_repeatable"), [(0, True), (0.5, False)])
def test_an_adapters_dropout_acts_in_train_steps(dropout, is_repeatable):
    session = session_on(before_a_head("h = MatMul(x, w)", w=SQUARE), lora=LoRA(2, dropout=dropout))
    session.from_buffer(normal(session.to_buffer().size))
    batch = {"x": normal(16, 4), "labels": np.zeros(16, int)}
    assert (session.train_step(batch).at(0) == session.train_step(batch).at(0)) == is_repeatable


def with_new_head(model, path):
    """Exports to `path`, and gives the weight and the bias of a head for five classes."""
    session = session_on(model, loss="mse", new_head=5, requires_grad=[])
    session.export_for_inference(path)
    assert list(session.checkpoint.trainable) == ["head.weight", "head.bias"]
    return session.checkpoint.parameters["head.weight"], session.checkpoint.parameters["head.bias"]


@pytest.mark.parametrize(
    ("ending", "function"),
    [
        ("Identity", lambda z: z),
        ("Sigmoid", lambda z: 1 / (1 + np.exp(-z))),
        ("Softmax", lambda z: np.exp(z) / np.exp(z).sum(axis=1, keepdims=True)),
    ],
)
def test_a_new_head_replaces_the_last_layer_and_keeps_its_ending(ending, function, tmp_path):
    nodes = f"h = Tanh(x) z = MatMul(h, last) b = Add(z, bias) y = {ending}(b)"
    model = graph(nodes, {"last": LAST, "bias": normal(3)}, outputs="float[n,3] y")
    weight, bias = with_new_head(model, tmp_path / "m.onnx")
    exported = onnx.load(tmp_path / "m.onnx")
    onnx.checker.check_model(exported, full_check=True)
    np.testing.assert_allclose(run(exported, x=X), function(np.tanh(X) @ weight.T + bias), atol=1e-6)
    assert [value.name for value in exported.graph.output] == ["y"]
    assert [tensor.name for tensor in exported.graph.initializer] == ["head.weight", "head.bias"]


def test_a_new_head_over_flattened_rows_gives_them_their_shape_back(tmp_path):
    nodes = "rows = Reshape(x, flat) z = Gemm(rows, last) y = Reshape(z, back)"
    weights = {"flat": np.int64([-1, 4]), "last": LAST, "back": np.int64([-1, 2, 3])}
    model = graph(nodes, weights, inputs="float[n,2,4] x", outputs="float[n,2,3] y")
    weight, bias = with_new_head(model, tmp_path / "m.onnx")
    x = normal(3, 2, 4)
    np.testing.assert_allclose(run(tmp_path / "m.onnx", x=x), x @ weight.T + bias, atol=1e-6)


def test_a_new_head_in_the_place_of_a_convolution_is_one(tmp_path):
    nodes = "z = Conv(x, k) y = Flatten(z)"
    model = graph(nodes, {"k": normal(3, 2, 5, 5)}, inputs="float[n,2,5,5] x", outputs="float[n,3] y")
    weight, bias = with_new_head(model, tmp_path / "m.onnx")
    x = normal(3, 2, 5, 5)
    expected = x.reshape(3, -1) @ weight.reshape(5, -1).T + bias
    np.testing.assert_allclose(run(tmp_path / "m.onnx", x=x), expected, atol=1e-5)


def test_a_backbone_keeps_its_output_behind_the_new_logits(tmp_path):
    model = graph("h = MatMul(x, w) y = Relu(h)", {"w": SQUARE}, outputs="float[n,4] y")
    weight, bias = with_new_head(model, tmp_path / "m.onnx")
    exported = onnx.load(tmp_path / "m.onnx")
    np.testing.assert_allclose(run(exported, x=X), np.maximum(X @ SQUARE, 0) @ weight.T + bias, atol=1e-6)
    assert [value.name for value in exported.graph.output] == ["logits", "y"]
    assert exported.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "n"


def test_a_backbone_whose_width_is_free_can_get_no_head():
    model = graph("y = Relu(x)", {}, inputs="float[n,d] x", outputs="float[n,d] y")
    with pytest.raises(ValidationError, match="a batch of features whose number is fixed"):
        build_artifacts(model, new_head=5)
