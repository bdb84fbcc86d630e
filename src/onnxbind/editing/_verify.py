"""Verifying the changes to a model's boundary: its names, types, sizes and outputs.

Both models make calls that the original takes, and must agree. Then the edited model runs at new sizes of each
dimension that the edit has freed. Those calls also show what its outputs should be declared as.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from onnx import ModelProto

from onnxbind.auditing import observed_type
from onnxbind.editing._bench import Bench, EditFails, require_working
from onnxbind.editing._casts import cast, casts_between, seen_misfits
from onnxbind.editing._declaring import without_chance, without_output_sizes
from onnxbind.typeinfo import Dim, Signature, TypeInfo, fixed_size
from onnxbind.workers import (
    KnownValues,
    Reply,
    Space,
    Trial,
    Trials,
    Values,
    dims_of,
    resized,
    with_dims,
)


class BoundaryCheck:
    """`old_names` has the original's name for each input and output that was renamed."""

    def __init__(
        self, bench: Bench, original: ModelProto, edited: ModelProto, old_names: Mapping[str, str]
    ) -> None:
        self._bench = bench
        self._original = original
        self._edited = edited
        self._old_names = old_names
        self._old = Signature.from_model(original, derive=True)
        self._new = Signature.from_model(edited, derive=True)
        self._space = Space(self._new, known=KnownValues([edited.graph]))
        self._freed = self._freed_sizes()

    def run(self, real: Values | None, *, is_resized: bool) -> dict[str, TypeInfo | None]:
        """Raise unless the models agree and the freed sizes work. Gives the outputs' types, as observed."""
        bench = self._bench
        bench.load(bench.before, self._original).raise_failure()
        bench.load_edited(without_output_sizes(self._edited) if is_resized else self._edited)
        calls = bench.calls(self._edited, self._shared_signature(), self._run_original, self._shared(real))
        trials = [bench.run_edited(self._edited, call, self._space) for call in calls]
        actual = [trial.reply.outputs for trial in trials]
        if real is not None:
            trials.append(bench.run_edited(self._edited, real, self._space))
        if is_resized or None in self._new.outputs.values():
            trials += self._at_other_sizes(calls[0], real)
        self._require_agreement(calls, actual)  # It comes last, as it may load other models in the workers.
        observed = {name: self._observed(name, info, trials) for name, info in self._new.outputs.items()}
        return without_chance(self._edited, self._new.outputs, observed)

    def _freed_sizes(self) -> dict[str, int]:
        """The variables of the edited model that were fixed in the original, with that size."""
        freed = {}
        for name, info in self._space.inputs.items():
            for was, dim in zip(dims_of(self._old.inputs[self._old_name(name)]), dims_of(info), strict=False):
                size = fixed_size(was)
                if size is not None and dim in self._space.variables:
                    freed[str(dim)] = size
        return freed

    def _shared_signature(self) -> Signature:
        """That of the edited model, with the sizes that the original fixes."""

        def shared(name: str) -> TypeInfo | None:
            dims = dims_of(self._space.inputs[name])
            return with_dims(self._new.inputs[name], lambda axis, dim: self._freed.get(str(dims[axis]), dim))

        return attrs.evolve(self._new, inputs={name: shared(name) for name in self._new.inputs})

    def _shared(self, real: Values | None) -> Values | None:
        if real is None or not self._freed:
            return real
        return resized(real, self._space, {**self._space.sizes_in(real), **self._freed})

    def _old_name(self, name: str) -> str:
        return self._old_names.get(name, name)

    def _run_original(self, feeds: Values) -> Reply:
        types = self._old.inputs | self._old.overridable
        olds = {self._old_name(name): value for name, value in feeds.items()}
        reply = self._bench.before.probe({name: cast(value, types[name]) for name, value in olds.items()})
        if reply.node is None:
            return reply
        return reply._replace(node=self._place_in_edited(reply.node))

    def _place_in_edited(self, place: int) -> int | None:
        """The casts of the inputs come before the original's nodes."""
        old = {name: self._old.inputs[self._old_name(name)] for name in self._new.inputs}
        place += len(casts_between(old, self._new.inputs))
        return place if place < len(self._edited.graph.node) else None

    def _at_other_sizes(self, call: Values, real: Values | None) -> list[Trial]:
        """A freed size must work at others. Every size is varied, to see which of them the outputs follow."""
        trials = Trials(self._space, self._bench.after.probe, call, real=real)
        base = self._space.sizes_in(call)
        for name, size in base.items():
            for other in self._new_sizes(name, size):
                trial = trials.at({**base, name: other})
                if name in self._freed:
                    require_working(self._edited, trial)
            trials.at({**base, name: size + self._space.step(name)})
        return trials.working()

    def _new_sizes(self, name: str, size: int) -> list[int]:
        """Both a double and a triple, since a network that halves its input takes only multiples."""
        wanted = (2 * max(size, 1), 3 * max(size, 1))
        low, high = self._space.bounds(name)
        sizes = [each for each in wanted if low <= each <= high] or [max(size // 2, 1), *wanted]
        return [self._space.nearest({name: each})[name] for each in sizes]

    def _require_agreement(self, calls: Sequence[Values], actual: Sequence[Values]) -> None:
        before = [self._run_original(call).outputs for call in (*calls, calls[0])]
        old = {name: self._old.outputs[self._old_name(name)] for name in self._new.outputs}
        misfits = [
            problem
            for name, element_type in casts_between(old, self._new.outputs).items()
            for problem in seen_misfits(
                name, [each[self._old_name(name)] for each in before if each], element_type
            )
        ]
        if misfits:
            raise EditFails(misfits)
        *expected, again = (self._as_edited(outputs, actual[0]) for outputs in before)
        kept = [
            place for place, outputs in enumerate(expected) if outputs
        ]  # A random model may fail at times.
        trusted = self._bench.run_of(self._edited, calls, expected).only(kept)
        self._bench.require_agreement(trusted, [actual[place] for place in kept], again)

    def _as_edited(self, outputs: Values, like: Values) -> Values:
        """The outputs of the original, in the form that the edit should give them."""
        result = {}
        for name, info in self._new.outputs.items() if outputs else ():
            value = outputs[self._old_name(name)]
            if isinstance(value, list) and isinstance(like[name], np.ndarray):
                value = _matrix(value)
            result[name] = cast(value, info)
        return result

    def _observed(self, name: str, declared: TypeInfo | None, trials: list[Trial]) -> TypeInfo | None:
        def without_made_up_names(_: int, dim: Dim) -> Dim:
            return None if dim in self._space.unnamed else dim

        return with_dims(observed_type(name, declared, trials), without_made_up_names)


def _matrix(rows: list[dict[Any, float]]) -> Any:
    return np.array([list(row.values()) for row in rows], np.float32)
