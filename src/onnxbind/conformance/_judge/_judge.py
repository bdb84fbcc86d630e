"""Running one case and deciding its outcome. This is the work of a worker process."""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, parser

from onnxbind._text import shortened
from onnxbind.conformance._entry import Facts
from onnxbind.conformance._report import Outcome
from onnxbind.conformance._settings import Settings, provider_choices, thread_count
from onnxbind.errors import FormatError, OnnxBindError, UnsupportedError, ValidationError
from onnxbind.sessions import Session
from onnxbind.sessions._backends import backend_identity
from onnxbind.sessions._errors import BackendDied, MalformedOutputs
from onnxbind.testdata_loader import Case, DataSet
from onnxbind.typeinfo import ElementType, Signature
from onnxbind.values import NamedValues, compare, sample
from onnxbind.values._ort_import import onnxruntime

_BFLOAT16_RTOL = 2**-6  # ONNX's floor for a type whose neighbouring values are further apart than 1e-3.
_SMALLEST_MODEL = '<ir_version: 8, opset_import: ["" : 13]> g (float[1] x) => (float[1] y) { y = Relu(x) }'
_MOST_LINES = 12
_LONGEST_DETAIL = 4000


class _NotApplicable(Exception):
    """There is nothing to compare the backend with."""


def identify(settings: Settings) -> list[tuple[str, str]]:
    """The name and version of the backend, then of the one that it is compared with."""
    specs = [settings.backend, *([settings.against] if settings.against else [])]
    identities = [backend_identity(spec) for spec in specs]
    if identities[0][0] != "onnxruntime":
        if settings.optimization or settings.parallel_executor:
            raise UnsupportedError("--optimization and --parallel-executor are settings of onnxruntime only")
    elif settings.providers:  # A provider that is missing makes the call unusable, and not each case.
        _session(parser.parse_model(_SMALLEST_MODEL), settings).close()
    return identities


def judge(
    open_case: Callable[[], Case], settings: Settings, *, describe: bool = False
) -> tuple[Outcome, str, Facts | None]:
    """The outcome and its detail, and with `describe` the facts of the model."""
    facts, notes = None, list[str]()
    try:
        case = open_case()
        facts = Facts.of_case(case) if describe else None
        notes += case.notes
        outcome, detail = _run(case, settings, notes)
    except (SystemExit, KeyboardInterrupt):
        raise  # The backend asked to end its process.
    except BaseException as error:  # A panic in Rust, for one, is no Exception.
        outcome, detail = _outcome_of(error), _described(error)
    lines = [shortened(detail, _LONGEST_DETAIL), *(f"note: {note}" for note in _capped(notes))]
    return outcome, "\n".join(filter(None, lines)), facts


def disagreements(
    outputs: Mapping[str, Any],
    expected: Mapping[str, Any],
    signature: Signature,
    *,
    rtol: float,
    atol: float,
    bfloat16_rtol: float = 0.0,
) -> list[str]:
    """One line for each way in which `outputs` differ from those `expected`."""
    lines = []
    for name, value in expected.items():
        bound = max(rtol, bfloat16_rtol) if _holds_bfloat16(value) else rtol
        for mismatch in compare(outputs[name], value, signature.outputs[name], rtol=bound, atol=atol):
            lines.append(f"output {name!r}{'' if mismatch.path else ': '}{mismatch}")
    return lines


def _holds_bfloat16(value: object) -> bool:
    if isinstance(value, list | dict):
        return any(map(_holds_bfloat16, value.values() if isinstance(value, dict) else value))
    return (
        isinstance(value, np.ndarray)
        and value.dtype.kind == "V"
        and value.dtype == ElementType.BFLOAT16.dtype
    )


def _outcome_of(error: BaseException) -> Outcome:
    match error:
        case UnsupportedError():
            return Outcome.UNSUPPORTED
        case FormatError() | ValidationError():
            return Outcome.INVALID
        case MalformedOutputs():
            return Outcome.WRONG
        case BackendDied():
            return Outcome.CRASHED
        case _NotApplicable():
            return Outcome.SKIPPED
    return Outcome.ERROR


def _described(error: BaseException) -> str:
    if isinstance(error, OnnxBindError | _NotApplicable):
        text = str(error).strip()
    else:  # Nothing should raise this, so say where it came from.
        text = f"{type(error).__name__}: {error}\n{''.join(traceback.format_tb(error.__traceback__, -3))}"
    return "\n".join([text.rstrip(), *getattr(error, "__notes__", ())])


