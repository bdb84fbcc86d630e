"""The bodies of the Open Inference Protocol (KServe v2, Triton): metadata, requests and responses.

The `_json` functions work on plain data. The `_bytes` functions work on HTTP bodies, with or without the
binary tensor extension, and read those that are compressed with gzip or deflate.

The protocol carries dense tensors of its own datatypes. An optional tensor is left out when it is absent;
any other type raises `UnsupportedError`.
"""

import gzip
import io
import json
import math
import struct
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from onnxbind import limits
from onnxbind._util import decode_text, listed, parse_json, shortened, suggestion
from onnxbind.errors import ExecutionError, FormatError, Problem, UnsupportedError, ValidationError
from onnxbind.typeinfo import (
    ElementType,
    Signature,
    TensorInfo,
    TypeInfo,
    array_from_bytes,
    fixed_size,
    payload_size,
    string_array,
    without_optional,
)
from onnxbind.values._coerce import Array, coercer
from onnxbind.values._containers import NamedValues
from onnxbind.values._infer import describe, infer
from onnxbind.values._json import Types, check_read_feeds, read_shape, shaped, to_items
from onnxbind.values._proto import raw_data
from onnxbind.values._requests import request_problems
from onnxbind.values._validate import FeedChecker

__all__ = [
    "Body",
    "Request",
    "model_metadata",
    "request_from_bytes",
    "request_from_json",
    "request_to_bytes",
    "request_to_json",
    "response_from_bytes",
    "response_from_json",
    "response_to_bytes",
    "response_to_json",
]

_DATATYPES = {member: member.name for member in ElementType if member.is_integer and member.is_native} | {
    ElementType.BOOL: "BOOL",
    ElementType.FLOAT16: "FP16",
    ElementType.FLOAT: "FP32",
    ElementType.DOUBLE: "FP64",
    ElementType.BFLOAT16: "BF16",
    ElementType.STRING: "BYTES",
}
_LENGTH_HEADER = "Inference-Header-Content-Length"
# Answering without these would give other values than the client asked for.
_REFUSED_PARAMETERS = ("classification", "shared_memory_region")
_ELEMENT_TYPES = {datatype: member for member, datatype in _DATATYPES.items()}

_LENGTH = struct.Struct("<I")  # Before each string.


@attrs.frozen(eq=False)
class Request:
    """A checked request: `session.run(request.inputs, outputs=request.outputs)` serves it.

    `binary_outputs` are those that the client wants as bytes.
    """

    inputs: NamedValues
    outputs: list[str] | None = None
    id: str | None = None
    parameters: dict[str, Any] = attrs.field(factory=dict)
    binary_outputs: frozenset[str] = frozenset()


@attrs.frozen
class Body:
    """An HTTP body, and the headers to send with it."""

    content: bytes = attrs.field(repr=False)
    headers: dict[str, str]


def model_metadata(signature: Signature, name: str, *, versions: Sequence[str] = ()) -> dict[str, Any]:
    """The body of a model metadata response. A size that is not fixed is -1."""
    head = {"name": name, **({"versions": list(versions)} if versions else {}), "platform": "onnx_onnxv1"}
    return head | {"inputs": _metadata(signature.inputs), "outputs": _metadata(signature.outputs)}


def request_to_json(
    feeds: object, signature: Signature, *, outputs: Sequence[str] | None = None, id: str | None = None
) -> dict[str, Any]:
    """The body of an inference request, from anything that `Session.run` takes as feeds."""
    return _request(feeds, signature, outputs, id, binary=())


def request_to_bytes(
    feeds: object, signature: Signature, *, outputs: Sequence[str] | None = None, id: str | None = None
) -> Body:
    """A request with binary tensors, which asks for binary outputs."""
    body = _request(feeds, signature, outputs, id, binary=signature.inputs | signature.overridable)
    return _packed(body | {"parameters": {"binary_data_output": True}}, "inputs")


def _request(
    feeds: object,
    signature: Signature,
    outputs: Sequence[str] | None,
    id: str | None,
    binary: Collection[str],
) -> dict[str, Any]:
    checked = FeedChecker(signature, dims="ignore").check(feeds)
    body: dict[str, Any] = {} if id is None else {"id": id}
    body["inputs"] = _tensors(checked.values, signature.inputs | signature.overridable, binary)
    if outputs is not None:
        body["outputs"] = [{"name": name} for name in outputs]
    return body


