"""The stream, and its state as a mapping."""

import copy
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from onnxbind._util import public
from onnxbind.errors import ExecutionError, Problem, ValidationError
from onnxbind.sessions._call import Call
from onnxbind.sessions._cancellation import Stop
from onnxbind.sessions._engine import Resident
from onnxbind.sessions._engines import Engines
from onnxbind.sessions._names import unknown_names
from onnxbind.sessions._stream._first_state import FirstState
from onnxbind.sessions._stream._pairs import checked_pairs, find_pairs
from onnxbind.sessions._stream._swapping import SwappingSteps
from onnxbind.typeinfo import TensorInfo, is_anonymous
from onnxbind.values import FeedChecker, NamedValues, clone, from_ort, is_ort_value

_CACHE_SWITCH = "use_cache_branch"  # optimum's merged decoders take it, false for the first call.
_STEADY_CALLS = 2  # So many calls of one shape suggest that more will follow.


@public
class Stream:
    """Calls of a model that carry state from each to the next; get one from `Session.stream`.

    `pairs` maps each state output to the input that it feeds. Calls on one stream take turns.
    """

    def __init__(self, engines: Engines, pairs: Mapping[str, str] | None) -> None:
        signature, engine = engines.signature, engines.loaded()[1]
        self._first = FirstState(engines)
        if pairs is None:
            self.pairs = find_pairs(signature, lambda: self._first.graph)
        else:
            self.pairs = checked_pairs(pairs, signature)
        self._engines = engines
        self._names = tuple(self.pairs.values())
        self._first.outputs = {name: output for output, name in self.pairs.items()}
        declared = signature.inputs | signature.overridable
        self._types = {name: declared[name] for name in self._names}
        self._fed = {name: info for name, info in signature.inputs.items() if name not in self._types}
        self._outputs = tuple(name for name in signature.outputs if name not in self.pairs)
        self._checker = FeedChecker(
            attrs.evolve(signature, inputs=self._fed, overridable={}),
            dims=engines.dims,
            strict=engines.strict,
        )
        on_device = [name for name in self.pairs if engine.device_of(name) != "cpu"]
        self._call = Call(engines, (*self._fed, *self._names), (*self._outputs, *self.pairs), on_device)
        self._has_switch = _CACHE_SWITCH in self._fed
        self._start({})

    def _start(self, state: dict[str, Any]) -> None:
        self._lock = threading.RLock()
        self._state = state  # Never written to, so forks share its values.
        self._swapping: SwappingSteps | None = None
        self._sizes: Mapping[str, int] | None = None  # What the state fixes; None until it has been checked.
        self._anonymous_batch: dict[str, int] = {}
        self._shapes: list[Any] = []
        self._steady_calls = 0
        self._engines.close_with(self)

    @property
    def state(self) -> "State":
        """The state by input name.

        Reading gives a copy; assign to one name, or to the whole, to change it.
        """
        return State(self)

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        checked = self._checked_state(values)
        with self._lock:
            self._replace_state(checked)

    def reset(self) -> None:
        """Go back to the first state, which the next call makes anew."""
        with self._lock:
            self._replace_state({})

    def fork(self) -> "Stream":
        """An independent stream in the same state, as a beam search needs."""
        with self._lock:
            twin = copy.copy(self)
            twin._start(self._current())
            twin._sizes, twin._anonymous_batch = self._sizes, self._anonymous_batch
        return twin

    def run(
        self, feeds: object, *, timeout: float | None = None, cancel: threading.Event | None = None
    ) -> NamedValues:
        """Run on `feeds` and the state, and give the other outputs. A call that fails changes nothing.

        `feeds`, `timeout` and `cancel` are as in `Session.run`.
        """
        stop = None
        if timeout is not None or cancel is not None:
            stop = Stop(timeout, cancel)
            stop.check()
        with self._lock:
            if self._swapping is not None and type(feeds) is dict:
                try:
                    results = self._swapping.step(feeds, stop)
                except ExecutionError:  # An output may have another shape this time.
                    results = None
                if results is not None:
                    return results
            return self._step(feeds, stop)

    def close(self) -> None:
        """Release the state. The session stays open."""
        self._swapping, self._state, self._sizes = None, {}, None

    def __repr__(self) -> str:
        return f"Stream(inputs={list(self._fed)}, outputs={list(self._outputs)})"

    def _step(self, feeds: object, stop: Stop | None) -> NamedValues:
        if self._swapping is not None:
            self._state, self._swapping, self._steady_calls = self._swapping.state(), None, 0
        values, sizes = self._checked_feeds(feeds)
        state, fixed = self._state, self._sizes
        if fixed is None:
            state = self._completed(values, dict(sizes))
            results = self._call.run_adopted(values | state, None, stop, ignoring=self._growing_names())
            fixed = self._fixed_sizes(state, sizes)
            batch = self._leading_sizes(values, state)
        else:
            batch = self._anonymous_batch
            self._require_same_batch(values, sizes, fixed)
            results = self._call.execute(values | state, {}, stop)
            if stop is not None:
                stop.check()
        outputs = NamedValues(zip(self._outputs, results, strict=False))
        following = self._following(results[len(self._outputs) :], state)
        self._state, self._sizes, self._anonymous_batch = following, fixed, batch
        self._swap_if_steady(values, outputs, state)
        return outputs

    def _checked_feeds(self, feeds: Any) -> tuple[dict[str, Any], Mapping[str, int]]:
        is_complete = type(feeds) is dict and len(feeds) == len(self._fed)
        if is_complete and (quick := self._checker.quick_sizes(feeds)) is not None:
            return feeds, quick
        if isinstance(feeds, Mapping) and feeds.keys() != self._fed.keys():
            note = "it is part of the state; assign to stream.state"
            if carried := [name for name in feeds if name in self._types]:
                raise ValidationError(Problem(name, "no value", "one", note) for name in carried)
            if self._has_switch and _CACHE_SWITCH not in feeds:
                feeds = {**feeds, _CACHE_SWITCH: np.array([bool(self._state)])}
        if isinstance(feeds, Mapping) and any(map(is_ort_value, feeds.values())):
            feeds = {name: from_ort(value) if is_ort_value(value) else value for name, value in feeds.items()}
        values, sizes, findings = self._checker.check(feeds)
        if findings:
            self._call.report("input", findings)
        return values, sizes

    def _completed(self, feeds: Mapping[str, Any], sizes: dict[str, int]) -> dict[str, Any]:
        state = self._state
        return {
            name: state[name] if name in state else self._first.make(name, feeds, sizes)
            for name in self._names
        }

    def _growing_names(self) -> set[str]:
        """The values whose declared sizes exporters tie wrongly, as they have a length that grows."""
        inputs = {name for name in self._names if self._first.growing_axis(name) is not None}
        return inputs | {output for output, name in self.pairs.items() if name in inputs}

    def _state_axes(self, state: Mapping[str, Any]) -> Iterator[tuple[object, int]]:
        """The declared dimension and the size of each axis of the state that does not grow."""
        for name, info in self._types.items():
            if isinstance(info, TensorInfo) and info.shape is not None:
                for axis, (dim, size) in enumerate(zip(info.shape, state[name].shape, strict=True)):
                    if axis != self._first.growing_axis(name):
                        yield dim, size

    def _fixed_sizes(self, state: Mapping[str, Any], sizes: Mapping[str, int]) -> dict[str, int]:
        return {
            dim: size
            for dim, size in self._state_axes(state)
            if isinstance(dim, str) and sizes.get(dim) == size
        }

    def _leading_sizes(self, feeds: Mapping[str, Any], state: Mapping[str, Any]) -> dict[str, int]:
        """Where no name ties the state's batch to the feeds: the feeds whose first axis seems to be it."""
        free = {size for dim, size in self._state_axes(state) if is_anonymous(dim)}  # type: ignore[arg-type]
        first = next((name for name, value in feeds.items() if getattr(value, "shape", ())), None)
        if first is None or not free or self._first.is_time_major():
            return {}
        return {first: feeds[first].shape[0]} if feeds[first].shape[0] in free else {}

    def _require_same_batch(
        self, feeds: Mapping[str, Any], sizes: Mapping[str, int], fixed: Mapping[str, int]
    ) -> None:
        """A runtime would broadcast a state of one row over a larger batch."""
        note = "reset the stream, or assign a state of that size"
        for dim, size in fixed.items():
            if sizes.get(dim, size) != size and self._engines.dims != "ignore":
                raise ValidationError(Problem(dim, f"the state's size, {size}", str(sizes[dim]), note))
        for name, size in self._anonymous_batch.items():
            if feeds[name].shape[0] != size and self._engines.dims != "ignore":
                raise ValidationError(
                    Problem(name, f"the state's {size} rows", str(feeds[name].shape[0]), note)
                )

    def _following(self, results: list[Any], state: Mapping[str, Any]) -> dict[str, Any]:
        if self._call.on_device:
            engine = self._call.target.engine
            results = [engine.adopt(value) or value for value in results]
        following = dict(zip(self._names, results, strict=True))
        if self._has_switch:  # Once it has its cache, such a decoder returns an empty one for the encoder.
            following |= {name: state[name] for name, value in following.items() if 0 in value.shape}
        return following

    def _swap_if_steady(
        self, feeds: Mapping[str, Any], outputs: NamedValues, before: Mapping[str, Any]
    ) -> None:
        first = self._names[0]
        if getattr(self._state[first], "shape", None) != getattr(before[first], "shape", ()):
            return
        shapes = [
            getattr(value, "shape", None) for each in (feeds, outputs, self._state) for value in each.values()
        ]
        self._steady_calls = self._steady_calls + 1 if shapes == self._shapes else 1
        self._shapes = shapes
        has_ranges = not self._engines.signature.constraints.ranges.keys().isdisjoint(self._fed)
        if self._steady_calls == _STEADY_CALLS and not has_ranges and not self._has_switch:
            engine = self._call.target.engine
            self._swapping = SwappingSteps.like(engine, feeds, outputs, self._state, self.pairs)

    def _current(self) -> dict[str, Any]:
        return self._state if self._swapping is None else self._swapping.state()

    def _replace_state(self, state: dict[str, Any]) -> None:
        self._state, self._swapping, self._sizes, self._steady_calls = state, None, None, 0

    def _checked_state(self, values: Mapping[str, Any]) -> dict[str, Any]:
        if problems := unknown_names(values, self._types, "state's inputs"):
            raise ValidationError(problems)
        given = {name: from_ort(value) if is_ort_value(value) else value for name, value in values.items()}
        signature = attrs.evolve(self._engines.signature, inputs={name: self._types[name] for name in given})
        checked = FeedChecker(signature, dims="ignore", strict=self._engines.strict).check(given)
        return {name: clone(value) for name, value in checked.values.items()}

    def _read(self, name: str) -> Any:
        with self._lock:
            state = self._current()
        if name not in state:
            return self._first.make(name, None, {})
        value = state[name]
        return clone(from_ort(value.handle) if isinstance(value, Resident) else value)

    def _assign(self, name: str, value: Any) -> None:
        checked = self._checked_state({name: value})
        with self._lock:
            self._replace_state(self._current() | checked)


class State(Mapping[str, Any]):
    """A stream's state by input name. Before the first call it reads as zeros, for a batch of one."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return self._stream._read(name)

    def __setitem__(self, name: str, value: Any) -> None:
        self._stream._assign(name, value)

    def update(self, values: Mapping[str, Any]) -> None:
        """Assign to several names."""
        for name, value in values.items():
            self[name] = value

    def __contains__(self, name: object) -> bool:
        return name in self._stream._types

    def __iter__(self) -> Iterator[str]:
        return iter(self._stream._names)

    def __len__(self) -> int:
        return len(self._stream._names)

    def __repr__(self) -> str:
        return f"State({list(self)})"
