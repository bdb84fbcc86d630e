"""Verifying the changes to a model's boundary: its names, types, sizes and outputs.

Both models make calls that the original takes, and must agree. Then the edited model runs at new sizes of
each dimension that the edit has freed. Those calls also show what its outputs should be declared as.
"""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from onnxbind.editing._bench import Bench, EditFails, require_working
from onnxbind.editing._casts import cast, seen_misfit
from onnxbind.editing._changes import ModelEditor
from onnxbind.editing._declaring import declare_outputs, observed_outputs, without_output_sizes
from onnxbind.editing._extents import state_extents
from onnxbind.errors import Problem, ValidationError
from onnxbind.typeinfo import ElementType, Signature, TypeInfo, fixed_size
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
    """Holds the model of an `editor` to its original."""

    def __init__(self, bench: Bench, editor: ModelEditor) -> None:
        self._bench = bench
        self._editor = editor
        self._original = editor.original
        self._edited = editor.model
        self._old = Signature.from_model(editor.original, derive=True)
        self._new = Signature.from_model(editor.model, derive=True)
        self._space = Space(self._new, known=KnownValues([editor.model.graph]))
        self._freed = self._freed_sizes()

    def run(self, real: Values | None) -> None:
        """Raise unless the models agree and the freed sizes work. Then declare what the calls have shown."""
        bench = self._bench
        model = self._edited
        is_resized = self._editor.is_resized
        untyped = [name for name, info in self._new.outputs.items() if info is None]
        bench.load_original(self._original)
        bench.load_edited(without_output_sizes(model) if is_resized else model)
        calls, before = bench.calls(model, self._shared_signature(), self._run_original, self._shared(real))
        trials = [bench.run_edited(model, call, self._space) for call in calls]
        actual = [trial.reply.outputs for trial in trials]
        if real is not None:
            trials.append(bench.run_edited(model, real, self._space))
        if is_resized or untyped:
            trials += self._at_other_sizes(calls[0], real)
        # This comes after the calls, as it may load other models in the workers.
        self._require_agreement(calls, before, actual)
        if self._freed:
            trials = state_extents(bench, model, self._freed, real, trials)
        observed = observed_outputs(model, self._space, trials, is_audited=bool(self._freed))
        declare_outputs(model, observed if is_resized else {name: observed[name] for name in untyped})

    def _freed_sizes(self) -> dict[str, int]:
        """The variables of the edited model that were fixed in the original, with that size."""
        freed = {}
        for name, info in self._space.inputs.items():
            for was, dim in zip(dims_of(self._old.inputs[self._old_name(name)]), dims_of(info), strict=False):
                size = fixed_size(was)
                if size is not None and fixed_size(dim) not in (None, size):
                    note = "free the axis under a name first, and then fix that name in a second edit"
                    raise ValidationError(Problem(name, f"the size {size} or a free one", str(dim), note))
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
        return self._editor.old_names.get(name, name)

    def _run_original(self, feeds: Values) -> Reply:
        olds = {}
        for name, value in feeds.items():
            is_cast = name in self._editor.casts
            try:
                olds[self._old_name(name)] = cast(value, self._editor.casts[name][0]) if is_cast else value
            except ValueError as error:  # A text that is no number.
                return Reply(failure=f"{name}: {error}")
        return self._bench.before.probe(olds)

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

    def _require_agreement(
        self, calls: Sequence[Values], before: Sequence[Values], actual: Sequence[Values]
    ) -> None:
        repeated = self._run_original(calls[0]).outputs or before[0]
        uncast = [self._renamed(outputs) for outputs in (*before, repeated)]
        for name in [name for name in self._editor.casts if name in self._new.outputs]:
            _, new = self._editor.casts[name]
            if misfit := seen_misfit(name, [each[name] for each in uncast], new):
                raise EditFails(misfit)
        *expected, again = map(self._in_compared_types, uncast)
        trusted = self._bench.run_of(self._edited, calls, expected)
        self._bench.require_agreement(trusted, [self._in_compared_types(each) for each in actual], again)

    def _in_compared_types(self, outputs: Values) -> Values:
        """Each cast output in its new type. Text is read back as numbers, which have many spellings."""
        result = dict(outputs)
        for name, (old, new) in self._editor.casts.items():
            if name in result:
                result[name] = cast(result[name], old if new is ElementType.STRING else new)
        return result

    def _renamed(self, outputs: Values) -> Values:
        """The outputs of the original under their new names, and as matrices where a ZipMap was removed."""
        keys = self._editor.keys
        olds = {name: self._old_name(name) for name in self._new.outputs}
        return {
            name: _matrix(outputs[old], keys[old]) if old in keys else outputs[old]
            for name, old in olds.items()
        }


def _matrix(rows: list[dict[Any, float]], keys: Sequence[str | int]) -> Any:
    return np.array([[row[key] for key in keys] for row in rows], np.float32).reshape(-1, len(keys))