def request_from_bytes(content: bytes, headers: Mapping[str, str], signature: Signature) -> Request:
    """The request in an HTTP body. A body that is not JSON where it should be is a `FormatError`.

    It may be Triton's raw binary request: no JSON, and only the bytes of the model's one input.
    """
    if _header(headers, _LENGTH_HEADER) == "0":
        return request_from_json(_raw_request(_decompressed(content, headers), signature), signature)
    return request_from_json(_unpacked(content, headers, "inputs"), signature)


def request_from_json(body: Any, signature: Signature) -> Request:
    """The request in a body. One `ValidationError` lists every problem of its inputs and output names."""
    entries = _entries(body, "inputs")
    asked = _entries(body, "outputs") if body.get("outputs") else {}
    wanted = list(asked) or None
    problems = [
        Problem(name, f"one of the outputs ({listed(signature.outputs)})", "an unknown name", hint)
        for name in wanted or ()
        if name not in signature.outputs
        for hint in [suggestion(name, signature.outputs)]
    ]
    problems += [
        Problem(name, f"no {key!r}", "that parameter", "the extension is not supported")
        for name, entry in asked.items()
        for key in _REFUSED_PARAMETERS
        if _parameter(entry, key, None)
    ]
    for key, kind in (("id", str), ("parameters", dict)):
        if not isinstance(body.get(key), kind | None):
            problems.append(Problem(key, f"a {kind.__name__}", describe(body[key])))
    try:
        checked = check_read_feeds(entries, signature, FeedChecker(signature, dims="ignore"), _read_tensor)
    except ValidationError as error:
        problems = error.problems + problems
    else:
        problems = request_problems(checked.values, signature) + problems
    if problems:
        raise ValidationError(problems)
    by_default = _parameter(body, "binary_data_output", False)
    binary = frozenset(
        name
        for name in wanted or signature.outputs
        if _parameter(asked.get(name, {}), "binary_data", by_default)
    )
    return Request(NamedValues(checked.values), wanted, body.get("id"), body.get("parameters") or {}, binary)


def _parameter(entry: dict[str, Any], key: str, default: object) -> object:
    parameters = entry.get("parameters")
    return parameters.get(key, default) if isinstance(parameters, dict) else default


def response_to_json(
    outputs: Mapping[str, Any],
    signature: Signature,
    model_name: str,
    *,
    model_version: str | None = None,
    id: str | None = None,
) -> dict[str, Any]:
    """The body of an inference response, from what `Session.run` returned."""
    head = {"model_name": model_name, "model_version": model_version, "id": id}
    present = {key: text for key, text in head.items() if text is not None}
    return present | {"outputs": _tensors(outputs, signature.outputs, binary=())}


def response_to_bytes(
    outputs: Mapping[str, Any],
    signature: Signature,
    model_name: str,
    request: Request,
    *,
    model_version: str | None = None,
) -> Body:
    """The answer to `request`, with each output as bytes or as JSON, as the client asked."""
    body = response_to_json({}, signature, model_name, model_version=model_version, id=request.id)
    return _packed(
        body | {"outputs": _tensors(outputs, signature.outputs, request.binary_outputs)}, "outputs"
    )


def response_from_bytes(
    content: bytes, headers: Mapping[str, str], signature: Signature | None = None
) -> NamedValues:
    """As `response_from_json`, for an HTTP body."""
    return response_from_json(_unpacked(content, headers, "outputs"), signature)


def response_from_json(body: Any, signature: Signature | None = None) -> NamedValues:
    """The outputs in a response body, in the types of `signature` if it is given.

    A body that reports an error raises `ExecutionError`.
    """
    if isinstance(body, dict) and body.get("error"):
        raise ExecutionError(f"the server answered with an error: {body['error']}")
    outputs = NamedValues()
    for name, entry in _entries(body, "outputs").items():
        info = signature.outputs.get(name) if signature else None
        try:
            outputs[name] = coercer(info)(_read_tensor(entry, info))
        except ValidationError as error:
            raise error.under(name) from None
    return outputs


def _tensor_type(name: str, info: TypeInfo | None) -> TensorInfo:
    tensor = without_optional(info)
    if not isinstance(tensor, TensorInfo) or tensor.element_type not in _DATATYPES:
        raise UnsupportedError(
            f"{name!r} has the type {info}, which the Open Inference Protocol cannot carry"
        )
    return tensor


def _metadata(types: Types) -> list[dict[str, Any]]:
    entries = []
    for name, info in types.items():
        tensor = _tensor_type(name, info)
        if tensor.shape is None:
            raise UnsupportedError(f"{name!r} has no declared rank, which the protocol's metadata needs")
        shape = [-1 if fixed_size(dim) is None else dim for dim in tensor.shape]
        entries.append({"name": name, "datatype": _DATATYPES[tensor.element_type], "shape": shape})
    return entries


