"""A stream's call, as a function from what the stream holds to the outputs and what it is to hold next.

The first call on a new or assigned state makes what is missing and checks everything. Later ones check only
the feeds and any stated constraints, since the state is the runtime's own result. Once the shapes repeat,
`SwappingSteps` takes over, until a call comes that is not like the others.
"""

from collections.abc import Collection, Mapping
from functools import cached_property, partial
from typing import Any, TypeAlias

import attrs
import numpy as np

from onnxbind._util import listed
from onnxbind.errors import Problem, ValidationError
from onnxbind.sessions._call import Call
from onnxbind.sessions._cancellation import Stop
from onnxbind.sessions._engine import Resident
from onnxbind.sessions._engines import Engines
from onnxbind.sessions._names import unknown_names
from onnxbind.sessions._stream._held import Held
from onnxbind.sessions._stream._layout import SharedSize, StateLayout, shape_of
from onnxbind.sessions._stream._pairs import checked_pairs, find_pairs
from onnxbind.sessions._stream._reading import default_of, graph_of, part_of
from onnxbind.sessions._stream._rows import checked_row_axes, picked
from onnxbind.sessions._stream._swapping import SwappingSteps, swapping_steps
from onnxbind.typeinfo import NameHint, OptionalInfo
from onnxbind.values import (
    ConstraintChecker,
    FeedChecker,
    NamedValues,
    clone,
    describe,
    from_ort,
    is_ort_value,
    names_with_checked_values,
)

# What a stream holds, and the steps for its next call if that is one of their sides.
Position: TypeAlias = tuple[Held, SwappingSteps | None]


