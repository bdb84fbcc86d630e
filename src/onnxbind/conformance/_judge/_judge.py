"""From a case to its outcome."""

import contextlib
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

import onnxbind
from onnxbind._util import capped, shortened
from onnxbind.conformance._entry import Facts, model_without_weights
from onnxbind.conformance._judge._conduct import is_stale, written_inputs
from onnxbind.conformance._judge._expected import NotApplicable, Standard, answered, is_fault_of_case
from onnxbind.conformance._judge._explain import explanation, worst_ulps
from onnxbind.conformance._reports import Outcome
from onnxbind.conformance._settings import Settings, thread_count
from onnxbind.errors import FormatError, OnnxBindError, UnsupportedError
from onnxbind.graphs import ModelSource
from onnxbind.sessions import (
    BackendDied,
    EngineSettings,
    MalformedOutputs,
    Session,
    checked_settings,
    engines_of,
    open_for_judging,
)
from onnxbind.testdata_loader import Case, DataSet
from onnxbind.values import NamedValues, clone
from onnxbind.workers import identify, provider_choices

_MOST_LINES = 12
_LONGEST_DETAIL = 6000
_MOST_FRAMES = 8
_OWN_FOLDER = os.path.dirname(onnxbind.__file__)
_LONGEST_REPEATED = 5.0  # Seconds. A longer call is not made again to see whether its answer is stale.
_STALE = "the backend gave a stale result: the same again for other inputs, unlike a new session"


class CaseJudgment(NamedTuple):
    """`ulps` is the worst error of a float output, in units in the last place."""

    outcome: Outcome
    detail: str
    facts: Facts | None = None
    ulps: float | None = None


def judge(
    open_case: Callable[[], Case],
    settings: Settings,
    *,
    describe: bool = False,
    on_exception: Callable[[BaseException], None] | None = None,
) -> CaseJudgment:
    """With `describe`, it has the facts of the model. `on_exception` sees what the backend raised."""
    facts, notes, case = None, list[str](), None
    try:
        case = open_case()
        facts = Facts.of_case(case) if describe else None
        notes += case.notes
        result = _run(case, settings, notes)
    except (SystemExit, KeyboardInterrupt):
        raise  # The backend asked to end its process.
    except BaseException as error:  # A panic in Rust, for one, is no Exception.
        result = CaseJudgment(_outcome_of(error), _described(error))
        if result.outcome is Outcome.ERROR and on_exception is not None:
            on_exception(_root_cause(error))
        if result.outcome is Outcome.ERROR and settings.explain and case is not None:
            result = result._replace(detail="\n".join([result.detail, *explain_inputs(case)]))
    notes = [f"note: {note}" for note in capped(notes, _MOST_LINES)]
    detail = "\n".join(filter(None, [shortened(result.detail, _LONGEST_DETAIL), *notes]))
    return result._replace(detail=detail, facts=facts)


def explain_inputs(case: Case) -> list[str]:
    """The nodes and the inputs of a case that gave no outputs."""
    inputs = case.data_sets[0].inputs if case.data_sets else {}
    return list(explanation(model_without_weights(case), inputs, ({}, {}), (0, 0)))


def _outcome_of(error: BaseException) -> Outcome:
    if is_fault_of_case(error):
        return Outcome.INVALID
    match error:
        case UnsupportedError():
            return Outcome.UNSUPPORTED
        case MalformedOutputs():
            return Outcome.WRONG
        case BackendDied():
            return Outcome.CRASHED
        case NotApplicable():
            return Outcome.SKIPPED
    return Outcome.ERROR


def _root_cause(error: BaseException) -> BaseException:
    while isinstance(error, OnnxBindError) and error.__cause__ is not None:
        error = error.__cause__
    return error


def _described(error: BaseException) -> str:
    is_ours = isinstance(error, OnnxBindError | NotApplicable)
    lines = [str(error).strip() if is_ours else f"{type(error).__name__}: {error}".rstrip()]
    lines += getattr(error, "__notes__", ())
    frames = traceback.extract_tb(_root_cause(error).__traceback__)
    if is_ours:  # Only the backend's own frames say anything.
        frames[:] = [
            each for each in frames if not each.filename.startswith((_OWN_FOLDER, contextlib.__file__))
        ]
    if frames and _outcome_of(error) is Outcome.ERROR:
        lines += ["traceback:", "".join(traceback.format_list(frames[-_MOST_FRAMES:])).rstrip()]
    return "\n".join(lines)


