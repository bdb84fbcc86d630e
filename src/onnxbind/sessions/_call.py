"""A call whose names, checks and route are resolved once, and the plan that makes it by position."""

import threading
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from onnxbind import values
from onnxbind._util import listed, public, warn
from onnxbind.errors import ExecutionError, Problem, SignatureWarning, ValidationError
from onnxbind.sessions._cancellation import Stop, in_thread, time_limit
from onnxbind.sessions._engine import Arrays, BoundRoute, Engine, Resident, Route
from onnxbind.sessions._engines import Engines
from onnxbind.sessions._out_buffers import KnownBuffers, apart_from, check_buffers, fill_buffers
from onnxbind.typeinfo import ElementType, TensorInfo, TypeInfo
from onnxbind.values import (
    CanonicalFeeds,
    CheckedFeeds,
    CompiledShapes,
    FeedChecker,
    is_ort_value,
    is_worth_checking,
)

_ndarray = np.ndarray


class Target(NamedTuple):
    """`unused` are inputs that the outputs do not depend on: they are checked, and then left out."""

    engine: Engine
    route: Route
    bound_route: BoundRoute | None
    unused: frozenset[str]


class Repeat:
    """The dtypes and shapes of a call that passed its checks. Another with the same passes them too."""

    __slots__ = ("count", "inputs", "outputs", "route", "sizes")

    def __init__(
        self, feeds: Mapping[str, Any], results: Mapping[int, Any], route: Route, sizes: Mapping[str, int]
    ) -> None:
        self.count = len(feeds)
        self.inputs = [(at, name, array.dtype, array.shape) for at, (name, array) in enumerate(feeds.items())]
        self.outputs = [(at, array.dtype, array.shape) for at, array in results.items()]
        self.route = route
        self.sizes = sizes


