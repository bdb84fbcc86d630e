"""Reading a known-failures file of either kind.

Our own are TOML. onnxruntime's are `onnx_backend_test_series_filters.jsonc` and `..._overrides.jsonc`.
"""

import glob
import json
import os
import re
import sys
import tomllib
import warnings
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from functools import partial
from typing import Any

from onnxbind._util import StrPath, naming, read_text, shortened
from onnxbind.conformance._entry import Entry
from onnxbind.conformance._known._rules import Failure, KnownEntry, Rules, ToleranceEntry
from onnxbind.conformance._reports import Outcome
from onnxbind.conformance._versions import installed_version, satisfies
from onnxbind.errors import FormatError

FORMAT = 1

_COMMON_KEYS = ("cases", "reason", "suite", "when")
_TABLE_KEYS = {
    "failure": (*_COMMON_KEYS, "outcome"),
    "skip": _COMMON_KEYS,
    "tolerance": (*_COMMON_KEYS, "rtol", "atol"),
}
_PACKAGE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")

# A string is matched only so that what looks like a comment or a comma inside it is left alone.
# Unclosed strings and comments match to the end, which keeps the scan linear.
_STRING = r'"(?:[^"\\]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?\*/|(/\*.*)", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[]}}])", re.DOTALL)

# A list whose name goes on after one of these is for one provider or platform only.
_CONDITIONAL = re.compile(r"(?:current_failing_tests|failing_permanently)_(.+)", re.DOTALL)
_PROVIDER_SUFFIXES = {"tensorrt": ("trt",), "dml": ("pure_dml",)}


def read_rules(path: StrPath, providers: Collection[str] = ()) -> Rules:
    text = read_text(path)
    with naming(path):
        if is_jsonc(path):
            return parse_jsonc(text, providers)
        return parse_toml(text)


def is_jsonc(path: StrPath) -> bool:
    return os.fspath(path).lower().endswith((".jsonc", ".json"))


def _quoted_line(text: str, number: int) -> str:
    """The end of a parser's message: the line at fault, quoted so that an invisible character shows."""
    line = text.split("\n")[number - 1]
    return f": {shortened(ascii(line))}"


