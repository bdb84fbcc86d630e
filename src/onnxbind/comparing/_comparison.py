"""`compare_models`: from its arguments to the result."""

import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from onnxbind._util import StrPath, listed, refuse_overwriting
from onnxbind.comparing._boundary import Boundary
from onnxbind.comparing._locate import Evidence, Progress, find_cause
from onnxbind.comparing._measure import Tolerance
from onnxbind.comparing._results import Comparison
from onnxbind.comparing._sides import Setup, Side
from onnxbind.comparing._whole_run import WholeRun
from onnxbind.errors import Problem, ValidationError
from onnxbind.graphs import ModelSource, checked_source
from onnxbind.tables import CsvChoices
from onnxbind.testdata_loader import MODEL_FILE, read_call
from onnxbind.values import FeedChecker
from onnxbind.workers import Values


def compare_models(
    a: ModelSource,
    b: ModelSource | None = None,
    *,
    backend: str | None = None,
    against: str | None = None,
    providers: Sequence[str] = (),
    against_providers: Sequence[str] = (),
    optimization: str | None = None,
    against_optimization: str | None = None,
    inputs: Any = None,
    encoding: str | None = None,
    dims: Mapping[str, int] | None = None,
    samples: int | None = None,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
    locate: bool = False,
    save: StrPath | None = None,
    timeout: float | None = 300.0,
    progress: Progress | None = None,
) -> Comparison:
    """Run two sides on the same inputs, and say whether they agree. A is tested, and B is trusted.

    Args:
        a: The tested model, as a path, bytes or a `ModelProto`.
        b: The trusted model. Without one, both sides run `a`.
        backend: The backend of A, by name. `against` is that of B. Both default to onnxruntime.
        providers: The providers of A, each `"NAME"` or `"NAME:key=value"`. `against_providers` are B's.
        optimization: `"disable"`, `"basic"`, `"extended"` or `"all"`. `against_optimization` is B's.
        inputs: One call, as `Session.run` takes it or as the path of a file that `onnxbind run` takes.
        encoding: The encoding of that file, if it is text that is not UTF-8, UTF-16 or UTF-32.
        dims: The sizes of named dimensions in the calls that are made up when there are no `inputs`.
        samples: How many calls are made up; by default 8, or more of a model that takes one row at a time.
        seed: Chooses those calls.
        rtol: With `atol`, the tolerance in place of the one that rounding explains. One left out is 0.
        locate: Whether to look for the first node at fault.
        save: A folder for the smallest test case that shows the fault. It implies `locate`.
        timeout: The seconds that a side may take to load a model, and for each call.
        progress: Called with a line of text at each step of the search.
    """
    stated = _stated_tolerance(rtol, atol)
    if samples is not None:
        _require_at_least("samples", samples, 1)
    _require_at_least("seed", seed, 0)
    if inputs is not None and dims:
        raise ValidationError(Problem("dims", "none, as the inputs are given", listed(dims)))
    if save is not None:
        files = [each for each in (a, b) if isinstance(each, str | os.PathLike)]
        refuse_overwriting([Path(save, MODEL_FILE)], files)
    a = checked_source(a)
    b = a if b is None else checked_source(b)
    setup_a = Setup(backend, _words(providers), optimization)
    setup_b = Setup(against, _words(against_providers), against_optimization)
    with (
        tempfile.TemporaryDirectory(prefix="onnxbind-", ignore_cleanup_errors=True) as scratch,
        Side("a", a, setup_a, timeout, Path(scratch)) as tested,
        Side("b", b, setup_b, timeout, Path(scratch)) as trusted,
    ):
        boundary = Boundary(tested.signature, trusted.signature)
        whole = WholeRun(tested, trusted, boundary, stated)
        try:
            if inputs is None:
                result, evidence = whole.on_made_up_calls(dims or {}, samples, seed)
            else:
                result, evidence = whole.on_given_call(_given_call(boundary, inputs, encoding))
        except ValidationError as error:
            if not boundary.losses:
                raise
            return whole.difference(f"no outputs were compared: {error}")
        if (locate or save is not None) and (result.outputs or evidence.failing):
            return _located(result, evidence, save, progress or (lambda _: None))
        return result


def _located(result: Comparison, evidence: Evidence, save: StrPath | None, progress: Progress) -> Comparison:
    search = find_cause(evidence, progress)
    notes = (*result.notes, *search.notes)
    result = attrs.evolve(result, layers=search.layers, notes=notes, loads=evidence.a.loads)
    if search.finding is None:
        return result
    result = attrs.evolve(result, cause=search.finding.cause)
    if search.finding.cause.kind == "wrong":
        result = attrs.evolve(result, verdict="different", doubts=())
    if save is not None:
        search.finding.save(save)
        result = attrs.evolve(result, saved=Path(save))
    return result


def _words(providers: Sequence[str]) -> tuple[str, ...]:
    return (providers,) if isinstance(providers, str) else tuple(providers)


def _require_at_least(name: str, number: float, least: int) -> None:
    if not least <= number < math.inf:
        raise ValidationError(Problem(name, f"a finite number of at least {least}", repr(number)))


def _stated_tolerance(rtol: float | None, atol: float | None) -> Tolerance | None:
    if rtol is None and atol is None:
        return None
    tolerance = Tolerance(rtol or 0.0, atol or 0.0)
    _require_at_least("rtol", tolerance.rtol, 0)
    _require_at_least("atol", tolerance.atol, 0)
    return tolerance


def _given_call(boundary: Boundary, inputs: Any, encoding: str | None) -> Values:
    """A category that B does not know is left to the sides, one of which may well refuse it."""
    constraints = attrs.evolve(boundary.signature.constraints, categories={}, lenient=frozenset())
    signature = attrs.evolve(boundary.signature, constraints=constraints)
    if isinstance(inputs, str | os.PathLike):
        choices = CsvChoices(encoding)
        return read_call(
            Path(inputs), signature, boundary.notes.append, dims="ignore", choices=choices
        ).values
    return FeedChecker(signature, dims="ignore", strict=False).check(inputs).values
