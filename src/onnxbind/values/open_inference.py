"""The JSON bodies of the Open Inference Protocol (KServe v2, Triton): metadata, requests and responses.

The protocol carries dense tensors of its own datatypes. An optional tensor is left out when it is absent;
any other type raises `UnsupportedError`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from onnxbind.errors import ExecutionError, Problem, UnsupportedError, ValidationError
from onnxbind.typeinfo import ElementType, OptionalInfo, Signature, TensorInfo, TypeInfo
from onnxbind.typeinfo._dims import fixed_size
from onnxbind.values._coerce import coercer
from onnxbind.values._infer import describe, infer
from onnxbind.values._json import Types, check_read_feeds, shaped
from onnxbind.values._json_items import to_items
from onnxbind.values._named import NamedValues
from onnxbind.values._validate import FeedChecker
from onnxbind.values._validate_names import listed, suggestion

__all__ = [
    "Request",
    "model_metadata",
    "request_from_json",
    "request_to_json",
    "response_from_json",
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
_ELEMENT_TYPES = {datatype: member for member, datatype in _DATATYPES.items()}


@attrs.frozen(eq=False)
class Request:
    """A checked request: `session.run(request.inputs, outputs=request.outputs)` serves it."""

    inputs: NamedValues
    outputs: list[str] | None = None
    id: str | None = None
    parameters: dict[str, Any] = attrs.field(factory=dict)


def model_metadata(signature: Signature, name: str, *, versions: Sequence[str] = ()) -> dict[str, Any]:
    """The body of a model metadata response. A size that is not fixed is -1."""
    head = {"name": name, **({"versions": list(versions)} if versions else {}), "platform": "onnx_onnxv1"}
    return head | {"inputs": _metadata(signature.inputs), "outputs": _metadata(signature.outputs)}


def request_to_json(
    feeds: object, signature: Signature, *, outputs: Sequence[str] | None = None, id: str | None = None
) -> dict[str, Any]:
    """The body of an inference request, from anything that `Session.run` takes as feeds."""
    checked = FeedChecker(signature, dims="ignore").check(feeds)
    body: dict[str, Any] = {} if id is None else {"id": id}
    body["inputs"] = _tensors(checked.values, signature.inputs | signature.overridable)
    if outputs is not None:
        body["outputs"] = [{"name": name} for name in outputs]
    return body


def request_from_json(body: Any, signature: Signature) -> Request:
    """The request in a body. One `ValidationError` lists every problem of its inputs and output names."""
    entries = _entries(body, "inputs")
    wanted = list(_entries(body, "outputs")) if body.get("outputs") else None
    problems = [
        Problem(name, f"one of the outputs ({listed(signature.outputs)})", "an unknown name", hint)
        for name in wanted or ()
        if name not in signature.outputs
        for hint in [suggestion(name, signature.outputs)]
    ]
    for key, kind in (("id", str), ("parameters", dict)):
        if not isinstance(body.get(key), kind | None):
            problems.append(Problem(key, f"a {kind.__name__}", describe(body[key])))
    try:
        checked = check_read_feeds(entries, signature, FeedChecker(signature, dims="ignore"), _read_tensor)
    except ValidationError as error:
        problems = error.problems + problems
    if problems:
        raise ValidationError(problems)
    return Request(NamedValues(checked.values), wanted, body.get("id"), body.get("parameters") or {})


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
    return present | {"outputs": _tensors(outputs, signature.outputs)}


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
    tensor = info.element if isinstance(info, OptionalInfo) else info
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


def _tensors(values: Mapping[str, Any], types: Types) -> list[dict[str, Any]]:
    entries = []
    for name, value in values.items():
        if value is None:
            continue
        tensor = _tensor_type(name, types.get(name) or infer(value))
        try:
            array = coercer(tensor)(value)
        except ValidationError as error:
            raise error.under(name) from None
        data = to_items(array.ravel(), tensor.element_type, quote_long_integers=False)
        if tensor.element_type is ElementType.STRING and not all(isinstance(item, str) for item in data):
            raise UnsupportedError(
                f"{name!r} holds bytes that are not UTF-8, which the protocol's JSON cannot"
            )
        datatype = _DATATYPES[tensor.element_type]
        entries.append({"name": name, "shape": list(array.shape), "datatype": datatype, "data": data})
    return entries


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
    return shaped(entry["data"], entry["shape"], TensorInfo(_ELEMENT_TYPES[datatype]))
