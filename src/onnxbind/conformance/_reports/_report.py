"""What a run found, and its JSON form."""

import json
import math
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any

import attrs

from onnxbind._util import StrPath, atomic_write, naming, public, shortened
from onnxbind.errors import FormatError

FORMAT = 1


@public
class Outcome(StrEnum):
    """How a case ended. Only `PASSED` is a pass."""

    PASSED = "passed"
    WRONG = "wrong"
    UNSUPPORTED = "unsupported"
    ERROR = "error"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    INVALID = "invalid"
    SKIPPED = "skipped"

    @property
    def is_failure(self) -> bool:
        """Whether this outcome fails a run unless it is a known failure."""
        return self not in (Outcome.PASSED, Outcome.UNSUPPORTED, Outcome.SKIPPED)


@public
@attrs.frozen
class CaseResult:
    """The outcome of one case.

    `detail` says what went wrong, in one or more lines. `suite` is a suite's name, or empty for a case
    from a path; `location` is then where it lies under that path, which tells namesakes apart.
    `operators` (with their domain, unless it is the default one), `element_types` and `opset` (of the
    default domain) describe the model. `repeat` is the command that runs a case that did not pass again.
    `known` is the reason given by the known-failures entry that expects this outcome.
    `surprise` is the reason of an entry that expects a failure which did not come.

    `subject` is the model's operator if it has only one, and `subject_type` the element type that it is
    tested on. `ulps` is the worst error of a float output, in units in the last place.
    """

    name: str
    outcome: Outcome
    detail: str = ""
    seconds: float = 0.0
    suite: str = ""
    location: str = ""
    operators: tuple[str, ...] = ()
    element_types: tuple[str, ...] = ()
    opset: int | None = None
    repeat: str = ""
    known: str | None = None
    surprise: str | None = None
    subject: str = ""
    subject_type: str = ""
    ulps: float | None = None

    @property
    def key(self) -> tuple[str, str, str]:
        """What identifies the case across runs."""
        return self.suite, self.location, self.name

    @property
    def is_finding(self) -> bool:
        """Whether the case failed in a way that no known-failures entry expects."""
        return self.outcome.is_failure and self.known is None


@public
@attrs.frozen
class Report:
    """The results of a run, with the versions that they depend on.

    `session` is `"inference"` or `"training"`. `shard` is `(index, count)`, from 1. An `interrupted`
    report lacks the cases that had not ended. `stale` lists known-failures patterns that match no case.
    `settings` has the tolerances, providers and all else that was set for the run.
    """

    backend: str
    backend_version: str
    cases: tuple[CaseResult, ...] = attrs.field(converter=tuple[CaseResult, ...], repr=False)
    versions: Mapping[str, str] = attrs.field(factory=dict)
    session: str = "inference"
    shard: tuple[int, int] | None = None
    interrupted: bool = False
    seconds: float = 0.0
    stale: tuple[str, ...] = ()
    settings: Mapping[str, Any] = attrs.field(factory=dict)

    @property
    def summary(self) -> dict[str, int]:
        """The number of cases of each outcome, zeros included."""
        counts = Counter(case.outcome for case in self.cases)
        return {outcome.value: counts[outcome] for outcome in Outcome}

    @property
    def findings(self) -> list[CaseResult]:
        """The failures that are not known ones."""
        return [case for case in self.cases if case.is_finding]

    @property
    def ok(self) -> bool:
        """Whether the run was whole, something passed, and every failure is a known one."""
        passed = any(case.outcome is Outcome.PASSED for case in self.cases)
        return passed and not self.interrupted and not self.findings

    def to_json(self) -> dict[str, Any]:
        """The report as plain JSON data."""
        return {**self._head(), "cases": [_case_to_json(case) for case in self.cases]}

    @classmethod
    def from_json(cls, data: object) -> "Report":
        """The inverse of `to_json`. It needs only `format`, `backend`, and each case's name and outcome."""
        if not isinstance(data, dict) or "format" not in data:
            raise FormatError("not a report of 'onnxbind test': it has no 'format'")
        if (version := _field(data, "format", int)) != FORMAT:
            remedy = "; upgrade onnxbind" if version > FORMAT else ""
            raise FormatError(f"the report has format {version}, and only {FORMAT} is known{remedy}")
        backend = _field(data, "backend", dict)
        versions = _field(data, "versions", dict, {})
        shard = _items(data, "shard", int)
        if shard and not (len(shard) == 2 and 1 <= shard[0] <= shard[1]):
            raise FormatError(f"'shard' must be [index, count], not {shortened(str(list(shard)))}")
        return cls(
            backend=_field(backend, "name", str),
            backend_version=_field(backend, "version", str, ""),
            cases=tuple(_cases_from_json(_field(data, "cases", list))),
            versions={package: _field(versions, package, str) for package in versions},
            session=_field(data, "session", str, "inference"),
            shard=shard or None,
            interrupted=_field(data, "interrupted", bool, False),
            seconds=_amount(data, "seconds"),
            stale=_items(data, "stale", str),
            settings=_field(data, "settings", dict, {}),
        )

    def save(self, path: StrPath) -> None:
        """Write the report as JSON, a case to a line."""
        with atomic_write(path) as file:
            file.write(f'{json.dumps(self._head())[:-1]}, "cases": ['.encode())
            for index, case in enumerate(self.cases):
                file.write(f"{',' if index else ''}\n{json.dumps(_case_to_json(case))}".encode())
            file.write(b"\n]}\n")

    @classmethod
    def load(cls, path: StrPath) -> "Report":
        """Read what `save` wrote."""
        content = Path(path).read_bytes()
        with naming(path):
            try:
                data = json.loads(content)
            except (ValueError, RecursionError) as error:
                raise FormatError(f"not a JSON report: {error}") from None
            return cls.from_json(data)

    def _head(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "backend": {"name": self.backend, "version": self.backend_version},
            "versions": dict(self.versions),
            "session": self.session,
            "settings": dict(self.settings),
            "shard": list(self.shard) if self.shard else None,
            "interrupted": self.interrupted,
            "seconds": round(self.seconds, 3),
            "summary": self.summary,
            "stale": list(self.stale),
        }


