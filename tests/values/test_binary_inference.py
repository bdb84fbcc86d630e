"""The binary tensor extension, on bodies that a client got wrong."""

import json

import ml_dtypes
import numpy as np
import pytest

from onnxbind import FormatError, ValidationError
from onnxbind.values import open_inference as oip
from tests.notation import signature


def read(declared, datatype, shape, payload, size=None, **request):
    parameters = {"binary_data_size": len(payload) if size is None else size}
    entry = {"name": "x", "datatype": datatype, "shape": shape, "parameters": parameters}
    head = json.dumps({"inputs": [entry], **request}).encode()
    headers = {"inference-header-content-length": str(len(head))}
    return oip.request_from_bytes(head + payload, headers, signature(f"x: {declared} -> y: float"))


def test_bfloat16_is_two_bytes_and_the_array_is_the_callers_own():
    x = read("bfloat16[n]", "BF16", [2], b"\x80\x3f\x00\xc0").inputs["x"]
    assert (x.dtype, x.tolist(), x.flags.writeable) == (ml_dtypes.bfloat16, [1, -2], True)


@pytest.mark.parametrize("value", [np.zeros((0, 3), "f"), np.float32(7), np.eye(2, dtype="f").T])
def test_empty_scalar_and_strided_tensors_come_back(value):
    declared = signature("x: float[] ->")
    body = oip.request_to_bytes({"x": value}, declared)
    found = oip.request_from_bytes(body.content, body.headers, declared).inputs["x"]
    np.testing.assert_array_equal(found, value, strict=True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("float[n]", "FP32", [2], bytes(7)), "8 bytes for the shape"),
        (("float[n]", "FP32", [2**40], bytes(8)), "bytes for the shape"),
        (("float[n]", "FP32", [2], bytes(8), 9), "at most the 8 bytes"),
        (("float[n]", "FP32", [1], bytes(8), 4), "4 bytes after the JSON"),
        (("bool[n]", "BOOL", [1], b"\2"), "0 or 1"),
        (("string[n]", "BYTES", [1], b"\5\0\0\0abc"), "cut short"),
        (("string[n]", "BYTES", [2], b"\1\0\0\0a"), "2 strings"),
    ],
)
def test_bytes_that_do_not_fit_are_refused(arguments, cause):
    with pytest.raises(ValidationError, match=cause):
        read(*arguments)


def test_an_extension_that_changes_the_answer_is_refused():
    with pytest.raises(ValidationError, match="classification"):
        read("float", "FP32", [], bytes(4), outputs=[{"name": "y", "parameters": {"classification": 2}}])


@pytest.mark.parametrize("length", ["99", "-1", "x", "0"])
def test_a_false_length_is_refused(length):
    with pytest.raises(FormatError):
        oip.request_from_bytes(b"{}", {"Inference-Header-Content-Length": length}, signature("->"))
