"""The stream, and its state as a mapping.

A call takes one of three ways. The first one on a new or assigned state makes what is missing and checks
everything. Later ones check only the feeds, since the state is the runtime's own result. Once the shapes
repeat, `SwappingSteps` takes over and holds the state, until a call comes that is not like the others.
"""

import copy
import functools
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from onnxbind._util import public
from onnxbind.errors import Problem, ValidationError
from onnxbind.sessions._call import Call, unknown_names
from onnxbind.sessions._cancellation import Stop
from onnxbind.sessions._engine import Resident
from onnxbind.sessions._engines import Engines
from onnxbind.sessions._stream._first_state import FirstState, FixedSizes, read_roles
from onnxbind.sessions._stream._pairs import checked_pairs, find_pairs
from onnxbind.sessions._stream._swapping import SwappingSteps, swapping_steps
from onnxbind.typeinfo import NameHint
from onnxbind.values import FeedChecker, NamedValues, clone, from_ort, is_ort_value, names_with_checked_values


@public
class Stream:
    """Calls of a model that carry state from each to the next. `Session.stream()` makes one.

    `pairs` maps each state output to the input that it feeds. Calls on one stream take turns.
    """

    def __init__(self, engines: Engines, pairs: Mapping[str, str] | None) -> None:
        signature = engines.signature
        self._engines = engines
        roles = functools.cache(lambda: read_roles(engines))
        self.pairs = find_pairs(signature, roles) if pairs is None else checked_pairs(pairs, signature)
        self._first = FirstState(engines, self.pairs, roles)
        self._types = self._first.types
        self._fed = {name: info for name, info in signature.inputs.items() if name not in self._types}
        self._outputs = tuple(name for name in signature.outputs if name not in self.pairs)
        self._switch = next(filter(NameHint.CACHE_SWITCH.fits, self._fed), None)
        # The swapping steps check no elements, and set no switch.
        checked = names_with_checked_values(signature.constraints)
        self._may_swap = checked.isdisjoint(self._fed) and self._switch is None
        of_feeds = attrs.evolve(signature, inputs=self._fed, overridable={})
        self._checker = FeedChecker(of_feeds, dims=engines.dims, strict=engines.strict)
        engine = engines.loaded()[1]
        on_device = [name for name in self.pairs if engine.device_of(name) != "cpu"]
        self._call = Call(engines, (*self._fed, *self._types), (*self._outputs, *self.pairs), on_device)
        self._start({}, None)

    def _start(self, state: dict[str, Any], fixed: FixedSizes | None) -> None:
        self._lock = threading.RLock()
        self._hold(state, fixed)
        self._engines.close_with(self)

    def _hold(self, state: dict[str, Any], fixed: FixedSizes | None) -> None:
        self._state = state  # Never written to, so forks share its values.
        self._fixed = fixed  # None until a call has checked the state.
        self._swapping: SwappingSteps | None = None
        self._last_shapes: list[Any] = []
        self._repeats = 0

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
            self._hold(checked, None)

    def reset(self) -> None:
        """Go back to the first state, which the next call makes anew."""
        with self._lock:
            self._hold({}, None)

    def fork(self) -> "Stream":
        """An independent stream in the same state, as a beam search needs."""
        with self._lock:
            twin = copy.copy(self)
            twin._start(self._current(), self._fixed)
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
            if self._swapping is not None:
                outputs = self._swapping.step(feeds, stop)
                if outputs is not None:
                    return outputs
                self._hold(self._swapping.state(), self._fixed)
            return self._step(feeds, stop)

    def close(self) -> None:
        """Release the state. The session stays open."""
        self._hold({}, None)

    def __repr__(self) -> str:
        return f"Stream(inputs={list(self._fed)}, outputs={list(self._outputs)})"

    def _step(self, feeds: object, stop: Stop | None) -> NamedValues:
        values, sizes = self._checked_feeds(feeds)
        state = self._state
        fixed = self._fixed
        if fixed is None:
            state = self._completed(values, dict(sizes))
            results = self._call.run_adopted(values | state, None, stop, ignoring=self._growing_names())
            fixed = self._first.fixed_sizes(state, values, sizes)
        else:
            fixed.require(values, sizes)
            results = self._call.execute(values | state, {}, stop)
            if stop is not None:
                stop.check()
        outputs = NamedValues(zip(self._outputs, results, strict=False))
        following = self._following(results[len(self._outputs) :], state)
        first = next(iter(following))
        has_grown = getattr(following[first], "shape", None) != getattr(state[first], "shape", None)
        if self._may_swap and not has_grown and self._has_settled(values, outputs, following):
            self._swapping = swapping_steps(self._call.target.engine, values, outputs, following, self.pairs)
        self._state = following
        self._fixed = fixed
        return outputs

    def _checked_feeds(self, feeds: Any) -> tuple[dict[str, Any], Mapping[str, int]]:
        if type(feeds) is dict and feeds.keys() == self._fed.keys():
            sizes = self._checker.quick_sizes(feeds)
            if sizes is not None:
                return feeds, sizes
        if isinstance(feeds, Mapping):
            carried = [name for name in feeds if name in self._types]
            if carried:
                note = "it is part of the state; assign to stream.state"
                raise ValidationError(Problem(name, "no value", "one", note) for name in carried)
            feeds = _without_ort_values(feeds)
            if self._switch is not None:
                feeds.setdefault(self._switch, np.array([bool(self._state)]))
        values, sizes, findings = self._checker.check(feeds)
        self._call.report("input", findings)
        return values, sizes

    def _completed(self, feeds: Mapping[str, Any], sizes: dict[str, int]) -> dict[str, Any]:
        missing = [name for name in self._types if name not in self._state]
        return self._state | {name: self._first.make(name, feeds, sizes) for name in missing}

    def _growing_names(self) -> set[str]:
        """The values whose declared sizes exporters tie wrongly, as they have a length that grows."""
        inputs = {name for name in self._types if self._first.growing_axis(name) is not None}
        return inputs | {output for output, name in self.pairs.items() if name in inputs}

    def _following(self, results: list[Any], state: Mapping[str, Any]) -> dict[str, Any]:
        if self._call.on_device:
            engine = self._call.target.engine
            results = [engine.adopt(value) or value for value in results]
        following = dict(zip(self._types, results, strict=True))
        if self._switch is not None:  # Once it has its cache, it returns an empty one for the encoder.
            following |= {name: state[name] for name, value in following.items() if 0 in value.shape}
        return following

    def _has_settled(self, *values: Mapping[str, Any]) -> bool:
        """Whether a call is the second in a row to have these shapes, which suggests that more follow."""
        shapes = [getattr(value, "shape", None) for each in values for value in each.values()]
        self._repeats = self._repeats + 1 if shapes == self._last_shapes else 0
        self._last_shapes = shapes
        return self._repeats == 1

    def _current(self) -> dict[str, Any]:
        return self._state if self._swapping is None else self._swapping.state()

    def _checked_state(self, values: Mapping[str, Any]) -> dict[str, Any]:
        problems = unknown_names(values, self._types, "state's inputs")
        if problems:
            raise ValidationError(problems)
        signature = attrs.evolve(self._engines.signature, inputs={name: self._types[name] for name in values})
        checker = FeedChecker(signature, dims="ignore", strict=self._engines.strict)
        checked = checker.check(_without_ort_values(values))
        return {name: clone(value) for name, value in checked.values.items()}

    def _read(self, name: str) -> Any:
        with self._lock:
            state = self._current()
        if name not in state:
            return self._first.make(name, None, {})
        value = state[name]
        if isinstance(value, Resident):
            value = from_ort(value.handle)
        return clone(value)

    def _assign(self, values: Mapping[str, Any]) -> None:
        checked = self._checked_state(values)
        with self._lock:
            self._hold(self._current() | checked, None)


def _without_ort_values(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: from_ort(value) if is_ort_value(value) else value for name, value in values.items()}


class State(Mapping[str, Any]):
    """A stream's state by input name. Before the first call it reads as zeros, for a batch of one."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __getitem__(self, name: str) -> Any:
        return self._stream._read(name)

    def __setitem__(self, name: str, value: Any) -> None:
        self._stream._assign({name: value})

    def update(self, values: Mapping[str, Any]) -> None:
        """Assign to several names."""
        self._stream._assign(values)

    def __contains__(self, name: object) -> bool:
        return name in self._stream._types

    def __iter__(self) -> Iterator[str]:
        return iter(self._stream._types)

    def __len__(self) -> int:
        return len(self._stream._types)

    def __repr__(self) -> str:
        return f"State({list(self)})"