def _tensors(values: Mapping[str, Any], types: Types, binary: Collection[str]) -> list[dict[str, Any]]:
    entries = []
    for name, value in values.items():
        if value is None:
            continue
        tensor = _tensor_type(name, types.get(name) or infer(value))
        try:
            array = coercer(tensor)(value)
        except ValidationError as error:
            raise error.under(name) from None
        entry = {"name": name, "shape": list(array.shape), "datatype": _DATATYPES[tensor.element_type]}
        if name in binary:
            entries.append(entry | {"payload": _tensor_bytes(array, tensor.element_type)})
            continue
        data = to_items(array.ravel(), tensor.element_type, quote_long_integers=False)
        if tensor.element_type is ElementType.STRING and not all(isinstance(item, str) for item in data):
            raise UnsupportedError(
                f"{name!r} holds bytes that are not UTF-8, which the protocol's JSON cannot"
            )
        entries.append(entry | {"data": data})
    return entries


def _packed(body: dict[str, Any], key: str) -> Body:
    payloads = []
    for entry in body[key]:
        if "payload" in entry:
            payloads.append(entry.pop("payload"))
            entry["parameters"] = {"binary_data_size": len(payloads[-1])}
    head = json.dumps(body, allow_nan=False).encode()
    if not payloads:
        return Body(head, {"Content-Type": "application/json"})
    headers = {"Content-Type": "application/octet-stream", _LENGTH_HEADER: str(len(head))}
    return Body(b"".join([head, *payloads]), headers)


def _header(headers: Mapping[str, str], wanted: str) -> str | None:
    return next((text.strip() for name, text in headers.items() if name.lower() == wanted.lower()), None)


def _decompressed(content: bytes, headers: Mapping[str, str]) -> bytes:
    coding = (_header(headers, "Content-Encoding") or "identity").lower()
    if coding == "identity":
        return content
    most = limits.current().body_bytes
    try:
        if coding in ("gzip", "x-gzip"):
            plain = gzip.GzipFile(fileobj=io.BytesIO(content)).read(most + 1)
        elif coding == "deflate":
            plain = _inflated(content, most + 1)
        else:
            raise UnsupportedError(f"the Content-Encoding {shortened(repr(coding))} is not gzip or deflate")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise FormatError(f"the body is said to be {coding}, but is cut short or damaged ({error})") from None
    limits.check("body_bytes", len(plain), f"what the {coding} body has expanded to so far")
    return plain


def _inflated(content: bytes, most: int) -> bytes:
    inflater = zlib.decompressobj()
    plain = inflater.decompress(content, most)
    if len(plain) < most and (not inflater.eof or inflater.unused_data):
        raise EOFError("it does not end with its stream")
    return plain


def _raw_request(content: bytes, signature: Signature) -> dict[str, Any]:
    """The request that a raw one stands for. All its outputs are binary."""
    if len(signature.inputs) != 1:
        raise FormatError(
            f"a raw binary request is for a model with one input, not {listed(signature.inputs)}"
        )
    ((name, info),) = signature.inputs.items()
    tensor = _tensor_type(name, info)
    if tensor.element_type is ElementType.STRING:
        count = 1.0  # The body is the one string, without its length.
        content = _LENGTH.pack(len(content)) + content
    else:
        count = len(content) / tensor.element_type.dtype.itemsize
    shape = _raw_shape(tensor, count)
    if shape is None:
        note = "at most one size but the batch's may be open, and the bytes must fill the shape"
        raise ValidationError(Problem(name, str(tensor), f"a raw binary request of {count:.15g} items", note))
    entry = {"name": name, "datatype": _DATATYPES[tensor.element_type], "shape": shape}
    return {"inputs": [entry | {"data": memoryview(content)}], "parameters": {"binary_data_output": True}}


