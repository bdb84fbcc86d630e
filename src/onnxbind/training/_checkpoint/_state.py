"""The one owner of all that training changes. A `Checkpoint` shows it, and sessions work on it."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from onnxbind._util import shortened
from onnxbind.errors import ExecutionError, Problem, ValidationError
from onnxbind.training._checkpoint._format import Contents, OptimizerState, Property
from onnxbind.training._checkpoint._turns import SignalsHeld, Turns
from onnxbind.training._flat import Array, FlatArrays, Specs, is_narrow
from onnxbind.typeinfo import ElementType

# Our own entries travel as properties, which onnxruntime-training keeps when it saves the file again.
OWN_PREFIX = "onnxbind."

# Entries that describe the optimizer's state, and are left out of a file with it.
_MASTERS = "master_weights"  # The last moment of each narrow parameter is its master copy.
_OPTIMIZER = "optimizer"  # The name of a third party's optimizer.
_BASE = "base"

_PICKLED = (
    "arrays",
    "trainable",
    "frozen",
    "missing",
    "unshaped",
    "optimizer",
    "properties",
    "counters",
    "texts",
)


class _Snapshot(NamedTuple):
    arrays: dict[str, Array]
    counters: dict[str, int]


class TrainingState:
    """Parameters, optimizer state and counters, shared by every session that is opened on them.

    Attributes:
        arrays: The parameters. A trainable one moves once, into flat memory, before anyone else gets it.
        missing: The parameters of a nominal checkpoint that have no value yet.
        unshaped: Those of `missing` whose shape no session has given either.
        properties: The caller's own values.
        counters, texts: Our own, such as the place in dropout's stream and the digest of the base.
        homes: The flat memory of each trainable parameter that has moved.
        moments: The optimizer's moments, laid out like the parameters, once a session has an optimizer.
        masters: The float32 copies of narrow parameters, likewise.
        lock: Held for each step and each save.
        is_torn: Whether an update has begun and not ended.
    """

    def __init__(self, arrays: dict[str, Array], frozen: Collection[str] = ()) -> None:
        self.arrays = arrays
        self.trainable = tuple(name for name in arrays if name not in frozen)
        self.frozen = tuple(name for name in arrays if name in frozen)
        self.missing: set[str] = set()
        self.unshaped: set[str] = set()
        self.optimizer: OptimizerState | None = None
        self.properties: dict[str, Property] = {}
        self.counters: dict[str, int] = {}
        self.texts: dict[str, str] = {}
        self.homes: dict[str, FlatArrays] = {}
        self.moments: list[FlatArrays] | None = None
        self.masters: FlatArrays | None = None
        self.lock = Turns()
        self.is_torn = False
        self._block: FlatArrays | None = None
        self._rounded: dict[str, Array] = {}  # What each master was last rounded to.
        self._before_step: _Snapshot | None = None

    # Parameters

    def trainable_specs(self) -> Specs:
        return {name: (self.arrays[name].dtype, self.arrays[name].shape) for name in self.trainable}

    def live_array(self, name: str) -> Array:
        """The array that holds a parameter from now on."""
        if name not in self.homes and not self.arrays[name].dtype.hasobject:
            with self.lock.turn():
                self._move_home(name)
        return self.arrays[name]

    def _move_home(self, name: str) -> None:
        array = self.arrays[name]
        if self._block is None and (not self.unshaped or self.unshaped.isdisjoint(self.trainable)):
            specs = self.trainable_specs()
            self._block = FlatArrays({key: spec for key, spec in specs.items() if not spec[0].hasobject})
        home = self._block
        if home is None and name in self.trainable:  # Its place hangs on shapes that are still unknown.
            home = FlatArrays({name: (array.dtype, array.shape)})
        if home is None or name not in home.views or name in self.homes:
            return
        if name not in self.missing:
            np.copyto(home.views[name], array)
        self.arrays[name], self.homes[name] = home.views[name], home

    def settle(self, specs: Specs) -> None:
        """Give the parameters of `specs`, which the caller has checked, the arrays that they will keep."""
        with self.lock.turn():
            for name in self.unshaped & specs.keys():
                dtype, shape = specs[name]
                self.arrays[name] = np.zeros(shape, dtype)
                self.unshaped.discard(name)
            for name in self.trainable:
                self.live_array(name)

    def assign(self, values: Mapping[str, Array]) -> None:
        """Set parameters, all in one turn. The caller has checked types and shapes."""
        with self.lock.turn(), SignalsHeld():
            for name, value in values.items():
                if name in self.unshaped:
                    self.arrays[name] = np.array(value, order="C")
                else:
                    np.copyto(self.arrays[name], value)
                self.missing.discard(name)
                self.unshaped.discard(name)
            if self.masters is not None:
                for name in self._rounded.keys() & values.keys():
                    np.copyto(self.masters.views[name], values[name])
                    np.copyto(self._rounded[name], values[name])

    def require_whole(self) -> None:
        if self.is_torn:
            raise ExecutionError(
                "an optimizer step failed when it was half done, so the parameters are of two steps; "
                "load the last checkpoint that was saved"
            )

    def bind_base(self, digest: str | None) -> None:
        """Record which frozen weights these parameters go with, and refuse any others."""
        if digest is None:
            return
        known = self.texts.setdefault(_BASE, digest)
        if known != digest:
            note = "it was trained on other frozen weights; open it with the artifacts that it came from"
            expected, actual = (f"one for the base {text[:19]}" for text in (digest, known))
            raise ValidationError(Problem("checkpoint", expected, actual, note))

    # Optimizer state

    def bind_moments(self, count: int, learning_rate: float, title: str, foreign_name: str | None) -> None:
        """Lay out `count` moments and the master copies like the parameters, keeping what they held.

        `title` names the optimizer in errors. A `foreign_name` is kept, to tell its moments from others'.
        """
        saved = self.optimizer
        problem = None if saved is None else self._moments_problem(saved, count, title, foreign_name)
        if saved is not None and saved.step and problem is not None:
            raise ValidationError(problem)
        if saved is None:
            saved = OptimizerState(0, learning_rate, {})
        elif problem is not None:
            saved.initial_learning_rate, saved.moments = learning_rate, {}
        elif self.moments is not None:
            return
        specs = self.trainable_specs()
        self.moments = [FlatArrays(specs, working=True) for _ in range(count)]
        self.masters = FlatArrays(specs, working=True)  # Only the narrow parameters' pages are ever touched.
        for name, (dtype, _) in specs.items():
            views = [moment.views[name] for moment in self.moments]
            if is_narrow(dtype):
                views.append(self.masters.views[name])
                np.copyto(views[-1], self.arrays[name])
            for view, kept in zip(views, saved.moments.get(name, ()), strict=False):
                np.copyto(view, kept, casting="unsafe")
            if is_narrow(dtype):
                self._rounded[name] = views[-1].astype(dtype)
                self.counters[_MASTERS] = 1
            saved.moments[name] = views
        self.optimizer = saved
        self.texts.pop(_OPTIMIZER, None)
        if foreign_name is not None:
            self.texts[_OPTIMIZER] = foreign_name

    def _moments_problem(
        self, saved: OptimizerState, count: int, title: str, foreign_name: str | None
    ) -> Problem | None:
        remedy = "to change optimizer, save the checkpoint with optimizer_state=False"
        if self.texts.get(_OPTIMIZER) != foreign_name:
            writer = self.texts.get(_OPTIMIZER, "AdamW or SGD")
            return Problem("optimizer state", f"{title}'s", f"that of {writer}", remedy)
        for name, (dtype, shape) in self.trainable_specs().items():
            moments = saved.moments.get(name, [])
            if is_narrow(dtype) and _MASTERS in self.counters:
                moments = moments[:-1]
            if len(moments) != count or not all(_fits(moment, shape) for moment in moments):
                return Problem(
                    f"optimizer state of {name!r}",
                    f"{title}'s {count} moment(s) of shape {list(shape)}",
                    f"{len(moments)} of shape {[list(moment.shape) for moment in moments]}",
                    remedy,
                )
        return None

    def refresh_masters(self) -> None:
        """Take into the master copies what the caller has written into the live arrays."""
        for name, rounded in self._rounded.items():
            assert self.masters is not None
            bits = f"u{rounded.itemsize}"
            changed = self.arrays[name].view(bits) != rounded.view(bits)
            if changed.any():
                np.copyto(self.masters.views[name], self.arrays[name], where=changed)

    def round_masters(self) -> None:
        """Set each narrow parameter to the value nearest its master copy."""
        for name, rounded in self._rounded.items():
            assert self.masters is not None
            np.copyto(rounded, self.masters.views[name], casting="unsafe")
            np.copyto(self.arrays[name], rounded)

    # Steps of several batches

    @contextmanager
    def whole_step(self, statistics: Iterable[str]) -> Iterator[None]:
        """Undo what the block does to the running `statistics` and the counters, unless it calls `end_step`.

        Until then, a save from another thread also gets them as they were.
        """
        with self.lock.turn():
            copies = {name: self.arrays[name].copy() for name in statistics}
            self._before_step = _Snapshot(copies, dict(self.counters))
        try:
            yield
        finally:
            if self._before_step is not None:
                with self.lock.turn(), SignalsHeld():
                    self.undo_step()

    def end_step(self) -> None:
        self._before_step = None

    def undo_step(self) -> None:
        assert self._before_step is not None
        for name, value in self._before_step.arrays.items():
            np.copyto(self.arrays[name], value)
        self.counters.clear()
        self.counters.update(self._before_step.counters)
        self._before_step = None

    # Files and pickles

    def take_over(self, contents: Contents) -> None:
        """Take all but the parameters from a file's contents."""
        self.optimizer = contents.optimizer
        if contents.nominal:
            self.missing.update(self.arrays)
            self.unshaped.update(self.arrays)
        for name, value in contents.properties.items():
            if name.startswith(OWN_PREFIX) and isinstance(value, int):
                self.counters[name.removeprefix(OWN_PREFIX)] = value
            elif name.startswith(OWN_PREFIX) and isinstance(value, str):
                self.texts[name.removeprefix(OWN_PREFIX)] = value
            else:
                self.properties[name] = value

    def contents(self, optimizer_state: bool, nominal: bool) -> Contents:
        """What a file is to hold. The arrays are the live ones, so the caller holds the lock."""
        self.require_whole()
        if not nominal and 0 < len(self.missing) < len(self.arrays):
            actual = f"none for {shortened(str(sorted(self.missing)))}"
            note = "a file holds the values of all parameters or of none"
            raise ValidationError(Problem("parameters", "a value for each", actual, note))
        nominal = nominal or bool(self.missing)
        settled = self._before_step or _Snapshot({}, self.counters)
        arrays = self.arrays | settled.arrays
        own: dict[str, Property] = {name: int(value) for name, value in sorted(settled.counters.items())}
        own.update(sorted(self.texts.items()))
        optimizer = self.optimizer
        if nominal or not optimizer_state:
            optimizer = None
            own = {name: value for name, value in own.items() if name not in (_MASTERS, _OPTIMIZER)}
        return Contents(
            trainable={name: arrays[name] for name in self.trainable},
            frozen={name: arrays[name] for name in self.frozen},
            nominal=nominal,
            optimizer=optimizer,
            properties=self.properties | {OWN_PREFIX + name: value for name, value in own.items()},
        )

    def __getstate__(self) -> dict[str, Any]:
        with self.lock.ahead_of_steps():
            self.require_whole()
            fields = {name: getattr(self, name) for name in _PICKLED}
            if self._before_step is not None:
                fields["arrays"] = self.arrays | self._before_step.arrays
                fields["counters"] = self._before_step.counters
            return copy.deepcopy(fields)  # Pickle reads the arrays after the lock is released.

    def __setstate__(self, fields: dict[str, Any]) -> None:
        TrainingState.__init__(self, {})
        vars(self).update(fields)


def _fits(moment: Array, shape: tuple[int, ...]) -> bool:
    return moment.shape == shape and ElementType.from_dtype(moment.dtype).is_floating
