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
from onnxbind.comparing._whole_run import BothFail, WholeRun
from onnxbind.errors import Problem, ValidationError
from onnxbind.graphs import ModelSource, checked_source, load_model
from onnxbind.tables import CsvChoices
from onnxbind.testdata_loader import MODEL_FILE, read_call
from onnxbind.values import FeedChecker, sample
from onnxbind.workers import Sizes, Space, Trials, Values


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
    samples: int = 3,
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
        dims: The sizes of named dimensions in the calls that are sampled when there are no `inputs`.
        samples: How many calls are sampled. `seed` chooses them.
        rtol: With `atol`, the tolerance in place of the one that rounding explains. One left out is 0.
        locate: Whether to look for the first node at fault.
        save: A folder for the smallest test case that shows the fault. It implies `locate`.
        timeout: The seconds that a side may take to load a model, and for each call.
        progress: Called with a line of text at each step of the search.
    """
    stated = _stated_tolerance(rtol, atol)
    _require_at_least("samples", samples, 1)
    _require_at_least("seed", seed, 0)
    if save is not None:
        files = [each for each in (a, b) if isinstance(each, str | os.PathLike)]
        refuse_overwriting([Path(save, MODEL_FILE)], files)
    a = checked_source(a)
    b = a if b is None else checked_source(b)
    setup_a = Setup(backend, _words(providers), optimization)
    setup_b = Setup(against, _words(against_providers), against_optimization)
    seeds = range(seed, seed + samples)
    with (
        tempfile.TemporaryDirectory(prefix="onnxbind-", ignore_cleanup_errors=True) as scratch,
        Side("a", a, setup_a, timeout, Path(scratch)) as tested,
        Side("b", b, setup_b, timeout, Path(scratch)) as trusted,
    ):
        boundary = Boundary(tested.signature, trusted.signature)
        whole = WholeRun(tested, trusted, boundary, stated)
        try:
            result, evidence = whole.compare(_calls(boundary, inputs, encoding, dims or {}, seeds))
        except BothFail:
            calls = _calls_that_work(trusted, boundary, dims or {}, seeds) if inputs is None else []
            if not calls:
                raise
            result, evidence = whole.compare(calls)
        if locate or save is not None:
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
        result = attrs.evolve(result, verdict="different")
    if save is not None:
        search.finding.save(save)
        result = attrs.evolve(result, saved=Path(save))
    return result


def _calls_that_work(trusted: Side, boundary: Boundary, dims: Sizes, seeds: range) -> Sequence[Values]:
    """Made-up calls for a model that does not take every size that it declares. Empty if none is found."""
    if trusted.load(trusted.path, timeout=trusted.timeout).failure:
        return []
    space = Space(boundary.signature)
    trials = Trials(space, lambda call: trusted.probe(boundary.feeds("b", call)))
    base = trials.first_working(load_model(trusted.path, external_data=False).graph, dims)
    return [space.feeds(base.sizes, seed) for seed in seeds] if base.works else []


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


def _calls(
    boundary: Boundary, inputs: Any, encoding: str | None, dims: Sizes, seeds: range
) -> Sequence[Values]:
    signature = boundary.signature
    if inputs is None:
        return [sample(signature, seed=seed, dims=dims) for seed in seeds]
    if dims:
        raise ValidationError(Problem("dims", "none, as the inputs are given", listed(dims)))
    if isinstance(inputs, str | os.PathLike):
        choices = CsvChoices(encoding)
        return [
            read_call(Path(inputs), signature, boundary.notes.append, dims="ignore", choices=choices).values
        ]
    return [FeedChecker(signature, dims="ignore", strict=False).check(inputs).values]