def _run(case: Case, settings: Settings, notes: list[str]) -> CaseJudgment:
    if settings.against:
        data_sets = answered(case, list(_read(case, notes)), settings)
    else:
        data_sets = _stored(case, notes)
    # Read one before the backend sees the model, so that a broken case is invalid on every backend.
    data_sets = chain([next(data_sets)], data_sets)
    standard = Standard(case, settings)
    if settings.session == "training":
        return CaseJudgment(*_run_training(case, settings, standard))
    reopen = partial(open_session, case.model_path or case.model, settings)
    lines: list[str] = []
    explained: list[str] = []
    ulps = []
    with reopen() as session:
        for data_set in data_sets:
            started = time.monotonic()
            for run, (given, outputs) in enumerate(_runs(session, data_set, settings), 1):
                actual = _clamped(dict(outputs)) if case.post_processing else outputs
                ulps.append(worst_ulps(actual, data_set.outputs))
                found, tolerance = standard.faults(actual, data_set)
                found += written_inputs(given, data_set.inputs)
                if not found:
                    continue
                where = f"{data_set.name}, run {run}" if run > 1 else data_set.name
                lines += [f"{where}: {line}" for line in found]
                if settings.explain and not explained:
                    pair = actual, data_set.outputs
                    explained += explanation(model_without_weights(case), data_set.inputs, pair, tolerance)
                break
        is_quick = time.monotonic() - started < _LONGEST_REPEATED
        if not lines and is_quick and is_stale(session, reopen, data_set.inputs, outputs):
            lines.append(_STALE)
    worst = max((each for each in ulps if each is not None), default=None)
    detail = "\n".join([*capped(lines, _MOST_LINES), *explained])
    return CaseJudgment(Outcome.WRONG if lines else Outcome.PASSED, detail, ulps=worst)


def _run_training(case: Case, settings: Settings, standard: Standard) -> tuple[Outcome, str]:
    from onnxbind.conformance._gradients import run_training_case

    return run_training_case(
        case,
        backend=settings.backend,
        providers=provider_choices(settings.providers) or None,
        threads=thread_count(settings),
        rtol=standard.rtol,
        atol=standard.atol,
        bfloat16_rtol=standard.bfloat16_rtol,
    )


def _read(case: Case, notes: list[str]) -> Iterator[DataSet]:
    for data_set in case.data_sets:
        notes += data_set.notes
        yield data_set


def _stored(case: Case, notes: list[str]) -> Iterator[DataSet]:
    remedy = "so there is nothing to compare; --against BACKEND compares with another backend"
    if not case.data_sets:
        raise FormatError(f"the case has no data set, {remedy}")
    for data_set in _read(case, notes):
        if not data_set.outputs:
            raise FormatError(f"{data_set.name} has no expected output, {remedy}")
        yield data_set


def _runs(session: Session, data_set: DataSet, settings: Settings) -> Iterator[tuple[Any, NamedValues]]:
    """Each run's own copy of the inputs, and its outputs: `repeat` rounds of `concurrent` runs."""
    try:
        if settings.concurrent == 1:
            for _ in range(settings.repeat):
                given = clone(dict(data_set.inputs))
                yield given, session.run(given)
            return
        engines_of(session).loaded()[1].let_calls_overlap()
        together = threading.Barrier(settings.concurrent)

        def run(_: int) -> tuple[Any, NamedValues]:
            given = clone(dict(data_set.inputs))
            together.wait()
            return given, session.run(given)

        with ThreadPoolExecutor(settings.concurrent) as threads:
            for _ in range(settings.repeat):
                yield from threads.map(run, range(settings.concurrent))
    except OnnxBindError as error:
        error.add_note(f"in {data_set.name}")
        raise


def _clamped(value: Any) -> Any:
    """What `post_processing: true` in a config.txt asks for: floats limited to the range of a pixel."""
    if isinstance(value, dict):
        return {key: _clamped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_clamped(item) for item in value]
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        return np.asarray(np.clip(value, 0, 255))
    return value


def identify_backends(settings: Settings) -> list[tuple[str, str]]:
    """The name and version of the backend, then of the one that it is compared with.

    It raises for a missing provider or library, which makes the whole run unusable and not each case.
    """
    identities = [identify(settings.backend, _engine_settings(settings))]
    if settings.against:
        identities.append(identify(settings.against, EngineSettings()))
    return identities


def open_session(model: ModelSource, settings: Settings) -> Session:
    return open_for_judging(model, settings.backend, _engine_settings(settings))


def _engine_settings(settings: Settings) -> EngineSettings:
    return checked_settings(
        providers=provider_choices(settings.providers),
        threads=thread_count(settings),
        optimization=settings.optimization,
        parallel_executor=settings.parallel_executor,
        custom_ops=settings.custom_ops,
    )
