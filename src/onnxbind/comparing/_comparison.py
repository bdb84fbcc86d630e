"""`compare_models`: from its arguments to the result."""

import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import attrs

from onnxbind._util import StrPath, listed, refuse_overwriting
from onnxbind.auditing import calls_that_work
from onnxbind.comparing._boundary import Boundary
from onnxbind.comparing._locate import Progress, find_cause
from onnxbind.comparing._measure import (
    Tolerance,
)
from onnxbind.comparing._results import Comparison
from onnxbind.comparing._sides import Side, Values
from onnxbind.comparing._whole_run import BothFail, WholeRun
from onnxbind.conformance._settings import Settings
from onnxbind.errors import Problem, ValidationError
from onnxbind.graphs import ModelSource
from onnxbind.testdata_loader import MODEL_FILE, read_call
from onnxbind.values import FeedChecker, sample
from onnxbind.workers._session import Probe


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
        dims: The sizes of named dimensions in the calls that are sampled when there are no `inputs`.
        samples: How many calls are sampled. `seed` chooses them.
        rtol: With `atol`, the tolerance in place of the one that rounding explains. One left out is 0.
        locate: Whether to look for the first node at fault.
        save: A folder for the smallest test case that shows the fault. It implies `locate`.
        timeout: The seconds that a side may take to load a model and make the calls.
        progress: Called with a line of text at each step of the search.
    """
    stated = _stated_tolerance(rtol, atol)
    if save is not None:
        refuse_overwriting(
            [Path(save, MODEL_FILE)], [each for each in (a, b) if isinstance(each, str | Path)]
        )
    shared = Settings(jobs=2, timeout=timeout, samples=samples, seed=seed, dims=dims or {})
    for_a = attrs.evolve(shared, backend=backend, providers=_words(providers), optimization=optimization)
    for_b = attrs.evolve(
        shared, backend=against, providers=_words(against_providers), optimization=against_optimization
    )
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="onnxbind-")))
        tested = stack.enter_context(closing(Side("a", a, for_a, scratch)))
        trusted = stack.enter_context(closing(Side("b", a if b is None else b, for_b, scratch)))
        boundary = Boundary(tested.signature, trusted.signature)
        calls = _calls(boundary, inputs, shared)
        whole = WholeRun(tested, trusted, boundary, stated)
        try:
            result, evidence = whole.compare(calls)
        except BothFail:
            calls = _other_samples(trusted, boundary) if inputs is None else []
            if not calls:
                raise
            result, evidence = whole.compare(calls)
        if not locate and save is None:
            return result
        search = find_cause(evidence, progress or (lambda _: None))
        result = attrs.evolve(
            result, layers=search.layers, notes=(*result.notes, *search.notes), loads=tested.loads
        )
        if search.finding is None:
            return result
        result = attrs.evolve(result, cause=search.finding.cause)
        if search.finding.cause.kind == "wrong":
            result = attrs.evolve(result, verdict="different")
        if save is not None:
            search.finding.save(save)
            result = attrs.evolve(result, saved=Path(save))
        return result


def _other_samples(trusted: Side, boundary: Boundary) -> Sequence[Values]:
    """A signature need not say that a mask is as long as the past and the new tokens together."""
    settings = trusted.settings
    seeds = range(settings.seed, settings.seed + settings.samples)
    with Probe(trusted.path, None, settings.backend, settings.timeout) as probe:
        return calls_that_work(
            boundary.signature,
            lambda call: probe(boundary.feeds("b", call)),
            trusted.path,
            settings.dims,
            seeds,
        )


def _words(providers: Sequence[str]) -> tuple[str, ...]:
    return (providers,) if isinstance(providers, str) else tuple(providers)


def _stated_tolerance(rtol: float | None, atol: float | None) -> Tolerance | None:
    if rtol is None and atol is None:
        return None
    for name, bound in (("rtol", rtol), ("atol", atol)):
        if bound is not None and not 0 <= bound < math.inf:
            raise ValidationError(Problem(name, "a finite number of at least 0", repr(bound)))
    return Tolerance(rtol or 0.0, atol or 0.0)


def _calls(boundary: Boundary, inputs: Any, settings: Settings) -> Sequence[Values]:
    signature = boundary.signature
    if inputs is None:
        seeds = range(settings.seed, settings.seed + settings.samples)
        return [sample(signature, seed=seed, dims=settings.dims) for seed in seeds]
    if settings.dims:
        raise ValidationError(Problem("dims", "none, as the inputs are given", listed(settings.dims)))
    if isinstance(inputs, str | os.PathLike):
        return [read_call(Path(inputs), signature, boundary.notes.append, dims="ignore").values]
    return [FeedChecker(signature, dims="ignore", strict=False).check(inputs).values]