def _capped(lines: list[str]) -> list[str]:
    extra = len(lines) - _MOST_LINES
    return [*lines[:_MOST_LINES], f"and {extra} more"] if extra > 0 else lines


def _run(case: Case, settings: Settings, notes: list[str]) -> tuple[Outcome, str]:
    rtol = case.rtol if settings.rtol is None else settings.rtol
    atol = case.atol if settings.atol is None else settings.atol
    data_sets = _answered(case, settings, notes) if settings.against else _stored(case, notes)
    # Read one before the backend sees the model, so that a broken case is invalid on every backend.
    data_sets = chain([next(data_sets)], data_sets)
    if settings.session == "training":
        return _run_training(case, settings, rtol, atol)

    floor = _BFLOAT16_RTOL if settings.rtol is None and not case.states_rtol else 0.0
    lines: list[str] = []
    with _session(case.model_path or case.model, settings) as session:
        for data_set in data_sets:
            for run, outputs in enumerate(_runs(session, data_set, settings), 1):
                actual = _clamped(dict(outputs)) if case.post_processing else outputs
                found = disagreements(
                    actual, data_set.outputs, case.signature, rtol=rtol, atol=atol, bfloat16_rtol=floor
                )
                if found:
                    where = f"{data_set.name}, run {run}" if run > 1 else data_set.name
                    lines += [f"{where}: {line}" for line in found]
                    break
    return (Outcome.WRONG if lines else Outcome.PASSED), "\n".join(_capped(lines))


def _run_training(case: Case, settings: Settings, rtol: float, atol: float) -> tuple[Outcome, str]:
    from onnxbind.conformance._gradient_check import run_training_case

    providers, threads = provider_choices(settings), thread_count(settings)
    return run_training_case(
        case, backend=settings.backend, providers=providers, threads=threads, rtol=rtol, atol=atol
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


def _answered(case: Case, settings: Settings, notes: list[str]) -> Iterator[DataSet]:
    """The case's inputs, or sampled ones, with what the other backend makes of them."""
    if not case.signature.outputs:
        raise FormatError("the model has no output, so there is nothing to compare")
    questions = list(_read(case, notes)) or list(_sampled(case.signature, settings))
    # If the process dies, the last of these lines tells which backend was at work.
    sys.stderr.write(f"running {settings.against} for the expected values\n")
    try:
        with Session(
            case.model_path or case.model,
            backend=settings.against,
            threads=thread_count(settings),
            dims="ignore",
        ) as oracle:
            answered = [DataSet(each.inputs, oracle.run(each.inputs), name=each.name) for each in questions]
    except (FormatError, ValidationError):
        raise
    except OnnxBindError as error:
        raise _NotApplicable(f"{settings.against} gives nothing to compare with: {error}") from None
    sys.stderr.write("running the backend under test\n")
    yield from answered


def _sampled(signature: Signature, settings: Settings) -> Iterator[DataSet]:
    for seed in range(settings.seed, settings.seed + settings.samples):
        yield DataSet(sample(signature, seed=seed, dims=settings.dims), NamedValues(), name=f"seed {seed}")


def _session(model: Path | ModelProto, settings: Settings) -> Session:
    return Session(
        model,
        backend=settings.backend,
        providers=provider_choices(settings),
        threads=thread_count(settings),
        options=_onnxruntime_options(settings),
        dims="ignore",
    )


def _onnxruntime_options(settings: Settings) -> Any:
    if not (settings.optimization or settings.parallel_executor):
        return None
    ort = onnxruntime()
    options = ort.SessionOptions()
    level = (
        "DISABLE_ALL" if settings.optimization == "disable" else f"ENABLE_{settings.optimization or 'all'}"
    )
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_{level.upper()}")
    if settings.parallel_executor:
        options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    return options


def _runs(session: Session, data_set: DataSet, settings: Settings) -> Iterator[NamedValues]:
    """The outputs of each run: `repeat` rounds of `concurrent` runs that start together."""
    try:
        if settings.concurrent == 1:
            for _ in range(settings.repeat):
                yield session.run(data_set.inputs)
            return
        session._let_calls_overlap()
        together = threading.Barrier(settings.concurrent)

        def run(_: int) -> NamedValues:
            together.wait()
            return session.run(data_set.inputs)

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
