"""A run: the chosen cases, handed to worker processes and gathered into a report."""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Self

import attrs

from onnxbind._files import StrPath
from onnxbind.conformance._entry import Entry, Facts
from onnxbind.conformance._known import KnownFailures
from onnxbind.conformance._known_files import read_rules
from onnxbind.conformance._pool import Call, Ending, Pool
from onnxbind.conformance._report import CaseResult, Outcome, Report
from onnxbind.conformance._selection import Selection, chosen_entries, chosen_suites, texts
from onnxbind.conformance._settings import Settings, as_flags, thread_count, worker_count
from onnxbind.conformance._versions import report_versions

_OUTPUT_LINES = 10
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def run(
    selection: Selection | None = None,
    settings: Settings | None = None,
    *,
    known_failures: StrPath | Iterable[StrPath] = (),
    on_result: Callable[[CaseResult], None] | None = None,
) -> Report:
    """Run cases in worker processes, as `onnxbind test` does. `on_result` sees each result as it comes."""
    settings = settings or Settings()
    known = KnownFailures(read_rules(path, settings.providers) for path in texts(known_failures))
    with Run(selection or Selection(), settings, known) as running:
        for result in running.results(running.entries()):
            if on_result is not None:
                on_result(result)
        return running.report()


class Run:
    """The workers of a run, and its results so far. A report can be had at any moment."""

    def __init__(self, selection: Selection, settings: Settings, known: KnownFailures) -> None:
        self._selection, self._settings, self._known = selection, settings, known
        self._started = time.monotonic()
        self._results: list[CaseResult | None] = []
        self._shared_facts: dict[Facts, Facts] = {}
        self._flags = list(as_flags(settings))
        self._pool = Pool(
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
        for (position, entry), ending in self._pool.map(self._calls(entries), self._settings.timeout):
            result = self._results[position] = self._known.marked(self._result(entry, ending))
            yield result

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
            stale=() if interrupted else tuple(self._known.stale(chosen_suites(self._selection))),
        )

    def _calls(self, entries: Iterable[Entry]) -> Iterator[tuple[tuple[int, Entry], Call]]:
        for entry in entries:
            self._results.append(None)
            if (reason := self._known.skip_reason(entry)) is not None:
                call = partial(_skip, entry, reason)
            else:
                call = partial(_judge, entry.open, entry.facts is None, self._overrides(entry))
            yield (len(self._results) - 1, entry), call

    def _overrides(self, entry: Entry) -> dict[str, float]:
        """The tolerances from files, where no flag comes before them."""
        bounds = zip(("rtol", "atol"), self._known.tolerance(entry), strict=True)
        return {
            key: bound for key, bound in bounds if bound is not None and getattr(self._settings, key) is None
        }

    def _result(self, entry: Entry, ending: Ending) -> CaseResult:
        if ending.fault:
            outcome = Outcome.TIMEOUT if ending.timed_out else Outcome.CRASHED
            detail, facts = ending.fault, entry.read_facts()
        else:
            outcome, detail, facts = ending.value
        if ending.output and outcome in (Outcome.CRASHED, Outcome.TIMEOUT):
            printed = [f"  {line}" for line in ending.output.splitlines()[-_OUTPUT_LINES:]]
            detail = "\n".join([detail, "its last output:", *printed])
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


# What follows is called in workers, which alone import the runtime.

_worker_settings = Settings()


def _set_up(settings: Settings) -> list[tuple[str, str]]:
    global _worker_settings
    from onnxbind.conformance._judge import identify

    _worker_settings = settings
    return identify(settings)


def _judge(open_case: Call, describe: bool, overrides: dict[str, Any]) -> tuple[Outcome, str, Facts | None]:
    from onnxbind.conformance._judge import judge

    settings = attrs.evolve(_worker_settings, **overrides) if overrides else _worker_settings
    return judge(open_case, settings, describe=describe)


def _skip(entry: Entry, reason: str) -> tuple[Outcome, str, Facts | None]:
    return Outcome.SKIPPED, reason, entry.read_facts()
