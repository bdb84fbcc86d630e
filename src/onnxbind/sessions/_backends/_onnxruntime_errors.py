"""onnxruntime's exceptions, as ours."""

import re

from onnxbind._util import printable
from onnxbind.errors import ExecutionError, FormatError, OnnxBindError, UnsupportedError
from onnxbind.sessions._engine import InvalidModel

# Only a missing kernel has a status of its own; these refusals come as generic failures.
_DECLINED = (
    "Unsupported model IR version"
    "|No Op registered for"
    "|is not a registered function/op"
    "|is not currently registered or supported"
    "|[Tt]ensor type \\w+ is not supported"
    "|Invalid tensor data type"
    "|layout == 1\\) are not supported"
)
_MALFORMED = (
    r"(?i)invalid model|InferenceError|Type Error|topologically|has a cycle|Missing opset"
    r"|Duplicate definition"
    r"|corrupt|(initializer|tensor\w*|data|buffer).{0,80}(size|shape).{0,80}(match|expected|require)"
)
_NEWER_OPSET = r"(?s)Opset (\d+) is under development.*domain (\S*) is till opset (\d+)"
_STATUS = r"\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?"
# Its source file, line and C++ signature, which come before the reason.
_SOURCE = r"(?:[A-Za-z]:)?[/\\]\S+\.(?:cc|h|cpp):\d+ (?:.*?\w\(.*?\)(?: const)?(?: \[with .*?\])? )?"


def translated(error: Exception, *, loading: bool = False) -> OnnxBindError:
    """Our error for one that onnxruntime raised while loading or running a model."""
    if isinstance(error, OnnxBindError):
        return error
    return from_status(type(error).__name__, str(error), loading=loading)


def from_status(status: str, message: str, *, loading: bool = False) -> OnnxBindError:
    """Our error for a status, named as the Python package names its exceptions."""
    if newer := re.search(_NEWER_OPSET, message):
        asked, domain, newest = newer.groups()
        return UnsupportedError(
            f"onnxruntime: opset {asked} of {printable(domain)} is newer than it supports (up to {newest})"
        )
    reason = re.sub(_SOURCE, "", re.sub(_STATUS, "", message)).strip()
    text = f"onnxruntime: {printable(reason, keep_lines=True)}"
    if status == "NotImplemented" or re.search(_DECLINED, message):
        return UnsupportedError(text)
    if status == "InvalidProtobuf":
        return FormatError(text)
    is_invalid = status == "InvalidGraph" or (loading and re.search(_MALFORMED, message))
    return InvalidModel(text) if is_invalid else ExecutionError(text)
