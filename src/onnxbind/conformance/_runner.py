"""A run: the chosen cases, handed to worker processes and gathered into a report."""

import importlib
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Self

import attrs

from onnxbind._util import StrPath
from onnxbind.conformance._entry import Entry, Facts
from onnxbind.conformance._known import KnownFailures, open_known_failures
from onnxbind.conformance._reports import CaseResult, Outcome, Report
from onnxbind.conformance._selection import Selection, chosen_entries, chosen_suites, fit_settings
from onnxbind.conformance._settings import Settings, as_flags, recorded_settings, thread_count, worker_count
from onnxbind.conformance._versions import report_versions
from onnxbind.errors import OnnxBindError
from onnxbind.workers import Ending, Pool, Task

_OUTPUT_LINES = 10
_STACK_LINES = 8
# In the stack of a crash, it shows that the judge was asking again to see whether a result is stale.
_SECOND_RUN_FRAME = " in is_stale\n"
_Key = tuple[int, Entry]
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def run(
    selection: Selection | None = None,
    settings: Settings | None = None,
    *,
    known_failures: StrPath | Iterable[StrPath] = (),
    update_known_failures: bool = False,
    on_result: Callable[[CaseResult], None] | None = None,
) -> Report:
    """Run cases in worker processes, as `onnxbind test` does. `on_result` sees each result as it comes.

    `update_known_failures` makes the first TOML file of `known_failures` agree with this run, and the
    report is then as that file marks it.
    """
    selection = selection or Selection()
    settings = settings or Settings()
    known, editor = open_known_failures(known_failures, settings.providers, update=update_known_failures)
    with SuiteRun(selection, settings, known) as running:
        for result in running.results(running.entries()):
            if on_result is not None:
                on_result(result)
        report = running.report()
    if editor is not None:
        report, _ = editor.update(known, report, chosen_suites(selection))
    return report