def _raw_shape(tensor: TensorInfo, count: float) -> list[int] | None:
    """The shape that has `count` items. As in Triton, the batch is one row if another size is open too."""
    if tensor.shape is None:
        return None
    sizes = [fixed_size(dim) for dim in tensor.shape]
    if None in sizes[1:] and sizes[0] is None:
        sizes[0] = 1
    if sizes.count(None) > 1:
        return None
    known = math.prod(size for size in sizes if size is not None)
    shape = [int(count // max(known, 1)) if size is None else size for size in sizes]
    return shape if math.prod(shape) == count else None


def _unpacked(content: bytes, headers: Mapping[str, str], key: str) -> Any:
    if not content.startswith(b"{"):  # httpx, requests and aiohttp decompress a body, and keep its header.
        content = _decompressed(content, headers)
    text = _header(headers, _LENGTH_HEADER)
    if text is None:
        text = str(len(content))
    if not (text.isascii() and text.isdecimal() and len(text) < 20) or int(text) > len(content):
        raise FormatError(f"{_LENGTH_HEADER} is {text[:20]!r}, and the body has {len(content)} bytes")
    if not int(text):
        raise FormatError("the body has no JSON")
    body = parse_json(decode_text(content[: int(text)], "utf-8", "send the JSON as UTF-8"))
    if not (isinstance(body, dict) and body.get("error")):
        _attach_payloads(list(_entries(body, key).values()), memoryview(content)[int(text) :])
    return body


def _entries(body: Any, key: str) -> dict[str, dict[str, Any]]:
    if not isinstance(body, dict) or not isinstance(body.get(key), list):
        found = body.get(key) if isinstance(body, dict) else body
        raise ValidationError(Problem("", f"an object with a list of {key!r}", describe(found)))
    entries: dict[str, dict[str, Any]] = {}
    for index, entry in enumerate(body[key]):
        if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
            raise ValidationError(Problem(f"{key}[{index}]", "an object with a 'name'", describe(entry)))
        if entry["name"] in entries:
            raise ValidationError(Problem(f"{key}[{index}]", "each name once", f"{entry['name']!r} again"))
        entries[entry["name"]] = entry
    return entries


def _read_tensor(entry: dict[str, Any], declared: TypeInfo | None) -> Any:
    if declared is not None:
        _tensor_type(entry["name"], declared)
    if missing := [key for key in ("datatype", "shape", "data") if key not in entry]:
        actual = f"no {' or '.join(map(repr, missing))}"
        raise ValidationError(Problem("", "'datatype', 'shape' and 'data' in the JSON body", actual))
    datatype = entry["datatype"]
    if not isinstance(datatype, str) or datatype not in _ELEMENT_TYPES:
        raise ValidationError(Problem("", f"a datatype ({', '.join(_ELEMENT_TYPES)})", describe(datatype)))
    if isinstance(entry["data"], memoryview):
        return _tensor_from_bytes(entry["data"], _ELEMENT_TYPES[datatype], read_shape(entry["shape"]))
    return shaped(entry["data"], entry["shape"], TensorInfo(_ELEMENT_TYPES[datatype]))


def _tensor_bytes(array: Array, element_type: ElementType) -> bytes | memoryview:
    if element_type is not ElementType.STRING:
        return raw_data(array, element_type).data
    items = (item.encode() if isinstance(item, str) else item for item in array.flat)
    return b"".join(_LENGTH.pack(len(item)) + item for item in items)


def _tensor_from_bytes(data: memoryview, element_type: ElementType, shape: tuple[int, ...]) -> Array:
    """A new array. The shape is only a claim, so nothing is allocated from it."""
    count = math.prod(shape)
    try:
        if element_type is ElementType.STRING:
            items = _strings(data)
            _require(len(items), count, f"strings for the shape {list(shape)}")
            return string_array(items).reshape(shape)
        _require(len(data), payload_size(element_type, count), f"bytes for the shape {list(shape)}")
        return array_from_bytes(np.frombuffer(data, np.uint8).copy(), element_type, shape)
    except ValidationError:
        raise
    except ValueError as error:
        raise ValidationError(Problem("", f"{element_type} data", "other bytes", str(error))) from None


def _require(found: int, needed: int, what: str) -> None:
    if found != needed:
        raise ValidationError(Problem("", f"{needed} {what}", str(found)))


def _strings(data: memoryview) -> list[bytes]:
    items, start = [], 0
    while start < len(data):
        begin = start + _LENGTH.size
        start = begin + (_LENGTH.unpack_from(data, start)[0] if begin <= len(data) else 0)
        if start > len(data):
            raise ValidationError(Problem("", "strings, each after its length", "one that is cut short"))
        items.append(bytes(data[begin:start]))
    return items


def _attach_payloads(entries: list[Any], data: memoryview) -> None:
    """Give each entry that states a `binary_data_size` its share of `data`, under the key `data`."""
    start = 0
    for entry in entries:
        size = _parameter(entry, "binary_data_size", None)
        if size is None:
            continue
        if type(size) is not int or not 0 <= size <= len(data) - start:
            expected = f"a binary_data_size of at most the {len(data) - start} bytes that are left"
            raise ValidationError(Problem(entry["name"], expected, describe(size)))
        if "data" in entry:
            raise ValidationError(Problem(entry["name"], "'data' or a binary_data_size", "both"))
        entry["data"] = data[start : start + size]
        start += size
    if start < len(data):
        raise ValidationError(Problem("", f"{start} bytes after the JSON", str(len(data))))