class Steps:
    """What all forks of a stream share."""

    def __init__(self, engines: Engines, pairs: object, constants: object, rows: object) -> None:
        signature = engines.signature
        declared = signature.inputs | signature.overridable
        self.engines = engines
        if pairs is None:
            self.pairs = find_pairs(signature, lambda: graph_of(engines).roles)
        else:
            self.pairs = checked_pairs(pairs, signature)
        self.state_names = dict.fromkeys(self.pairs.values()).keys()
        others = {name: None for name in declared if name not in self.state_names}
        self.constants = self.checked(constants, "constant", others, "inputs that are no state")
        held = [*self.state_names, *self.constants]
        self.fed = {name: info for name, info in signature.inputs.items() if name not in held}
        self.outputs = tuple(name for name in signature.outputs if name not in self.pairs)
        self._switch = next(filter(NameHint.CACHE_SWITCH.fits, self.fed), None)
        fed = [name for name in self.fed if name != self._switch]
        rows = checked_row_axes(rows, {name: declared[name] for name in held})
        graph = partial(graph_of, engines)
        part = partial(part_of, engines)
        self.layout = StateLayout(signature, graph, part, self.pairs, fed, self._switch is not None, rows)
        of_state = attrs.evolve(
            signature, inputs={name: declared[name] for name in self.state_names}, overridable={}
        )
        self._is_constrained = bool(ConstraintChecker(of_state))
        # The swapping steps check no elements, set no switch, and write only to outputs that are tensors.
        checked = names_with_checked_values(signature.constraints)
        self._may_swap = checked.isdisjoint([*self.fed, *self.state_names]) and self._switch is None
        self._may_swap &= not any(isinstance(info, OptionalInfo) for info in signature.outputs.values())
        of_feeds = attrs.evolve(signature, inputs=self.fed, overridable={})
        self._checker = FeedChecker(of_feeds, dims=engines.dims, strict=engines.strict)
        engine = engines.loaded()[1]
        on_device = [name for name in self.pairs if engine.device_of(name) != "cpu"]
        self._call = Call(engines, (*self.fed, *held), (*self.outputs, *self.pairs), on_device)

    def checked(self, values: object, argument: str, allowed: Collection[str], what: str) -> dict[str, Any]:
        """Canonical copies of values that the caller gives the stream to hold."""
        if not isinstance(values, Mapping):
            raise ValidationError(Problem(argument, "a mapping of inputs to values", describe(values)))
        problems = unknown_names(values, allowed, what)
        if problems:
            raise ValidationError(problems)
        signature = self.engines.signature
        declared = signature.inputs | signature.overridable
        signature = attrs.evolve(signature, inputs={name: declared[name] for name in values}, overridable={})
        checker = FeedChecker(signature, dims="ignore", strict=self.engines.strict)
        return {name: clone(value) for name, value in checker.check(_on_the_host(values)).values.items()}

    def require_names(self, state: Collection[str]) -> None:
        """Refuse a whole state that lacks a name, as that part would start anew beside the others."""
        missing = [name for name in self.state_names if name not in state]
        if missing:
            note = "to assign only some names, use stream.state.update"
            raise ValidationError(Problem("state", f"a value for {listed(missing)} too", "none", note))

    def first_value(self, name: str, feeds: Mapping[str, Any] | None, sizes: dict[str, int]) -> Any:
        if name in self.engines.signature.overridable:
            return clone(default_of(self.engines, name))
        return self.layout.first_value(name, feeds, sizes)

    def moved_constants(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The constants among `values` whose rows are not as they were given."""
        shared = self._shared_constants()
        names = [name for name, given in self.constants.items() if values[name] is not given]
        return {name: values[name] for name in names if name not in shared}

    def step(self, held: Held, feeds: object, stop: Stop | None) -> tuple[NamedValues, Position]:
        fed, sizes = self._checked_feeds(feeds, held)
        values = held.values
        ties = held.ties
        if ties is None:
            values, ties = self._completed(values, fed, sizes)
        for tie in ties:
            tie.require(fed, values)
        route = self._call.plain_route
        if held.ties is None or self._is_constrained:
            results = self._call.run_adopted(fed | values, None, stop, ignoring=self._names_with_lengths)
        elif route is None:
            results = self._call.execute(fed | values, {}, stop)
        else:
            results = route(fed | values, stop)
        outputs = NamedValues(zip(self.outputs, results, strict=False))
        following = self._following(results[len(self.outputs) :], values)
        if held.ties is None and self.engines.dims != "ignore":
            self.layout.require_steady(values, following, fed, assigned=held.values)
        after = Held(following, ties, held.origins)
        first = next(iter(self.state_names))
        if not self._may_swap or shape_of(following[first]) != shape_of(values[first]):
            return outputs, (after, None)
        after.shapes = [shape_of(value) for each in (fed, outputs, following) for value in each.values()]
        after.repeats = held.repeats + 1 if after.shapes == held.shapes else 0
        if after.repeats == 1:  # Two calls in a row with these shapes suggest that more follow.
            swapping = swapping_steps(self._call.target.engine, fed, outputs, after, self.pairs)
            if swapping is not None:
                self.engines.close_with(swapping)
                return outputs, (swapping.sides[0], swapping)
        return outputs, (after, None)

    def reordered(self, held: Held, order: list[int]) -> Held:
        shared = self._shared_constants()
        own = {name: on_the_host(value) for name, value in held.values.items() if name not in shared}
        values, origins = picked(self.layout, own, order, held.origins)
        return Held(self._spread(held.values, len(order)) | values, held.ties, origins)

    def _shared_constants(self) -> dict[str, int]:
        """The constants that have one row on an axis that may have more, each with that axis."""
        axes = {name: self.layout.row_axis(name) for name in filter(self.layout.free_axes, self.constants)}
        return {
            name: axis
            for name, axis in axes.items()
            if axis in self.layout.free_axes(name) and self.constants[name].shape[axis] == 1
        }

    def _spread(self, values: dict[str, Any], rows: int) -> dict[str, Any]:
        """`values`, with the one row of each shared constant repeated `rows` times."""
        values = dict(values)
        for name, axis in self._shared_constants().items():
            if values[name].shape[axis] != rows:
                values[name] = self.constants[name].repeat(rows, axis)
        return values

    def _checked_feeds(self, feeds: Any, held: Held) -> tuple[dict[str, Any], Mapping[str, int]]:
        if type(feeds) is dict and feeds.keys() == self.fed.keys():
            sizes = self._checker.quick_sizes(feeds)
            if sizes is not None:
                return feeds, sizes
        if isinstance(feeds, Mapping):
            problems = [
                self._not_to_feed(name)
                for name in feeds
                if name in self.state_names or name in self.constants
            ]
            if problems:
                raise ValidationError(problems)
            feeds = _on_the_host(feeds)
            if self._switch is not None:
                has_cache = all(
                    name in held.values and 0 not in shape_of(held.values[name]) for name in self.state_names
                )
                feeds.setdefault(self._switch, np.array([has_cache]))
        values, sizes, findings = self._checker.check(feeds)
        self._call.report("input", findings)
        return values, sizes

    def _not_to_feed(self, name: str) -> Problem:
        if name in self.constants:
            return Problem(name, "no value", "one", "the stream feeds it as a constant")
        return Problem(name, "no value", "one", "it is part of the state; assign to stream.state")

    def _completed(
        self, given: dict[str, Any], fed: dict[str, Any], sizes: Mapping[str, int]
    ) -> tuple[dict[str, Any], list[SharedSize]]:
        """The values for a first call, and their ties to the feeds."""
        layout = self.layout
        values = self._spread(given, layout.call_rows(fed) or 1) if self.constants else dict(given)
        constants = {name: values[name] for name in self.constants}
        known = layout.named_sizes(values) | dict(sizes)
        for name in self.state_names:
            if name not in values:
                values[name] = self.first_value(name, fed | constants, known)
        if self.engines.dims == "ignore":
            return values, []
        if not self.state_names.isdisjoint(given):
            layout.require_whole(values)
        return values, layout.ties(values, fed)

    @cached_property
    def _names_with_lengths(self) -> set[str]:
        """The values whose declared sizes exporters tie wrongly."""
        lengths = self.layout.lengths
        return {*lengths, *(output for output, name in self.pairs.items() if name in lengths)}

    def _following(self, results: list[Any], values: dict[str, Any]) -> dict[str, Any]:
        if self._call.on_device:
            engine = self._call.target.engine
            results = [engine.adopt(value) or value for value in results]
        state = dict(zip(self.state_names, results, strict=True))
        if self._switch is not None:  # Once it has its cache, it returns an empty one for the encoder.
            state = {name: value for name, value in state.items() if 0 not in value.shape}
        return state if len(state) == len(values) else values | state


def on_the_host(value: Any) -> Any:
    """A value as numpy has it, wherever the runtime keeps it."""
    if isinstance(value, Resident):
        value = value.handle
    return from_ort(value) if is_ort_value(value) else value


def _on_the_host(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: on_the_host(value) for name, value in values.items()}
