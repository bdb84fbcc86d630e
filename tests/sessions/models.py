"""Small models in ONNX's text syntax, and values for them."""

import importlib.util

import numpy as np
import pytest
from onnx import ValueInfoProto, helper, parser

from onnxbind import Session
from onnxbind.typeinfo import parse
from onnxbind.values import compare

HAS_ONNXRUNTIME = importlib.util.find_spec("onnxruntime") is not None
needs_onnxruntime = pytest.mark.skipif(not HAS_ONNXRUNTIME, reason="needs onnxruntime")
ONNXRUNTIME = pytest.param("onnxruntime", marks=needs_onnxruntime)
on_both = pytest.mark.parametrize("backend", [ONNXRUNTIME, "reference"])

AFFINE = """g(float[n,3] x) => (float[n,3] y) <float[3] w = {1, 2, 3}, float one = {1}> {
    scaled = Mul(x, w)
    y = Add(scaled, one)
}"""

# Counts to `n`, so a large `n` runs until it is stopped.
COUNTER = """g(int64 n) => (float total) <float zero = {0}, float one = {1}, bool go = {1}> {
    total = Loop(n, go, zero) <body = step(int64 i, bool again, float sum) => (bool more, float next) {
        more = Identity(again)
        next = Add(sum, one)
    }>
}"""
FOREVER = 2**62


def model(graph, *, opset=21, ir_version=10):
    opsets = f'"": {opset}, "ai.onnx.ml": 3, "com.microsoft": 1'
    return parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{opsets}]> {graph}")


def session(graph, backend=None, **options):
    return Session(model(graph) if isinstance(graph, str) else graph, backend=backend, threads=1, **options)


def declared(name, text):
    return ValueInfoProto(name=name, type=parse(text).to_proto())


def built(nodes, inputs, outputs, **graph_fields):
    """A model from nodes and `{name: type text}`, for the types that onnx's parser lacks."""
    sides = ([declared(*item) for item in side.items()] for side in (inputs, outputs))
    result = model("g() => () {}")
    result.graph.CopyFrom(helper.make_graph(nodes, "g", *sides, **graph_fields))
    return result


def passing_through(**types):
    """A model without nodes, whose inputs are its outputs."""
    return built([], types, types)


def floats(*items):
    return np.array(items, np.float32)


def strings(*items):
    return np.array(items, object)


def assert_same(actual, expected):
    assert compare(actual, expected, rtol=0, atol=0) == []