def _case_to_json(case: CaseResult) -> dict[str, Any]:
    return attrs.asdict(case, recurse=False) | {
        "outcome": case.outcome.value,
        "seconds": round(case.seconds, 6),
        "operators": list(case.operators),
        "element_types": list(case.element_types),
    }


def _cases_from_json(items: list[object]) -> Iterator[CaseResult]:
    for index, item in enumerate(items):
        try:
            yield _case_from_json(item)
        except FormatError as error:
            raise FormatError(f"cases[{index}]: {error}") from None


def _case_from_json(item: object) -> CaseResult:
    if not isinstance(item, dict):
        raise FormatError("a case must be an object")
    word = _field(item, "outcome", str)
    try:
        outcome = Outcome(word)
    except ValueError:
        raise FormatError(f"{shortened(word)!r} is not an outcome") from None
    return CaseResult(
        name=_field(item, "name", str),
        outcome=outcome,
        detail=_field(item, "detail", str, ""),
        seconds=_amount(item, "seconds"),
        suite=_field(item, "suite", str, ""),
        location=_field(item, "location", str, ""),
        operators=_items(item, "operators", str),
        element_types=_items(item, "element_types", str),
        opset=_field(item, "opset", int, None),
        repeat=_field(item, "repeat", str, ""),
        known=_field(item, "known", str, None),
        surprise=_field(item, "surprise", str, None),
        subject=_field(item, "subject", str, ""),
        subject_type=_field(item, "subject_type", str, ""),
        ulps=None if item.get("ulps") is None else _amount(item, "ulps", math.inf),
    )


_REQUIRED = object()
_JSON_KINDS = {
    int: "a whole number",
    str: "a string",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


def _field(holder: dict[str, Any], key: str, kind: type, default: object = _REQUIRED) -> Any:
    value = holder.get(key)
    if value is None:
        if default is _REQUIRED:
            raise FormatError(f"{key!r} is missing")
        return default
    if type(value) is not kind:
        raise FormatError(f"{key!r} must be {_JSON_KINDS[kind]}")
    return value


def _items(holder: dict[str, Any], key: str, kind: type) -> tuple[Any, ...]:
    items = tuple(_field(holder, key, list, ()))
    if any(type(item) is not kind for item in items):
        raise FormatError(f"each item of {key!r} must be {_JSON_KINDS[kind]}")
    return items


def _amount(holder: dict[str, Any], key: str, limit: float = 2**64) -> float:
    value = holder.get(key, 0)
    if type(value) not in (int, float) or not 0 <= value < min(limit, sys.float_info.max):
        raise FormatError(f"{key!r} must be a number that is not negative")
    return float(value)
