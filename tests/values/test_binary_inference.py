"""The protocol's HTTP bodies: binary, raw and compressed ones, and those that a client got wrong."""

import gzip
import json
import tracemalloc
import zlib

import attrs
import ml_dtypes
import numpy as np
import pytest

from onnxbind import FormatError, UnsupportedError, ValidationError, limits
from onnxbind.typeinfo import Constraints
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


def raw(declared, content, **headers):
    headers["Inference-Header-Content-Length"] = "0"
    return oip.request_from_bytes(content, headers, signature(f"x: {declared} -> y: float; z: float"))


@pytest.mark.parametrize(
    ("declared", "shape"),
    [
        ("int16[n]", (6,)),
        ("int16[n,2]", (3, 2)),
        ("int16[2,n]", (2, 3)),
        ("int16[2,3]", (2, 3)),
        ("int16[batch,n,2]", (1, 3, 2)),
    ],
)
def test_a_raw_request_has_the_shape_that_its_bytes_fill(declared, shape):
    x = np.arange(6, dtype="<i2").reshape(shape)
    request = raw(declared, x.tobytes())
    np.testing.assert_array_equal(request.inputs["x"], x, strict=True)
    assert request.binary_outputs == {"y", "z"}


@pytest.mark.parametrize(("declared", "expected"), [("string[1]", ["{é"]), ("string[n,1]", [["{é"]])])
def test_a_raw_request_for_text_is_the_one_string(declared, expected):
    assert raw(declared, "{é".encode()).inputs["x"].tolist() == expected


@pytest.mark.parametrize(
    ("declared", "size"),
    [
        ("int16[n]", 3),
        ("int16[n,2]", 6),
        ("int16[2]", 2),
        ("int16[b,h,w]", 2),
        ("int16[]", 2),
        ("string[2]", 2),
        ("int16[n,0]", 2),
    ],
)
def test_a_raw_request_of_no_one_shape_is_refused(declared, size):
    with pytest.raises(ValidationError, match="raw binary request"):
        raw(declared, bytes(size))


def test_a_raw_request_is_for_one_input():
    with pytest.raises(FormatError, match="one input, not 'x', 'w'"):
        raw("int16[n]; w: int16[n]", bytes(2))


def in_two_members(data):
    return gzip.compress(data[:9]) + gzip.compress(data[9:])


ONE_INPUT = signature("x: int16[n] -> y: int16[n]")
PLAIN = oip.request_to_bytes({"x": [1, 2]}, ONE_INPUT)
CODINGS = [("gzip", gzip.compress), ("deflate", zlib.compress)]


def encoded(content, coding):
    return oip.request_from_bytes(content, PLAIN.headers | {"content-encoding": coding}, ONE_INPUT)


@pytest.mark.parametrize(("coding", "compress"), [*CODINGS, ("X-GZIP", in_two_members), ("identity", bytes)])
def test_a_compressed_request_is_read(coding, compress):
    assert encoded(compress(PLAIN.content), coding).inputs["x"].tolist() == [1, 2]
    assert raw("int8[n]", compress(b"{\2"), **{"Content-Encoding": coding}).inputs["x"].tolist() == [123, 2]


@pytest.mark.parametrize("compress", [gzip.compress, bytes], ids=["as sent", "as httpx gives it"])
def test_a_compressed_response_is_read(compress):
    content = json.dumps(oip.response_to_json({"y": np.int16([1])}, ONE_INPUT, "m")).encode()
    assert oip.response_from_bytes(compress(content), {"Content-Encoding": "gzip"})["y"].tolist() == [1]


@pytest.mark.parametrize(("coding", "compress"), CODINGS)
@pytest.mark.parametrize("damage", [lambda data: data[:-3], lambda data: data + b"x", lambda data: data[1:]])
def test_a_damaged_stream_is_refused(coding, compress, damage):
    with pytest.raises(FormatError, match=f"said to be {coding}"):
        encoded(damage(compress(PLAIN.content)), coding)


def test_another_coding_is_named():
    with pytest.raises(UnsupportedError, match="'br' is not gzip or deflate"):
        encoded(b"\x1b", "br")


@pytest.mark.parametrize(("coding", "compress"), CODINGS)
def test_a_body_expands_only_up_to_the_limit(coding, compress):
    bomb = compress(bytes(20 << 20))
    with limits.override(body_bytes=len(PLAIN.content)):
        assert encoded(compress(PLAIN.content), coding).inputs["x"].tolist() == [1, 2]
        tracemalloc.start()
        with pytest.raises(FormatError, match="body_bytes limit"):
            encoded(bomb, coding)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 1 << 20


def test_a_misspelt_category_is_refused():
    known = Constraints(categories={"x": ["Oslo"]}, lenient=["x"])
    subject = attrs.evolve(signature("x: string[n] ->"), constraints=known)
    with pytest.raises(ValidationError, match="expected the category 'Oslo'"):
        oip.request_from_json(oip.request_to_json({"x": ["OSLO"]}, subject), subject)
