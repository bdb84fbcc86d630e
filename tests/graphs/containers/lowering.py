"""A model beside its lowered copy. The original, on onnxruntime, is the oracle."""

import copy
import re
import warnings

import numpy as np
import onnx

from onnxbind import Session
from onnxbind.graphs import lower_containers
from onnxbind.typeinfo import Signature
from onnxbind.values import compare, pack_inputs, unpack_outputs
from tests.small_graphs import runtime


def model(text, opset=17):
    """Operators of ai.onnx.ml need no prefix. With the opset 0, the standard ones are not imported."""
    standard = f'"": {opset}, ' if opset else ""
    text = re.sub(r"(?<![\w.])(ZipMap|DictVectorizer|CastMap)\b", r"ai.onnx.ml.\1", text).replace(";", "\n")
    return onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: [{standard}"ai.onnx.ml": 1, "local": 1]> {text}'
    )


def lowered(original):
    result = copy.deepcopy(original)
    lower_containers(result)
    return result


def signature_of(original):
    return Signature.from_model(lowered(original))


def declared(types):
    return {name: str(info) for name, info in types.items()}


def through_tensors(result, feeds):
    """A call of the original, on the lowered model in a plain InferenceSession."""
    signature = Signature.from_model(result)
    session = runtime(result)
    names = [output.name for output in session.get_outputs()]
    tensors = session.run(names, pack_inputs(signature, feeds))
    return unpack_outputs(signature, dict(zip(names, tensors, strict=True)))


def assert_same(actual, expected, rtol=0.0, atol=0.0):
    assert list(actual) == list(expected)
    for name, value in expected.items():
        assert compare(actual[name], value, rtol=rtol, atol=atol) == []


def assert_keeps_meaning(original, *calls):
    result = lowered(original)
    onnx.checker.check_model(result)
    session = Session(original)
    for feeds in calls:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Some of these signatures are untrue on purpose.
            assert_same(through_tensors(result, feeds), session.run(feeds))


def counted(*shape, dtype=np.float32):
    return np.arange(1, 1 + np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
