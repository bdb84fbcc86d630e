"""What is trained by default, and what the names and globs of `requires_grad` and `frozen` choose."""

import numpy as np
import onnx
import pytest

from onnxbind import ValidationError
from onnxbind.errors import SignatureWarning
from onnxbind.training._artifacts import build_artifacts
from tests.training.artifacts.small_graphs import graph, torchscript
from tests.training.models import normal

pytestmark = pytest.mark.filterwarnings("error")

QUERY = "onnx::MatMul_1"


def attention():
    nodes = f"""
        q = MatMul(x, "{QUERY}")  b = Add(q, "attn.query.bias")  m = Add(b, "attn.mask")
        r = Reshape(m, "attn.shape")  p = Pow(r, "attn.power")
        w = DequantizeLinear("attn.out.weight_quantized", "attn.out.scale")  o = MatMul(p, w)
        y = MatMul(o, "head.weight")
    """
    weights = {
        QUERY: normal(4, 4),
        "attn.query.bias": normal(4),
        "attn.mask": np.float32([0, 0, 0, -1e4]),
        "attn.shape": np.int64([-1, 4]),
        "attn.power": np.float32(2),
        "attn.out.weight_quantized": np.ones((4, 4), np.int8),
        "attn.out.scale": np.float32(0.1),
        "head.weight": normal(4, 3),
    }
    return torchscript(nodes, weights, outputs="float[n,3] y", names={"q": "/attn/query/MatMul"})


def chosen(model, **choices):
    """The parameters that are trained, and those that the checkpoint only keeps."""
    checkpoint = build_artifacts(model, **choices).checkpoint
    return set(checkpoint.trainable), set(checkpoint.parameters) - set(checkpoint.trainable)


@pytest.mark.parametrize(
    ("choices", "trained", "kept"),
    [
        ({}, {QUERY, "attn.query.bias", "head.weight"}, set()),
        ({"requires_grad": [QUERY]}, {QUERY}, set()),
        ({"requires_grad": ["attn.query.weight"]}, {QUERY}, set()),
        ({"requires_grad": ["*.query.weight"]}, {QUERY}, set()),
        ({"requires_grad": ["attn.*"]}, {QUERY, "attn.query.bias"}, set()),
        ({"requires_grad": ["attn.mask"]}, {"attn.mask"}, set()),
        ({"requires_grad": ["attn.[mps]*"]}, {"attn.mask"}, set()),
        ({"frozen": ["attn.*"]}, {"head.weight"}, {QUERY, "attn.query.bias"}),
        ({"requires_grad": ["head.*"], "frozen": ["*.power"]}, {"head.weight"}, {"attn.power"}),
        ({"requires_grad": ["*"], "frozen": ["*.bias"]}, {QUERY, "head.weight"}, {"attn.query.bias"}),
        ({"requires_grad": ["head.weight"], "frozen": ["*.weight"]}, {"head.weight"}, {QUERY}),
    ],
)
def test_names_and_globs_choose(choices, trained, kept):
    assert chosen(attention(), **choices) == (trained, kept)


def test_a_name_that_looks_like_a_glob_is_taken_as_it_is():
    nodes = 'h = MatMul(x, "w[0]") y = MatMul(h, w0)'
    weights = {"w[0]": normal(4, 4), "w0": normal(4, 3)}
    assert chosen(graph(nodes, weights), requires_grad=["w[0]"])[0] == {"w[0]"}


def test_an_initializers_own_name_outranks_the_same_name_in_pytorch():
    nodes = 'h = MatMul(x, val_1) y = MatMul(h, "fc.weight")'
    model = torchscript(nodes, {"val_1": normal(4, 4), "fc.weight": normal(4, 3)}, names={"h": "/fc/MatMul"})
    assert chosen(model, requires_grad=["fc.weight"])[0] == {"fc.weight"}


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        (
            {"requires_grad": ["*.key.*"]},
            r"matches a weight, got '\*\.key\.\*'.* 'attn.query.weight', 'attn.query.bias'",
        ),
        ({"frozen": ["Head.*"]}, "frozen: expected a pattern that matches a weight"),
        ({"requires_grad": ["head.wieght"]}, "the name of an initializer.*did you mean 'head.weight'"),
        ({"requires_grad": ["q"]}, "a value with no initializer"),
        ({"requires_grad": [QUERY], "frozen": [QUERY]}, "in requires_grad or in frozen, got both"),
        ({"requires_grad": ["attn.shape"]}, "got int64.*it cannot be trained\\)?$"),
        ({"requires_grad": ["attn.out.*"]}, r"got int8.*adapt a quantised layer with lora=LoRA"),
        ({"frozen": ["*"]}, r"at least one weight to train.*lora=LoRA\(\)"),
    ],
)
def test_a_choice_that_cannot_be_met_says_why(choices, message):
    with pytest.raises(ValidationError, match=message):
        build_artifacts(attention(), **choices)


def test_adapters_are_advised_only_for_a_quantised_model():
    with pytest.raises(ValidationError, match="at least one weight to train, got none$"):
        build_artifacts(graph("y = MatMul(x, w)", {"w": normal(4, 3)}), frozen=["w"])


def with_a_grid():
    weights = {"w": normal(4, 4), "offsets": np.float32([0.5, 1.5, 2.5, 3.5])}
    return graph("h = Add(x, offsets) y = MatMul(h, w)", weights, producer="tf2onnx")


def test_a_guess_is_named_with_what_was_chosen():
    with pytest.warns(SignatureWarning, match="look like buffers, and are not trained: 'offsets'; see"):
        trained, _ = chosen(with_a_grid())
    assert trained == {"w"}


@pytest.mark.parametrize("choices", [{"frozen": ["offsets"]}, {"requires_grad": ["w"]}])
def test_a_guess_that_the_caller_settled_is_not_mentioned(choices):
    assert chosen(with_a_grid(), **choices)[0] == {"w"}


def test_weights_that_no_output_needs_are_passed_over_in_silence():
    model = graph("y = MatMul(x, w) unused = MatMul(x, v)", {"w": normal(4, 3), "v": normal(4, 2)})
    assert chosen(model) == ({"w"}, set())


def test_only_parameters_become_inputs_and_each_is_declared_once():
    model = attention()
    for tensor in model.graph.initializer:
        declared = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        model.graph.input.append(declared)
        model.graph.value_info.append(declared)
    result = build_artifacts(model, requires_grad=["head.weight"]).eval_model.graph
    assert [value.name for value in result.input] == ["x", "labels", "head.weight"]
    assert "head.weight" not in [tensor.name for tensor in result.initializer]
    assert [value.name for value in result.value_info] == ["y"]
