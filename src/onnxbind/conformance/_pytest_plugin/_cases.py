"""What the pytest plugin does once it meets a marked test."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import pytest

from onnxbind._util import printable
from onnxbind.conformance._entry import Entry
from onnxbind.conformance._known import KnownFailures, read_rules
from onnxbind.conformance._reports import CaseResult, Outcome
from onnxbind.conformance._runner import SuiteRun
from onnxbind.conformance._selection import Selection, chosen_entries, chosen_suites, texts
from onnxbind.conformance._settings import Settings
from onnxbind.errors import OnnxBindError

if TYPE_CHECKING:
    from onnxbind.testdata_loader import Case


class KnownFailure(AssertionError):
    """The case failed as its entry says. Any other failure is not an expected one."""


@attrs.frozen(eq=False)
class _Plan:
    selection: Selection
    settings: Settings
    known: KnownFailures


class Workers(ExitStack):
    """A worker process for each marked test, started by the first case that needs it."""

    def __init__(self) -> None:
        super().__init__()
        self._runs: dict[_Plan, SuiteRun] = {}

    def result(self, plan: _Plan, entry: Entry) -> CaseResult:
        if plan not in self._runs:
            self._runs[plan] = self.enter_context(SuiteRun(plan.selection, plan.settings, plan.known))
        try:
            [result] = self._runs[plan].results([entry])
        except BaseException:  # The worker may be busy still, as when pytest-timeout interrupts a test.
            self._runs.pop(plan).__exit__()
            raise
        return result


@attrs.frozen
class OnnxCase:
    """What a marked test is given as `onnx_case`."""

    name: str
    _entry: Entry = attrs.field(repr=False)
    _plan: _Plan = attrs.field(repr=False)
    _workers: Workers = attrs.field(repr=False)

    def load(self) -> "Case":
        """The case itself, for a test that runs it in its own way."""
        return self._entry.open()

    def check(self) -> None:
        """Run the case in a worker process. Fail the test if it fails; skip the test if it is unsupported."""
        __tracebackhide__ = True
        result = self._workers.result(self._plan, self._entry)
        message = printable(f"{result.outcome}: {result.detail}", keep_lines=True)
        if result.is_finding:
            pytest.fail(f"{message}\nrepeat: {printable(result.repeat)}", pytrace=False)
        if result.outcome.is_failure:
            raise KnownFailure(message)
        if result.outcome is not Outcome.PASSED:
            pytest.skip(message.partition("\n")[0])


def parametrize(metafunc: pytest.Metafunc, marker: pytest.Mark) -> None:
    try:
        if marker.args or "onnx_case" not in metafunc.fixturenames:
            raise TypeError("the marker takes keyword arguments only, and the test must take onnx_case")
        plan = _plan(dict(marker.kwargs), metafunc)
        entries = list(chosen_entries(plan.selection, plan.known.count))
        if not entries:
            raise ValueError("no case matches")
    except (OnnxBindError, OSError, TypeError, ValueError) as error:
        raise pytest.Collector.CollectError(f"{metafunc.function.__name__}: onnx_cases: {error}") from None
    for pattern in plan.known.stale(chosen_suites(plan.selection)):
        metafunc.definition.warn(pytest.PytestWarning(f"stale known failure: {pattern!r} matches no case"))
    metafunc.parametrize("onnx_case", [_parameter(plan, entry) for entry in entries], indirect=True)


def _plan(arguments: dict[str, Any], metafunc: pytest.Metafunc) -> _Plan:
    def beside_test(key: str) -> list[Path]:
        return [metafunc.definition.path.parent / path for path in texts(arguments.pop(key, None) or ())]

    files, paths, mapping = beside_test("known_failures"), beside_test("paths"), beside_test("mapping")
    filters = {name: arguments.pop(name) for name in attrs.fields_dict(Selection) if name in arguments}
    if backend := metafunc.config.getoption("--onnx-backend"):
        arguments["backend"] = backend
    # One worker runs at a time here, but pytest-xdist starts several of us, and they share the cores.
    arguments.setdefault("jobs", int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
    settings = Settings(**arguments)
    known = KnownFailures(read_rules(file, settings.providers) for file in files)
    return _Plan(Selection(paths=paths, mapping=next(iter(mapping), None), **filters), settings, known)


def _parameter(plan: _Plan, entry: Entry) -> object:
    marks = []
    rules = plan.known.expected(entry)
    outcomes = {outcome for rule in rules for outcome in rule.outcomes}
    if (reason := plan.known.skip_reason(entry)) is not None:
        marks.append(pytest.mark.skip(reason=printable(reason)))
    elif outcomes - {Outcome.PASSED}:
        strict = Outcome.PASSED not in outcomes
        marks.append(pytest.mark.xfail(reason=printable(rules[0].reason), raises=KnownFailure, strict=strict))
    return pytest.param((entry, plan), id=printable(entry.location or entry.name), marks=marks)