class Call:
    """Threads may share it. Canonical arrays take a short way, and all else the way that explains."""

    def __init__(
        self, engines: Engines, inputs: tuple[str, ...], outputs: tuple[str, ...], on_device: Collection[str]
    ) -> None:
        self.engines, self.inputs, self.outputs = engines, inputs, outputs
        self.on_device = frozenset(on_device)
        whole = engines.signature
        declared = whole.inputs | whole.overridable
        self._input_types = {name: declared[name] for name in inputs}
        self._output_types = {name: whole.outputs[name] for name in outputs}
        signature = attrs.evolve(whole, inputs=self._input_types, outputs=self._output_types, overridable={})
        self._checker = FeedChecker(signature, dims=engines.dims, strict=engines.strict)
        self._read_inputs = (
            values.names_with_checked_values(whole.constraints) if whole.constraints else set()
        )
        self._quick_sizes = self._checker.quick_sizes
        self._compile_output_checks()
        self.repeat: Repeat | None = None
        self._last_sizes: Mapping[str, int] | None = None
        self._known_buffers: KnownBuffers | None = None
        engine = engines.serving(inputs, outputs)
        taken = [name for name in inputs if name in engine.signature.inputs or engine.overrides(name)]
        route, bound_route = engine.route(taken, outputs), engine.bound_route(taken, outputs, self.on_device)
        self._target: Target | None = Target(engine, route, bound_route, frozenset(inputs) - set(taken))
        self.plain_route = None if on_device or len(taken) < len(inputs) else route
        engines.close_with(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Call, (self.engines, self.inputs, self.outputs, self.on_device)

    def close(self) -> None:
        self._target = self.plain_route = self.repeat = None

    @property
    def target(self) -> Target:
        target = self._target
        if target is None:
            raise ExecutionError("the session is closed")
        return target

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        """Run on `feeds`, whose keys are `inputs`."""
        route = self.plain_route
        sizes = self._quick_sizes(feeds)
        if route is None or sizes is None:
            return self.run_adopted(feeds, None, None)
        results = route(feeds, None)
        if self._results_fit(results, sizes) is None:
            self.check_results(results, sizes)
        elif sizes is not self._last_sizes:
            self._last_sizes = sizes
            self.repeat = None
        elif self.repeat is None and not self._read_inputs:
            in_order = {name: feeds[name] for name in self.inputs}
            self.repeat = Repeat(in_order, {at: results[at] for at in self._compiled_outputs}, route, sizes)
            if self._target is None:  # Another thread has closed the session meanwhile.
                self.repeat = None
        return results

    def run_with(
        self, feeds: dict[str, Any], out: Arrays | None, timeout: float | None, cancel: threading.Event | None
    ) -> list[Any]:
        stop = None if timeout is None and cancel is None else Stop(timeout, cancel)
        route, buffers = self.plain_route, self._known_buffers
        sizes = self._quick_sizes(feeds)
        if route is None or sizes is None or (out is not None and not (buffers and buffers.are(out))):
            return self.run_adopted(feeds, out, stop)
        if stop is not None:
            stop.check()
        results = route(feeds, stop)
        if stop is not None:
            stop.check()
        if out is not None and not (buffers and buffers.fill(out, results)):
            results = self._filled(out, results)
        if self._results_fit(results, sizes) is None:
            self.check_results(results, sizes)
        return results

    def run_adopted(
        self, feeds: dict[str, Any], out: Arrays | None, stop: Stop | None, ignoring: Collection[str] = ()
    ) -> list[Any]:
        """Run on any feeds. The dimension names of the values in `ignoring` get no warning."""
        target = self.target
        fed, sizes, findings = self._check_feeds(self._adopted(feeds, target.engine))
        if out is not None:
            types = {name: info for name, info in self._output_types.items() if name not in self.on_device}
            check_buffers(out, types, sizes, trust_names=self.engines.dims != "ignore" and not findings)
        self.report("input", [each for each in findings if each.path not in ignoring])
        if stop is not None:
            stop.check()
        try:
            results = self.execute(fed, out or {}, stop)
        except ExecutionError as error:
            if not findings:
                raise
            causes = "".join(f"\n  a likely cause: {finding}" for finding in findings)
            raise type(error)(f"{error}{causes}") from error.__cause__
        if stop is not None:
            stop.check()
        if out:
            results = self._filled(out, results)
            self._known_buffers = KnownBuffers(out, self.outputs) if KnownBuffers.suit(out) else None
        # Findings have had their warning, and leave no sizes that the outputs could be held to.
        if not findings and self._results_fit(results, sizes) is None:
            self.check_results(results, sizes, ignoring)
        return results

    def _adopted(self, feeds: dict[str, Any], engine: Engine) -> dict[str, Any]:
        """`feeds`, with a `Resident` for each tensor that the runtime can take where it is."""
        if type(feeds) is CanonicalFeeds:
            return feeds
        adopted = dict(feeds)
        for name, value in feeds.items():
            if type(value) is _ndarray or type(value) is Resident:
                continue
            resident = engine.adopt(value)
            if resident is not None and not (name in self._read_inputs and is_ort_value(resident.handle)):
                adopted[name] = resident
            elif resident is not None or is_ort_value(value):
                adopted[name] = values.from_ort(value if resident is None else resident.handle)
        return adopted

    def _check_feeds(self, feeds: dict[str, Any]) -> CheckedFeeds:
        sizes = self._quick_sizes(feeds, also=Resident)
        if sizes is not None:
            return CheckedFeeds(feeds, sizes, [])
        residents = {name: value for name, value in feeds.items() if type(value) is Resident}
        outlines = {
            name: np.broadcast_to(np.zeros((), each.dtype), each.shape) for name, each in residents.items()
        }
        checked = self._checker.check(feeds | outlines if outlines else feeds)
        for name, resident in residents.items():
            if getattr(checked.values[name], "dtype", None) != resident.dtype:
                actual = f"a {ElementType.from_dtype(resident.dtype)} tensor"
                note = "a runtime's tensor is never converted"
                raise ValidationError(Problem(name, str(self._input_types[name]), actual, note))
        return checked._replace(values=checked.values | residents)

    def execute(self, fed: dict[str, Any], out: Arrays, stop: Stop | None) -> list[Any]:
        """Run on values that have been checked."""
        _, route, bound_route, unused = self.target
        if unused:
            fed = {name: value for name, value in fed.items() if name not in unused}
        has_residents = Resident in map(type, fed.values())
        if bound_route is not None and (out or has_residents or self.on_device):
            # A resident's memory cannot be compared with a buffer's, so beside one results are copied.
            buffers = apart_from(out, fed.values()) if out and not has_residents else {}
            results = bound_route(fed, buffers, stop)
            if results is not None:
                return results
        return route(fed, stop)

    def _filled(self, out: Arrays, results: list[Any]) -> list[Any]:
        named = dict(zip(self.outputs, results, strict=True))
        fill_buffers(out, named)
        return list(named.values())

    def _compile_output_checks(self) -> None:
        self._checked_outputs = {
            name: position
            for position, name in enumerate(self.outputs)
            if name not in self.on_device and ("output", name) not in self.engines.reported
        }
        types = [
            (position, self._as_checked(self._output_types[name]))
            for name, position in self._checked_outputs.items()
        ]
        self._compiled_outputs = {position: info for position, info in types if is_worth_checking(info)}
        shapes = CompiledShapes(self._compiled_outputs.items(), with_texts=True)
        self._results_fit = shapes.sizes if shapes.covers_all else lambda results, known: None

    def _as_checked(self, info: TypeInfo | None) -> TypeInfo | None:
        if self.engines.dims == "ignore" and isinstance(info, TensorInfo):
            return TensorInfo(info.element_type, None)
        return info

    def check_other_results(self, results: list[Any], sizes: Mapping[str, int]) -> None:
        """Check results whose shapes are not those of the `repeat`."""
        if self._results_fit(results, sizes) is None:
            self.check_results(results, sizes)

    def check_results(
        self, results: list[Any], sizes: Mapping[str, int], ignoring: Collection[str] = ()
    ) -> None:
        named = {name: results[at] for name, at in self._checked_outputs.items() if name not in ignoring}
        problems = self._checker.check_outputs(named, sizes)
        if problems:
            self.report("output", problems)
            self._compile_output_checks()

    def report(self, role: str, problems: list[Problem]) -> None:
        """Warn of untrue declarations, each once for a session."""
        names = self._input_types if role == "input" else self._output_types
        keys = [(role, each.path if each.path in names else _root(each.path, names)) for each in problems]
        fresh = [each for each, key in zip(problems, keys, strict=True) if key not in self.engines.reported]
        if fresh:
            warn(SignatureWarning(str(ValidationError(fresh))))
            self.engines.reported.update(keys)  # Not reached where warnings are errors, so each call fails.


def _root(path: str, names: Collection[str]) -> str:
    """The name at the start of a path into a container."""
    while path not in names and "[" in path:
        path = path.rpartition("[")[0]
    return path


@public
class Plan:
    """A call of a session with fixed inputs and outputs; get one from `Session.plan`, not from here.

    `plan(a, b)` takes the values of `inputs` by position, and returns those of `outputs` as a tuple.
    `out`, `timeout` and `cancel` are as in `Session.run`. Threads may share a plan, and it can be pickled.
    """

    def __init__(self, call: Call) -> None:
        self.inputs, self.outputs = call.inputs, call.outputs
        self._call = call

    def __call__(
        self,
        *values: Any,
        out: Mapping[str, NDArray[Any]] | None = None,
        timeout: float | None = None,
        cancel: threading.Event | None = None,
    ) -> tuple[Any, ...]:
        """Run the model on a value for each of `inputs`, and give those of `outputs`."""
        repeat = self._call.repeat
        if repeat is None or out is not None or timeout is not None or cancel is not None:
            return self._any_call(values, out, timeout, cancel)
        if len(values) != repeat.count:
            return self._any_call(values)
        # The checks stand in this function, as calling another would take as long as they do.
        feeds = {}
        for at, name, dtype, shape in repeat.inputs:
            feeds[name] = value = values[at]
            if type(value) is not _ndarray or value.dtype is not dtype or value.shape != shape:
                return self._any_call(values)
        results = repeat.route(feeds, None)
        for at, dtype, shape in repeat.outputs:
            value = results[at]
            if type(value) is not _ndarray or value.dtype is not dtype or value.shape != shape:
                self._call.check_other_results(results, repeat.sizes)
                break
        return tuple(results)

    def _any_call(
        self,
        values: tuple[Any, ...],
        out: Arrays | None = None,
        timeout: float | None = None,
        cancel: threading.Event | None = None,
    ) -> tuple[Any, ...]:
        names = self.inputs
        if len(values) != len(names):
            expected = f"one value for each input of the plan ({listed(names)})"
            raise ValidationError(Problem("", expected, str(len(values))))
        feeds = {names[0]: values[0]} if len(names) == 1 else dict(zip(names, values))  # noqa: B905
        if out is None and timeout is None and cancel is None:
            return tuple(self._call.run(feeds))
        return tuple(self._call.run_with(feeds, out, timeout, cancel))

    async def run_async(
        self, *values: Any, out: Mapping[str, NDArray[Any]] | None = None, timeout: float | None = None
    ) -> tuple[Any, ...]:
        """A call of the plan, awaited as `Session.run_async` is."""
        async with time_limit(timeout):
            return await in_thread(lambda cancel: self(*values, out=out, timeout=timeout, cancel=cancel))

    def __repr__(self) -> str:
        return f"Plan(inputs={list(self.inputs)}, outputs={list(self.outputs)})"
