"""A call whose names, checks and route are resolved once."""

import sys
import threading
import warnings
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxbind.errors import ExecutionError, Problem, SignatureWarning, ValidationError
from onnxbind.sessions._buffers import apart_from, check_buffers, fill_buffers
from onnxbind.sessions._engine import Engine, Resident, Route
from onnxbind.sessions._engines import Engines
from onnxbind.sessions._stop import Stop
from onnxbind.typeinfo import ElementType, OptionalInfo, Signature, TensorInfo
from onnxbind.values._ort import from_ort, is_ort_value
from onnxbind.values._validate import CheckedFeeds, DimsMode, FeedChecker
from onnxbind.values._validate_names import listed

_REMEMBERED_CALLS = 256
_ndarray = np.ndarray


class _Target(NamedTuple):
    engine: Engine
    route: Route
    accepted: frozenset[str]  # Inputs that the outputs do not depend on are checked, and then left out.


class Plan:
    """A call of a session with fixed inputs and outputs; get one from `Session.plan`, not from here.

    `plan(a, b)` takes the values of `inputs` by position, and returns those of `outputs` as a tuple.
    `out`, `timeout` and `cancel` are as in `Session.run`. Threads may share a plan.
    """

    def __init__(
        self,
        engines: Engines,
        inputs: tuple[str, ...],
        outputs: tuple[str, ...],
        on_device: Collection[str],
        dims: DimsMode,
        strict: bool,
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        self._on_device, self._dims = on_device, dims
        whole = engines.signature
        declared = {**whole.inputs, **whole.overridable}
        self._output_types = {name: whole.outputs[name] for name in outputs}
        signature = Signature({name: declared[name] for name in inputs}, self._output_types)
        self._checker = FeedChecker(signature, dims=dims, strict=strict)
        engine = engines.serving(inputs, outputs)
        taken = [n for n in inputs if n in engine.signature.inputs or engine.overrides(n)]
        self._target: _Target | None = _Target(engine, engine.route(taken, outputs), frozenset(taken))
        # From the dtypes and shapes of arrays that passed every check, to the route and the outputs' shapes.
        self._passed: dict[tuple[Any, ...], tuple[Route, list[Any] | None, Mapping[str, int]]] = {}
        self._remembers = not on_device and all(map(_is_numeric, signature.inputs.values()))

    def __call__(
        self,
        *values: Any,
        out: Mapping[str, NDArray[Any]] | None = None,
        timeout: float | None = None,
        cancel: threading.Event | None = None,
    ) -> tuple[Any, ...]:
        names = self.inputs
        if len(values) != len(names):
            expected = f"one value for each input of the plan ({listed(names)})"
            raise ValidationError(Problem("", expected, str(len(values))))
        feeds = {names[0]: values[0]} if len(names) == 1 else dict(zip(names, values))  # noqa: B905
        if out is None and timeout is None and cancel is None:
            return tuple(self._run(feeds))
        return tuple(self._run_checked(feeds, out, timeout, cancel))

    def __repr__(self) -> str:
        return f"Plan(inputs={list(self.inputs)}, outputs={list(self.outputs)})"

    def _run(self, feeds: dict[str, Any]) -> list[Any]:
        """Run on `feeds`, whose keys are `inputs` in order. Arrays like earlier ones need no new checks."""
        key: tuple[Any, ...] = ()
        for value in feeds.values():
            if type(value) is not _ndarray:
                return self._run_checked(feeds)
            key += (value.dtype, value.shape)
        passed = self._passed.get(key)
        if passed is None:
            return self._run_checked(feeds, key=key)
        route, shapes, sizes = passed
        results = route(feeds, None)
        if shapes is None:
            self._check_results(results, sizes)
            return results
        for index, shape in shapes:
            if results[index].shape != shape:
                self._check_results(results, sizes)
                break
        return results

    def _run_checked(
        self,
        feeds: dict[str, Any],
        out: Mapping[str, NDArray[Any]] | None = None,
        timeout: float | None = None,
        cancel: threading.Event | None = None,
        key: tuple[Any, ...] | None = None,
    ) -> list[Any]:
        stop = None if timeout is None and cancel is None else Stop(timeout, cancel)
        target = self._target
        if target is None:
            raise ExecutionError("the session is closed")
        checked, residents = self._check_feeds(feeds, target.engine)
        if out is not None:
            trust_names = self._dims != "ignore" and not checked.findings
            types = {n: t for n, t in self._output_types.items() if n not in self._on_device}
            check_buffers(out, types, checked.sizes, trust_names=trust_names)
        _warn(checked.findings)
        if stop is not None:
            stop.check()
        try:
            results = self._execute(target, checked.values, residents, out or {}, stop)
        except ExecutionError as error:
            if not checked.findings:
                raise
            causes = "".join(f"\n  a likely cause: {finding}" for finding in checked.findings)
            raise type(error)(f"{error}{causes}") from error.__cause__
        if stop is not None:
            stop.check()
        if out:
            named = dict(zip(self.outputs, results, strict=True))
            fill_buffers(out, named)
            results = [named[name] for name in self.outputs]
        # Findings have had their warning, and leave no sizes that the outputs could be held to.
        if not checked.findings and self._check_results(results, checked.sizes) and key is not None:
            self._remember(key, feeds, checked, target, results)
        return results

    def _check_feeds(self, feeds: dict[str, Any], engine: Engine) -> tuple[CheckedFeeds, dict[str, Resident]]:
        residents: dict[str, Resident] = {}
        for name, value in feeds.items():
            if type(value) is _ndarray:
                continue
            if (resident := engine.adopt(value)) is not None:
                residents[name] = resident
            elif is_ort_value(value):
                feeds = feeds | {name: from_ort(value)}
        if not residents:
            return self._checker.check(feeds), residents
        checked = self._checker.check(feeds | {name: r.outline for name, r in residents.items()})
        for name, resident in residents.items():
            if getattr(checked.values[name], "dtype", None) != resident.outline.dtype:
                expected = str(engine.signature.inputs.get(name) or engine.signature.overridable.get(name))
                actual = f"a {ElementType.from_dtype(resident.outline.dtype)} tensor"
                raise ValidationError(
                    Problem(name, expected, actual, "a runtime's tensor is never converted")
                )
        return checked, residents

    def _execute(
        self,
        target: _Target,
        values: dict[str, Any],
        residents: Mapping[str, Resident],
        out: Mapping[str, NDArray[Any]],
        stop: Stop | None,
    ) -> list[Any]:
        if len(values) != len(target.accepted):
            values = {name: value for name, value in values.items() if name in target.accepted}
        if out or residents or self._on_device:
            feeds = {name: residents.get(name, value) for name, value in values.items()}
            # A resident's memory cannot be compared with a buffer's, so beside one results are copied.
            buffers = {} if residents else apart_from(out, values.values())
            results = target.engine.run_in_place(feeds, self.outputs, buffers, self._on_device, stop)
            if results is not None:
                return results
        return target.route(values, stop)

    def _check_results(self, results: list[Any], sizes: Mapping[str, int]) -> bool:
        if self._dims == "ignore":
            return True
        named = {n: value for n, value in zip(self.outputs, results, strict=True) if n not in self._on_device}
        problems = self._checker.check_outputs(named, sizes)
        _warn(problems)
        return not problems

    def _remember(
        self,
        key: tuple[Any, ...],
        feeds: dict[str, Any],
        checked: CheckedFeeds,
        target: _Target,
        results: list[Any],
    ) -> None:
        is_canonical = all(checked.values[name] is value for name, value in feeds.items())
        if not (self._remembers and is_canonical and len(feeds) == len(target.accepted)):
            return
        shapes: list[Any] | None = None
        if self._dims == "ignore":
            shapes = []
        elif all(isinstance(info, TensorInfo) for info in self._output_types.values()):
            shapes = [(index, result.shape) for index, result in enumerate(results)]
        if len(self._passed) >= _REMEMBERED_CALLS:
            self._passed.clear()
        self._passed[key] = (target.route, shapes, checked.sizes)
        if self._target is None:  # The session was closed while this call ran.
            self._passed.clear()

    def _close(self) -> None:
        self._target = None
        self._passed.clear()


def _is_numeric(info: object) -> bool:
    """Whether an array's dtype and shape are all that there is to check."""
    if isinstance(info, OptionalInfo):
        info = info.element
    return isinstance(info, TensorInfo) and info.element_type is not ElementType.STRING


def _warn(problems: list[Problem]) -> None:
    if problems:
        frame, level = sys._getframe(), 1
        while frame.f_back is not None and frame.f_globals.get("__package__") == __package__:
            frame, level = frame.f_back, level + 1
        warnings.warn(SignatureWarning(str(ValidationError(problems))), stacklevel=level)
