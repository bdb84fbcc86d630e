"""Nodes in this process, whose messages and contexts are serialised as Flower's runtimes do it."""

import time

import numpy as np
import pytest
from onnx import helper

from tests.training.models import model_of

flower = pytest.importorskip("flwr.app")
serde = pytest.importorskip("flwr.common.serde")

ROWS = {"x": np.eye(64), "target": np.ones((64, 1))}
ZEROS = [np.zeros((64, 1), np.float32)]


def one_weight_a_row():
    """On `ROWS`, the weights that move tell which rows were seen."""
    return model_of("(float[n,64] x) => (float[n,1] y) { y = MatMul(x, w) }", w=ZEROS[0])


def rows_seen(weights):
    return np.flatnonzero(weights[0]).tolist()


def narrow(dtype):
    model = model_of("(float[n,1] x) => (float[n,1] y) { wide = Cast<to=1>(w) y = MatMul(x, wide) }")
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    model.graph.initializer.append(helper.make_tensor("w", element_type, [1, 1], [1.0]))
    return model


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def context_of(partition=0):
    return flower.Context(1, 10 + partition, {"partition-id": partition}, flower.RecordDict(), {})


class Node:
    def __init__(self, app, partition=0):
        self.app = app
        self.context = context_of(partition)

    def answer(self, message):
        reply = self.app(serde.message_from_proto(serde.message_to_proto(message)), self.context)
        self.context = serde.context_from_proto(serde.context_to_proto(self.context))
        return reply

    def ask(self, kind, content):
        metadata = flower.Metadata(1, "", 1, self.context.node_id, "", "", time.time(), 600, kind)
        return self.answer(flower.Message(content=flower.RecordDict(content), metadata=metadata))

    def send(self, kind, arrays, config=None):
        return self.ask(kind, {"arrays": record_of(arrays), "config": flower.ConfigRecord(config)})

    def train(self, arrays, config=None):
        reply = self.send("train", arrays, config)
        assert not reply.has_error(), reply.error
        return reply.content["arrays"].to_numpy_ndarrays()

    def state(self):
        return serde.recorddict_to_proto(self.context.state)


def record_of(arrays):
    if isinstance(arrays, list):
        return flower.ArrayRecord(arrays)
    record = flower.ArrayRecord()
    for name, array in arrays.items():
        record[name] = array if isinstance(array, flower.Array) else flower.Array(array)
    return record


class Grid:
    """As much of Flower's `Grid` as a strategy uses."""

    def __init__(self, app, count):
        nodes = [Node(app, partition) for partition in range(count)]
        self.nodes = {node.context.node_id: node for node in nodes}

    def get_node_ids(self):
        return list(self.nodes)

    def send_and_receive(self, messages, timeout=None):
        return [self.nodes[message.metadata.dst_node_id].answer(message) for message in messages]