class SuiteRun:
    """The workers of a run, and its results so far. A report can be had at any moment.

    With a `debugger`, cases run in this process, and it is called with each exception of the backend.
    """

    def __init__(
        self,
        selection: Selection,
        settings: Settings,
        known: KnownFailures,
        debugger: Callable[[BaseException], None] | None = None,
    ) -> None:
        self._debugger = debugger
        self._selection, self._settings, self._known = selection, settings, known
        self._started = time.monotonic()
        self._results: list[CaseResult | None] = []
        self._shared_facts: dict[Facts, Facts] = {}
        self._flags = list(as_flags(settings))
        for name, value in fit_settings(selection).items():
            if value:
                self._flags += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
        self._pool = self._new_pool()

    def _new_pool(self) -> Pool[list[tuple[str, str]]]:
        settings = self._settings
        return Pool(
            partial(_set_up, settings),
            size=worker_count(settings),
            environment=dict.fromkeys(_THREAD_VARIABLES, str(thread_count(settings))),
            capture=not settings.show_output,
        )

    def __enter__(self) -> Self:
        self._pool.start()  # It loads the runtime while the cases are listed.
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()

    def entries(self) -> Iterator[Entry]:
        return chosen_entries(self._selection, self._known.count)

    def results(self, entries: Iterable[Entry]) -> Iterator[CaseResult]:
        """Run the cases, and yield each result as it comes."""
        calls = self._calls(entries)
        endings = self._in_process(calls) if self._debugger else self._pool.map(calls, self._settings.timeout)
        for (position, entry), ending in endings:
            if ending.fault and not ending.timed_out and ending.previous is not None:
                ending = self._alone(entry, ending)
            if ending.fault and _SECOND_RUN_FRAME in ending.output:
                ending = ending._replace(fault=f"{ending.fault} in a second run, after the first had passed")
            result = self._results[position] = self._known.marked(self._result(entry, ending))
            yield result

    def _in_process(self, calls: Iterable[tuple[_Key, Task]]) -> Iterator[tuple[_Key, Ending]]:
        sys.path.append(os.getcwd())  # As in a worker, a backend may be a module of the user's project.
        _set_up(self._settings, self._debugger)
        for key, call in calls:
            started = time.monotonic()
            yield key, Ending(call(), seconds=time.monotonic() - started)

    def _alone(self, entry: Entry, crash: Ending) -> Ending:
        """The case again in a fresh worker, since an earlier one may have damaged the memory."""
        with self._new_pool() as pool:
            ending = pool.call(self._call(entry), self._settings.timeout)
        if ending.fault:
            return ending
        outcome, detail, *rest = ending.value
        note = (
            f"note: this is its result alone; after {crash.previous[1].name} and earlier cases, {crash.fault}"
        )
        return ending._replace(value=(outcome, f"{detail}\n{note}".lstrip(), *rest))

    def report(self, *, interrupted: bool = False) -> Report:
        identities = self._pool.greeting if interrupted else self._pool.wait_until_started()
        (name, version), *others = identities or [(self._settings.backend or "unknown", "")]
        versions = report_versions()
        if others:
            versions["against"] = " ".join(others[0]).strip()
        return Report(
            backend=name,
            backend_version=version,
            cases=tuple(filter(None, self._results)),
            versions=versions,
            session=self._settings.session,
            shard=self._selection.shard,
            interrupted=interrupted,
            seconds=time.monotonic() - self._started,
            settings=recorded_settings(self._settings) | fit_settings(self._selection),
            stale=() if interrupted else tuple(self._known.stale(chosen_suites(self._selection))),
        )

    def _calls(self, entries: Iterable[Entry]) -> Iterator[tuple[_Key, Task]]:
        for entry in entries:
            self._results.append(None)
            yield (len(self._results) - 1, entry), self._call(entry)

    def _call(self, entry: Entry) -> Task:
        if (reason := self._known.skip_reason(entry)) is not None:
            return partial(_skip, entry, reason)
        return partial(_judge, entry.open, entry.facts is None, self._overrides(entry))

    def _overrides(self, entry: Entry) -> dict[str, float]:
        """The tolerances from files, where no flag comes before them."""
        bounds = zip(("rtol", "atol"), self._known.tolerance(entry), strict=True)
        return {
            key: bound for key, bound in bounds if bound is not None and getattr(self._settings, key) is None
        }

    def _result(self, entry: Entry, ending: Ending) -> CaseResult:
        if ending.fault:
            outcome = Outcome.TIMEOUT if ending.timed_out else Outcome.CRASHED
            detail, facts, ulps = ending.fault, entry.read_facts(), None
        else:
            outcome, detail, facts, ulps = ending.value
        if ending.output and outcome in (Outcome.CRASHED, Outcome.TIMEOUT):
            detail = "\n".join([detail, *_last_words(ending.output)])
        if ending.fault and self._settings.explain:
            from onnxbind.conformance._judge import explain_inputs

            with suppress(OnnxBindError, OSError):
                detail = "\n".join([detail, *explain_inputs(entry.open())])
        facts = facts or entry.facts or Facts()
        facts = self._shared_facts.setdefault(facts, facts)
        return CaseResult(
            name=entry.name,
            outcome=outcome,
            detail=sys.intern(detail),
            seconds=ending.seconds,
            suite=entry.suite,
            location=entry.location,
            operators=facts.operators,
            element_types=facts.element_types,
            opset=facts.opset,
            subject=facts.subject,
            subject_type=facts.subject_type,
            ulps=ulps,
            repeat="" if outcome is Outcome.PASSED else self._repeat_command(entry),
        )

    def _repeat_command(self, entry: Entry) -> str:
        if entry.suite:
            source = ["--suite", entry.suite]
        else:
            source = [os.path.join(os.curdir, entry.path) if entry.path.startswith("-") else entry.path]
        words = ["onnxbind", "test", *source, "--case", entry.name, *self._flags]
        for key, bound in self._overrides(entry).items():
            words += [f"--{key}", str(bound)]
        if self._selection.mapping is not None:
            words += ["--mapping", os.fspath(self._selection.mapping)]
        return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def _last_words(output: str) -> Iterator[str]:
    """What a lost worker printed, and the Python stack that faulthandler added."""
    printed, _, report = output.partition("Fatal Python error:")
    frames = [line for line in report.splitlines() if line.startswith("  File ")]
    if printed.strip():
        yield "its last output:"
        yield from (f"  {line}" for line in printed.strip().splitlines()[-_OUTPUT_LINES:])
    if frames:
        yield "its stack, innermost first:"
        yield from frames[:_STACK_LINES]


# What follows is called in workers, which alone import the runtime.

_Judged = tuple[Outcome, str, Facts | None, float | None]
_TIGHT_TIMEOUT = 30  # Seconds.
_worker_settings = Settings()
_on_exception: Callable[[BaseException], None] | None = None


def _set_up(
    settings: Settings, debugger: Callable[[BaseException], None] | None = None
) -> list[tuple[str, str]]:
    global _worker_settings, _on_exception
    from onnxbind.conformance._judge import identify_backends

    _worker_settings, _on_exception = settings, debugger
    if settings.timeout is not None and settings.timeout < _TIGHT_TIMEOUT:
        importlib.import_module("onnx")  # A case that needs it would spend its own time on that.
    return identify_backends(settings)


def _judge(open_case: Task, describe: bool, overrides: dict[str, Any]) -> _Judged:
    from onnxbind.conformance._judge import judge

    settings = attrs.evolve(_worker_settings, **overrides) if overrides else _worker_settings
    # A plain tuple: to unpickle its class, the command would have to import the runtime too.
    outcome, detail, facts, ulps = judge(open_case, settings, describe=describe, on_exception=_on_exception)
    return outcome, detail, facts, ulps


def _skip(entry: Entry, reason: str) -> _Judged:
    return Outcome.SKIPPED, reason, entry.read_facts(), None
