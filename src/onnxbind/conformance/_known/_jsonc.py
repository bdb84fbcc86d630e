"""onnxruntime's `onnx_backend_test_series_filters.jsonc` and `..._overrides.jsonc`."""

import glob
import json
import re
import sys
import warnings
from collections.abc import Collection
from functools import partial
from typing import Any

from onnxbind._util import naming, shortened
from onnxbind.conformance._entry import Entry
from onnxbind.conformance._known._parsing import line_at_fault, tolerance_value
from onnxbind.conformance._known._rules import Rules, ToleranceEntry
from onnxbind.errors import FormatError

# A string is matched only so that what looks like a comment or a comma inside it is left alone.
# Unclosed strings and comments match to the end, which keeps the scan linear.
_STRING = r'"(?:[^"\\]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?\*/|(/\*.*)", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[]}}])", re.DOTALL)

# A list whose name goes on after one of these is for one provider or platform only.
_CONDITIONAL = re.compile(r"(?:current_failing_tests|failing_permanently)_(.+)", re.DOTALL)
_PROVIDER_SUFFIXES = {"tensorrt": ("trt",), "dml": ("pure_dml",)}


def parse_jsonc(text: str, providers: Collection[str] = ()) -> Rules:
    """Filter lists become skips, and overrides become tolerances."""
    document = _load(text)
    if not isinstance(document, dict):
        raise FormatError("expected an object of filter lists or of tolerance overrides")
    targets = _targets(providers)
    device = "_cuda" if targets & {"cuda", "tensorrt"} else "_cpu"
    rules = Rules()
    for key, value in document.items():
        if key in ("rtol_default", "atol_default"):
            rules.default_tolerances.append(_tolerance("*", key[:4], tolerance_value(key, value)))
        elif key in ("rtol_overrides", "atol_overrides") and isinstance(value, dict):
            with naming(key):
                rules.tolerances += [
                    _tolerance(glob.escape(name), key[:4], tolerance_value(name, bound))
                    for name, bound in value.items()
                ]
        elif isinstance(value, list) and not key.endswith("_overrides"):
            with naming(repr(shortened(key))):
                filters = [_filter(item) for item in value]
            conditional = _CONDITIONAL.fullmatch(key)
            if conditional is None or conditional[1].lower() in targets:
                rules.filters.append(partial(_skip_reason, key, filters, device))
        else:
            raise FormatError(f"{shortened(key)!r} is neither a list of filters nor a tolerance setting")
    return rules


def _load(text: str) -> object:
    def blanked(match: re.Match[str]) -> str:  # Keeps the line and column of an error true.
        return match[0] if match.lastindex else re.sub(r"[^\n]", " ", match[0])

    try:
        return json.loads(_TRAILING_COMMA.sub(blanked, _COMMENT.sub(blanked, text)))
    except (ValueError, RecursionError) as error:
        cause = f"{error}{line_at_fault(text, error)}" if text.strip() else "it is empty"
        raise FormatError(f"not valid JSON with comments: {cause}") from None


def _targets(providers: Collection[str]) -> set[str]:
    """The suffixes of the lists that hold for these providers on this platform."""
    targets = set() if sys.maxsize > 2**32 else {"x86"}
    for provider in providers:
        name, _, options = provider.lower().partition(":")
        name = name.removesuffix("executionprovider")
        targets.update((name, *_PROVIDER_SUFFIXES.get(name, ())))
        if name == "openvino":
            device = re.search(r"device_type=([a-z]+)", options)
            on_device = f"openvino_{device[1] if device else 'cpu'}"
            # onnxruntime's own runner takes the lists of both precisions, and that of opset 18 always.
            targets.update((on_device, f"{on_device}_fp32", f"{on_device}_fp16", "openvino_opset18"))
    return targets


def _tolerance(pattern: str, key: str, bound: float) -> ToleranceEntry:
    rtol, atol = (bound, None) if key == "rtol" else (None, bound)
    return ToleranceEntry(patterns=(pattern,), rtol=rtol, atol=atol)


_Filter = tuple[re.Pattern[str] | None, re.Pattern[str]]


def _filter(item: Any) -> _Filter:
    match item:
        case str(name):
            return None, _regex(name)
        case [str(opset), str(name)]:
            return _regex(opset), _regex(name)
    raise FormatError("an entry must be a regex, or a pair of an opset regex and a name regex")


def _regex(text: str) -> re.Pattern[str]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return re.compile(text)
    except (re.error, RecursionError, OverflowError, ValueError) as error:
        raise FormatError(f"{shortened(text)!r} is not a regex: {error}") from None


def _skip_reason(list_name: str, filters: list[_Filter], device: str, entry: Entry) -> str | None:
    for opset, name in filters:
        named = name.search(entry.name + device) or name.search(entry.name)
        if named and (opset is None or any(opset.match(f"opset{number}") for number in _opsets(entry))):
            return f"listed in {list_name}"
    return None


def _opsets(entry: Entry) -> list[int | None]:
    """onnxruntime's Python runner means the installed onnx's opset, and its Node runner that of the data."""
    from onnx.defs import onnx_opset_version

    return [onnx_opset_version(), entry.read_facts().opset]
