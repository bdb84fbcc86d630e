"""Where the blocked kernels are used, and where they must never appear."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest

from onnxbind.errors import OnnxBindError
from onnxbind.graphs import sorted_nodes, summary_of
from onnxbind.sessions import channel_block
from onnxbind.sessions._backends.onnxruntime import BoundRun
from onnxbind.training import TrainingSession, set_seed
from onnxbind.training._convention import GraphRoles
from onnxbind.training._session import _runtime
from tests.training.blocked.nets import (
    BLOCK,
    DOMAIN,
    Net,
    assert_close,
    assert_same_step,
    loaded_graphs,
    needs_blocks,
    operators,
    plainly,
    rewritten,
    session_of,
)
from tests.training.models import model_of

pytestmark = needs_blocks


def mobile(layers=1, **choices):
    net = Net(4, 3, 8, 8)
    x = net.start(BLOCK)
    for _ in range(layers):
        x = net("Relu", net.norm(net.conv(x, BLOCK, BLOCK, (3, 3), BLOCK, pads=[1] * 4), BLOCK))
        x = net.conv(x, BLOCK, BLOCK)
    return net.artifacts(x, **choices), net.normal(*net.sizes)


@pytest.fixture
def loaded():
    with loaded_graphs() as models:
        yield models


def is_blocked(model):
    return any(node.domain == DOMAIN for node in model.graph.node)


def test_the_block_size_is_the_one_that_the_runtime_pads_to(tmp_path):
    net = Net(1, 3, 4, 4)
    made = net.artifacts(net.conv(net("Conv", "x", net.normal(1, 3, 3, 3)), 1, 1))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    options.log_severity_level = 4
    onnxruntime.InferenceSession(made.eval_model.SerializeToString(), options)
    graph = onnx.load(tmp_path / "optimized.onnx").graph
    assert [tensor.dims[0] for tensor in graph.initializer if len(tensor.dims) == 4] == [channel_block()]


def test_a_cpu_session_loads_them_and_stores_none(loaded, tmp_path):
    made, x = mobile()
    made.save(tmp_path / "artifacts")
    with TrainingSession.from_directory(tmp_path / "artifacts") as session:
        session.train_step({"x": x})
        session.eval_step({"x": x})
        session.export_bundle(tmp_path / "bundle")
        session.export_for_inference(tmp_path / "model.onnx")
    assert list(map(is_blocked, loaded)) == [True, True]
    stored = list(tmp_path.rglob("*.onnx"))
    assert len(stored) == 6
    assert not [path for path in stored if DOMAIN.encode() in path.read_bytes()]


@pytest.mark.parametrize("settings", [{"backend": "reference"}, {"providers": ["azure", "cpu"]}])
def test_no_other_backend_or_provider_gets_them(loaded, settings):
    if "providers" in settings and "AzureExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("this onnxruntime has only one provider")
    made, _ = mobile()
    session_of(made, **settings).close()
    assert list(map(is_blocked, loaded)) == [False]


def test_a_processor_without_them_runs_the_stored_graph(loaded, monkeypatch):
    monkeypatch.setattr(_runtime, "channel_block", lambda: None)
    assert_same_step(*mobile())
    assert not any(map(is_blocked, loaded))


def test_a_graph_without_convolutions_does_not_ask_for_the_block_size(monkeypatch):
    monkeypatch.setattr(_runtime, "channel_block", lambda: pytest.fail("it was asked for"))
    net = Net(2, 3, 4, 4)
    assert_same_step(net.artifacts(net("Mul", "x", net.weight(3, 1, 1))), net.normal(*net.sizes))


@pytest.mark.parametrize("opset", [14, 15, 21])
def test_the_new_nodes_need_opset_15(opset):
    text = "(float[n,3,4,4] x, float[20,3,1,1] w) => (float[n,20,4,4] y) { y = Conv(x, w) }"
    assert is_blocked(rewritten(model_of(text, opset))) == (opset >= 15)


@pytest.mark.parametrize(
    "options",
    [
        {"graph_optimization_level": onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL},
        {"execution_mode": onnxruntime.ExecutionMode.ORT_PARALLEL},
        onnxruntime.SessionOptions(),
    ],
)
def test_the_options_of_the_caller(options):
    assert_same_step(*mobile(2), options=options)


@pytest.mark.parametrize("text", ["", "onnxbind: [", "onnxbind: 3"])
def test_a_graph_whose_summaries_are_lost_keeps_its_own_weight_gradients(text):
    made, x = mobile()
    for node in made.training_model.graph.node:
        if node.doc_string:
            node.doc_string = text
    assert_same_step(made, x)
    assert operators(made.training_model)["Scan"] == 0


def test_a_summary_of_another_operator_is_ignored():
    made, _ = mobile()
    for node in made.training_model.graph.node:
        node.doc_string = node.doc_string.replace("ConvWeightGradient", "Other")
    assert operators(made.training_model)["Scan"] == 0


def test_a_training_model_that_the_runtime_has_optimised_and_saved(tmp_path):
    net = Net(2, 3, 8, 8)
    made = net.artifacts(net.conv("x", 3, 2 * BLOCK, (3, 3), pads=[1] * 4))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(made.training_model.SerializeToString(), options)
    made.training_model.CopyFrom(onnx.load(tmp_path / "optimized.onnx"))
    assert_same_step(made, net.normal(*net.sizes))


def test_a_summary_that_names_values_which_are_gone_is_ignored():
    made, x = mobile()
    for node in made.training_model.graph.node:
        node.doc_string = node.doc_string.replace('["v', '["gone')
    assert_same_step(made, x)
    assert operators(made.training_model)["Scan"] == 1


def test_a_recomputed_layer_gives_its_weight_gradient_the_copy():
    made, x = mobile(12, recompute=True)
    nodes = made.training_model.graph.node
    summaries = [summary for summary in map(summary_of, nodes) if summary is not None]
    assert sum(summary.input[0].endswith("_again") for summary in summaries) > len(summaries) / 2
    assert_same_step(made, x)


def test_a_recomputed_normalisation_updates_its_statistics_once_in_any_order_of_nodes():
    statistics = []
    for recompute in (False, True):
        made, x = mobile(12, recompute=recompute)
        feeds = {name: np.array(value) for name, value in made.checkpoint.parameters.items()}
        results = plainly(made.training_model, feeds | {"x": x})
        statistics.append([results[name] for name in GraphRoles.of(made.training_model).statistics.values()])
    np.testing.assert_allclose(*statistics, rtol=1e-5)


def test_no_unused_weights_or_nodes_are_left_to_load():
    graph = rewritten(mobile()[0].training_model).graph
    read = {name for node in graph.node for name in node.input} | {value.name for value in graph.output}
    assert {tensor.name for tensor in graph.initializer} <= read
    assert all(read.intersection(node.output) for node in graph.node)


def test_an_image_that_two_plain_nodes_read_is_reordered_before_both():
    net = Net(2, 3, 4, 4)
    x = net.start(BLOCK)
    graph = rewritten(net.artifacts(net("Add", net("Sin", x), net("Cos", x))).eval_model).graph
    assert list(graph.node) == sorted_nodes(graph)


def test_a_graph_that_cannot_be_typed_is_left_to_the_runtime():
    model = copy.deepcopy(mobile()[0].eval_model)
    model.graph.node[-1].input[0] = "undefined"
    assert not is_blocked(rewritten(model))


def test_an_empty_batch_has_no_gradient(loaded):
    made, x = mobile(freeze_batch_norm=True)
    with session_of(made) as session:
        assert session.train_step({"x": x[:0]}).at(0) == 0
        assert not any(gradient.any() for gradient in session.gradients.values())
        session.train_step({"x": x[:0]})
        session.train_step({"x": x})
        assert all(gradient.any() for gradient in session.gradients.values())
    assert list(map(is_blocked, loaded)) == [True, False]


def test_closing_a_session_closes_both_of_its_graphs(monkeypatch):
    closed = []
    monkeypatch.setattr(BoundRun, "close", lambda run: closed.append(run))
    made, x = mobile()
    with session_of(made) as session:
        session.train_step({"x": x[:0]})
    assert len(closed) == 2


def test_a_batch_that_the_model_empties_itself():
    net = Net(3, 3, 4, 4)
    x = net.start(BLOCK)
    is_found = net("Greater", net("ReduceMax", "x", [1, 2, 3], keepdims=0), 100.0)
    head = net.conv(net("Compress", x, is_found, axis=0), BLOCK, BLOCK, (3, 3), BLOCK, pads=[1] * 4)
    made = net.artifacts(net("Concat", head, x, axis=0))
    assert_same_step(made, net.normal(*net.sizes), loads=3)


def test_an_image_of_other_channels_is_refused_in_the_name_of_the_models_own_node():
    net = Net(2, 3, 8, 8, free="nchw")
    with (
        session_of(net.artifacts(net.start(BLOCK))) as session,
        pytest.raises(OnnxBindError, match="v0_0.*channels"),
    ):
        session.train_step({"x": net.normal(2, 4, 8, 8)})


def test_steps_repeat_to_the_last_bit():
    runs = []
    for _ in range(2):
        made, x = mobile(2)
        set_seed(0)
        with session_of(made, threads=2) as session:
            for size in (4, 3, 4):
                session.train_step({"x": x[:size]})
                session.optimizer_step()
                session.lazy_reset_grad()
            runs.append(session.to_buffer(trainable_only=False))
    np.testing.assert_array_equal(*runs)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["ResNet18", "MobileNetV2"])
def test_a_real_network_has_the_gradients_of_pytorch_in_float64(name, tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    from onnxbind.training import generate_artifacts
    from tools.bench.vision import export, network

    # Rounding moves a few inputs of a ReLU across its corner, which would hide any error under 1%.
    model = network(name)
    for module in list(model.modules()):
        for title, child in module.named_children():
            if isinstance(child, torch.nn.ReLU | torch.nn.ReLU6):
                setattr(module, title, torch.nn.Softplus())
            elif isinstance(child, torch.nn.Dropout):
                child.p = 0.0
    images = np.random.default_rng(0).standard_normal((4, 3, 96, 96), np.float32)
    export(model, images, tmp_path / "model.onnx")
    generate_artifacts(tmp_path / "model.onnx", tmp_path)
    model.double()(torch.from_numpy(images).double(), labels=torch.arange(4)).loss.backward()
    expected = {title: parameter.grad.numpy() for title, parameter in model.named_parameters()}
    floor = np.median([np.abs(gradient).max() for gradient in expected.values()])
    with TrainingSession.from_directory(tmp_path) as session:
        session.train_step({"images": images, "labels": np.arange(4)})
        for title, gradient in expected.items():
            assert_close(session.gradients[title], gradient, title, floor)
