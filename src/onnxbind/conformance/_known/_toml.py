"""Our own known-failures files, in TOML."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from onnxbind._util import naming
from onnxbind.conformance._known._parsing import line_at_fault, shown, tolerance_value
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


def parse_toml(text: str) -> Rules:
    """The entries of a TOML file that hold for the installed versions. The others are checked too."""
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"not valid TOML: {error}{line_at_fault(text, error)}") from None
    version = document.get("format", FORMAT)
    if type(version) is not int:
        raise FormatError(f"'format' must be a whole number without quotes, not {shown(version)}")
    if version != FORMAT:
        raise FormatError(f"the file has format {shown(version)}, and this onnxbind reads only {FORMAT}")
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
        bounds = {key: tolerance_value(key, table[key]) for key in ("rtol", "atol") if key in table}
        if not bounds:
            raise FormatError("it has neither 'rtol' nor 'atol'")
        return ToleranceEntry(patterns=patterns, reason=reason, suite=suite, **bounds)
    return KnownEntry(patterns=patterns, reason=reason, suite=suite)


def _outcome(word: str) -> Outcome:
    try:
        return Outcome(word.lower())
    except ValueError:
        raise FormatError(f"{shown(word)} is not an outcome; they are {', '.join(Outcome)}") from None


def _holds(conditions: Mapping[str, str]) -> bool:
    met = True
    for package, requirement in conditions.items():
        if not _PACKAGE_NAME.fullmatch(package):
            raise FormatError(f"{shown(package)} is not the name of a package")
        met &= satisfies(installed_version(package), requirement)
    return met


def _refuse_unknown(table: Mapping[str, Any], keys: tuple[str, ...]) -> None:
    for key in table:
        if key not in keys:
            close = get_close_matches(key[:40].lower(), keys, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(keys)}"
            raise FormatError(f"unknown key {shown(key)}; {hint}")


def _text(table: Mapping[str, Any], key: str) -> str:
    value = table.get(key, "")
    if not isinstance(value, str):
        raise FormatError(f"{key!r} must be a string, not {shown(value)}")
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