def _tolerance_value(key: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 2**1023:
        raise FormatError(f"{_shown(key)} must be a number that is not negative, not {_shown(value)}")
    return float(value)


def _shown(value: object) -> str:
    if isinstance(value, int) and value.bit_length() > 256:  # Python refuses to print very long numbers.
        return "a huge number"
    if isinstance(value, str | int | float):
        return shortened(repr(value), 60)
    return f"a {type(value).__name__}"


def parse_toml(text: str) -> Rules:
    """The entries of a TOML file that hold for the installed versions. The others are checked too."""
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        # Before Python 3.14, tomllib tells the line only in its message.
        place = re.search(r"\(at line ([0-9]+), column [0-9]+\)$", str(error))
        line = _quoted_line(text, int(place[1])) if place else ""
        raise FormatError(f"not valid TOML: {error}{line}") from None
    version = document.get("format", FORMAT)
    if type(version) is not int:
        raise FormatError(f"'format' must be a whole number without quotes, not {_shown(version)}")
    if version != FORMAT:
        raise FormatError(f"the file has format {_shown(version)}, and this onnxbind reads only {FORMAT}")
    _refuse_unknown(document, ("format", "recorded_with", *_TABLE_KEYS))
    rules = Rules(recorded_with=_text_table(document, "recorded_with"))
    for kind, position, table in _tables(document):
        with naming(f"[[{kind}]] number {position + 1}"):
            rule = _rule(kind, position, table)
            holds = _holds(_text_table(table, "when"))
        if not holds:
            continue
        if isinstance(rule, Failure):
            rules.failures.append(rule)
        elif isinstance(rule, ToleranceEntry):
            rules.tolerances.append(rule)
        else:
            rules.skips.append(rule)
    return rules


def _tables(document: Mapping[str, Any]) -> Iterator[tuple[str, int, dict[str, Any]]]:
    for kind in _TABLE_KEYS:
        tables = document.get(kind, [])
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise FormatError(f"each {kind} must be a table that starts with [[{kind}]], in double brackets")
        for position, table in enumerate(tables):
            yield kind, position, table


def _rule(kind: str, position: int, table: Mapping[str, Any]) -> KnownEntry:
    _refuse_unknown(table, _TABLE_KEYS[kind])
    patterns, reason, suite = _texts(table, "cases"), _text(table, "reason"), _text(table, "suite")
    if kind == "failure":
        outcomes = tuple(map(_outcome, _texts(table, "outcome")))
        if not outcomes:
            raise FormatError("'outcome' is empty")
        return Failure(patterns=patterns, reason=reason, suite=suite, outcomes=outcomes, position=position)
    if kind == "tolerance":
        bounds = {key: _tolerance_value(key, table[key]) for key in ("rtol", "atol") if key in table}
        if not bounds:
            raise FormatError("it has neither 'rtol' nor 'atol'")
        return ToleranceEntry(patterns=patterns, reason=reason, suite=suite, **bounds)
    return KnownEntry(patterns=patterns, reason=reason, suite=suite)


def _outcome(word: str) -> Outcome:
    try:
        return Outcome(word.lower())
    except ValueError:
        raise FormatError(f"{_shown(word)} is not an outcome; they are {', '.join(Outcome)}") from None


def _holds(conditions: Mapping[str, str]) -> bool:
    met = True
    for package, requirement in conditions.items():
        if not _PACKAGE_NAME.fullmatch(package):
            raise FormatError(f"{_shown(package)} is not the name of a package")
        met &= satisfies(installed_version(package), requirement)
    return met


def _refuse_unknown(table: Mapping[str, Any], keys: tuple[str, ...]) -> None:
    for key in table:
        if key not in keys:
            close = get_close_matches(key[:40].lower(), keys, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(keys)}"
            raise FormatError(f"unknown key {_shown(key)}; {hint}")


def _text(table: Mapping[str, Any], key: str) -> str:
    value = table.get(key, "")
    if not isinstance(value, str):
        raise FormatError(f"{key!r} must be a string, not {_shown(value)}")
    return value.strip()


def _texts(table: Mapping[str, Any], key: str) -> tuple[str, ...]:
    if key not in table:
        raise FormatError(f"{key!r} is missing")
    items = table[key] if isinstance(table[key], list) else [table[key]]
    if not all(isinstance(item, str) and item for item in items):
        raise FormatError(f"{key!r} must be a string or a list of strings, none of them empty")
    return tuple(items)


def _text_table(holder: Mapping[str, Any], key: str) -> dict[str, str]:
    table = holder.get(key, {})
    if not isinstance(table, dict) or not all(isinstance(value, str) for value in table.values()):
        raise FormatError(f'{key!r} must be a table of strings, such as {{ onnx = "1.24" }}')
    return table


def parse_jsonc(text: str, providers: Collection[str] = ()) -> Rules:
    """Filter lists become skips, and overrides become tolerances."""
    document = _load_jsonc(text)
    if not isinstance(document, dict):
        raise FormatError("expected an object of filter lists or of tolerance overrides")
    targets = _targets(providers)
    device = "_cuda" if targets & {"cuda", "tensorrt"} else "_cpu"
    rules = Rules()
    for key, value in document.items():
        if key in ("rtol_default", "atol_default"):
            rules.default_tolerances.append(_tolerance("*", key[:4], _tolerance_value(key, value)))
        elif key in ("rtol_overrides", "atol_overrides") and isinstance(value, dict):
            with naming(key):
                rules.tolerances += [
                    _tolerance(glob.escape(name), key[:4], _tolerance_value(name, bound))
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


def _load_jsonc(text: str) -> object:
    def blanked(match: re.Match[str]) -> str:  # Keeps the line and column of an error true.
        return match[0] if match.lastindex else re.sub(r"[^\n]", " ", match[0])

    try:
        return json.loads(_TRAILING_COMMA.sub(blanked, _COMMENT.sub(blanked, text)))
    except (ValueError, RecursionError) as error:
        line = _quoted_line(text, error.lineno) if isinstance(error, json.JSONDecodeError) else ""
        cause = f"{error}{line}" if text.strip() else "it is empty"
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
