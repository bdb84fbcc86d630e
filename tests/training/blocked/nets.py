"""Small convolutional models, and their check against the stored graph on onnxruntime's plain kernels."""

import copy
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from onnxbind.graphs import nested_nodes
from onnxbind.sessions import channel_block
from onnxbind.training import TrainingSession
from onnxbind.training._artifacts import build_artifacts
from onnxbind.training._artifacts.passes import rewrite_for_cpu
from onnxbind.training._blocked import use_blocked_kernels
from onnxbind.training._convention import GraphRoles
from onnxbind.training._session import _runtime

BLOCK = channel_block() or 8
DOMAIN = "com.microsoft.nchwc"
needs_blocks = pytest.mark.skipif(channel_block() is None, reason="this processor has no blocked kernels")


class Net:
    """A model on the input `x`, a node at a time. Of a batch's `sizes`, the `free` ones are named."""

    def __init__(self, *sizes, free="n", opset=18):
        self.sizes = sizes
        self.dims = [name if name in free else size for name, size in zip("nchw", sizes, strict=True)]
        self.opset = opset
        self.nodes = []
        self.initializers = []
        self.trained = []
        self.random = np.random.default_rng(sizes)

    def __call__(self, op_type, *inputs, outputs=1, **attributes):
        names = [item if isinstance(item, str) else self.constant(item) for item in inputs]
        made = [f"v{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op_type, names, made, **attributes))
        return made[0] if outputs == 1 else made

    def constant(self, value):
        array = np.float32(value) if isinstance(value, float) else np.asarray(value)
        self.initializers.append(numpy_helper.from_array(array, f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def weight(self, *shape, around=0.0):
        scale = np.float32(np.sqrt(np.prod(shape[1:])))
        self.trained.append(self.constant(self.normal(*shape) / scale + np.float32(around)))
        return self.trained[-1]

    def conv(self, x, channels, filters, kernel=(1, 1), group=1, has_bias=True, **attributes):
        weights = self.weight(filters, channels // group, *kernel)
        bias = [self.weight(filters)] if has_bias else []
        return self("Conv", x, weights, *bias, group=group, **attributes)

    def start(self, channels):
        """A blocked image whose gradient is wanted."""
        return self.conv(self.conv("x", self.sizes[1], BLOCK), BLOCK, channels)

    def norm(self, x, channels, **attributes):
        statistics = self.normal(channels), 1 + self.normal(channels) ** 2
        return self(
            "BatchNormalization",
            x,
            self.weight(channels, around=1),
            self.weight(channels),
            *statistics,
            **attributes,
        )

    def artifacts(self, y, **choices):
        """The loss weighs each element of `y` differently, so that a misplaced one shows."""
        flat = self("Reshape", y, [-1])
        places = self("Cast", self("Range", 0, self("Size", flat), 1), to=1)
        loss = self("ReduceSum", self("Mul", flat, self("Sin", places)), keepdims=0)
        inputs = [helper.make_tensor_value_info("x", 1, self.dims)]
        outputs = [helper.make_tensor_value_info(loss, 1, []), helper.make_tensor_value_info(y, 1, None)]
        graph = helper.make_graph(self.nodes, "net", inputs, outputs, self.initializers)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=9)
        return build_artifacts(model, loss=None, requires_grad=self.trained, **choices)


def plainly(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [value.name for value in session.get_outputs()]
    results = session.run(names, {value.name: feeds[value.name] for value in session.get_inputs()})
    return dict(zip(names, results, strict=True))


def session_of(made, **settings):
    return TrainingSession(
        made.checkpoint, made.training_model, made.eval_model, made.optimizer_model, **settings
    )


def assert_close(actual, expected, name, floor=0.0):
    assert actual.shape == expected.shape, name
    tolerance = 1e-4 * max(np.abs(expected).max(initial=0), floor)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=name)


@contextmanager
def loaded_graphs():
    """Collects the graphs that sessions load."""
    models = []
    open_repeated = _runtime.open_repeated

    def recording(model, *arguments, **options):
        models.append(model)
        return open_repeated(model, *arguments, **options)

    with mock.patch.object(_runtime, "open_repeated", recording):
        yield models


def assert_same_step(made, x, loads=2, **settings):
    """Outputs, gradients and running statistics of a session are those of the stored graphs.

    The session loads two graphs. A third would be a stored one, in place of a blocked one that has failed.
    """
    roles = GraphRoles.of(made.training_model)
    feeds = {name: np.array(value) for name, value in made.checkpoint.parameters.items()} | {"x": x}
    evaluated = plainly(made.eval_model, feeds)
    trained = plainly(made.training_model, feeds)
    # A gradient that is zero in theory, such as a bias's before a normalisation, is all rounding.
    floor = max(np.abs(trained[output]).max() for output in roles.gradients.values()) / 10
    with loaded_graphs() as loaded, session_of(made, **settings) as session:
        for name, value in list(session.eval_step({"x": x}).items())[1:]:
            assert_close(value, evaluated[name], f"eval {name}")
        for name, value in list(session.train_step({"x": x}).items())[1:]:
            assert_close(value, trained[name], name)
        for name, output in roles.gradients.items():
            assert_close(session.gradients[name], trained[output], f"gradient of {name}", floor)
        for name, output in roles.statistics.items():
            assert_close(session.checkpoint.parameters[name], trained[output], f"statistic {name}")
    assert len(loaded) == loads


def rewritten(model, block=BLOCK):
    model = copy.deepcopy(model)
    rewrite_for_cpu(model)
    use_blocked_kernels(model, lambda: block)
    return model


def operators(model, block=BLOCK):
    """How often the rewritten graph has each operator. Blocked ones are named like "blocked Conv"."""
    nodes = nested_nodes(rewritten(model, block).graph.node)
    return Counter(f"blocked {node.op_type}" if node.domain == DOMAIN else node.op_type for node in nodes)


def checked(net, y, **choices):
    """Check a step of the net that ends in `y`, and give the operators of its training graph."""
    made = net.artifacts(y, **choices)
    assert_same_step(made, net.normal(*net.sizes), threads=2)
    return operators(made.training_model)
