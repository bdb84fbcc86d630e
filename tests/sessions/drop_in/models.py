"""A pair of sessions on one model: onnxruntime's own, which is the oracle, and ours."""

import numpy as np
import onnxruntime

import onnxbind
from tests.sessions.models import model


def serialized(graph):
    return (model(graph) if isinstance(graph, str) else graph).SerializeToString()


def identity(type_text):
    return f"g({type_text} x) => ({type_text} y) {{ y = Identity(x) }}"


def vectorizer(key, item="float"):
    keys = 'string_vocabulary = ["a", "1"]' if key == "string" else "int64_vocabulary = [1, 2]"
    return f"g(map({key}, {item}) x) => ({item}[1,2] y) {{ y = ai.onnx.ml.DictVectorizer<{keys}>(x) }}"


def ours(graph, *arguments, **keywords):
    return onnxbind.InferenceSession(serialized(graph), *arguments, **keywords)


def both(graph):
    return onnxruntime.InferenceSession(serialized(graph)), ours(graph)


def assert_same_form(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same_form(*pair)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    else:
        assert actual == expected
