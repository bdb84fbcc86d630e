"""Freeing a batch, and verifying that each of its rows is what the original gives for that row alone."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from onnx import ModelProto

from onnxbind._util import listed
from onnxbind.editing._batch._axes import FreedBatch
from onnxbind.editing._batch._rewriting import Rewritten, RowAxis, rewritten
from onnxbind.editing._batch._scope import CannotBatch, described
from onnxbind.editing._bench import Bench, EditFails, failed
from onnxbind.editing._declaring import declare_outputs, observed_outputs, without_output_sizes
from onnxbind.errors import ExecutionError, Problem, ValidationError
from onnxbind.graphs import fresh_name
from onnxbind.typeinfo import Signature, TypeInfo
from onnxbind.values import dimension_names
from onnxbind.workers import KnownValues, Reply, Space, Trials, Values, resized, with_dims

_GROUPS = "groups"
_MOST_SIZES_OF_ONE = 4
_ROWS_OF_A_REAL_CALL = 3


class BatchFreeing:
    """`held` is the model with the traced number of rows. A `real` call may have any number."""

    def __init__(self, bench: Bench, held: ModelProto, batch: FreedBatch, real: Values | None) -> None:
        self._bench = bench
        self._held = held
        self._batch = batch
        if real is not None and self._count(real) < _ROWS_OF_A_REAL_CALL:
            real = rows_in(real, batch, range(_ROWS_OF_A_REAL_CALL))
        bench.load_original(held)
        signature = self._signature()
        self._calls, self._expected = bench.calls(held, signature, self._run_in_groups, real)
        self._space = Space(signature)

    def rewrite(self) -> Rewritten:
        """It traces the call whose other sizes are largest, since a size of 0 or 1 hides what it is."""
        group = max((next(self._groups(call)) for call in self._calls), key=_fullness)
        try:
            return rewritten(self._held, self._batch, group, self._run)
        except CannotBatch as obstacle:
            raise self._cannot(str(obstacle)) from None
        except ExecutionError as error:
            raise self._cannot(f"a call fails unless the runtime optimises it: {error}") from None

    def _run(self, model: ModelProto, feeds: Values) -> Values:
        return self._bench.open(model)(feeds)

    def verify(self, result: Rewritten) -> None:
        """Raise unless the rows agree. The outputs are then declared as the calls have shown them."""
        bench = self._bench
        bench.load_edited(without_output_sizes(result.model))
        space = Space(Signature.from_model(result.model))
        self._add_sizes_of_one(result)
        trials = [bench.run_edited(result.model, call, space) for call in self._calls]
        groups = [group for call in self._calls for group in self._groups(call)]
        expected = [outputs for results in self._expected for outputs in results[_GROUPS]]
        actual = [
            outputs
            for trial, call in zip(trials, self._calls, strict=True)
            for outputs in self._groups_in(trial.reply.outputs, result, call)
        ]
        again = bench.before.run(groups[0]).outputs
        try:
            blind = bench.require_agreement(bench.run_of(self._held, groups, expected), actual, again)
        except EditFails:
            if not result.remarks.sampled:
                raise
            suspects = described(result.remarks.sampled)
            raise self._cannot(f"the traced rows are not alike in {suspects}") from None
        if result.outputs and result.outputs.keys() <= blind:
            unseen = listed(result.outputs)
            raise failed(f"gave nothing to compare in {unseen}; give inputs that do, or turn the check off")
        declare_outputs(result.model, observed_outputs(result.model, space, trials))

    def _cannot(self, cause: str) -> EditFails:
        expected = f"a model that can take a batch in {listed(self._batch.inputs)}"
        note = "if the axis holds steps and not rows, give it a name such as 'seq' or 'length'"
        is_surely_a_batch = "batch" in (self._batch.name or "").lower()
        return EditFails(Problem("", expected, f"one in which {cause}", "" if is_surely_a_batch else note))

    def _signature(self) -> Signature:
        """That of the calls: the held model's, with a few rows."""
        signature = Signature.from_model(self._held, derive=True)
        name = fresh_name("batch", {*signature.inputs, *dimension_names(signature.inputs.values())})
        inputs = {
            each: _with_dim(signature.inputs[each], axis, name) for each, axis in self._batch.inputs.items()
        }
        constraints = attrs.evolve(
            signature.constraints, ranges={**signature.constraints.ranges, name: (1, None)}
        )
        return attrs.evolve(signature, inputs={**signature.inputs, **inputs}, constraints=constraints)

    def _add_sizes_of_one(self, result: Rewritten) -> None:
        """A size of 1 may be squeezed away, and then the graph has other ranks than were traced."""
        space = self._space
        sizes = space.sizes_in(self._calls[0])
        rows = {space.shapes[name][axis] for name, axis in self._batch.inputs.items()}
        others = [name for name in sizes if name not in rows and space.allows({name: 1})]
        for name in others[:_MOST_SIZES_OF_ONE]:
            call = resized(self._calls[0], space, {**sizes, name: 1})
            before = self._run_in_groups(call)
            if before.failure:
                continue
            after = self._bench.after.run(call).outputs
            expected = before.outputs[_GROUPS][0]
            if not after or _ranks(self._groups_in(after, result, call)[0]) != _ranks(expected):
                raise self._cannot(
                    f"the graph has other ranks where {name} is 1; state a range from 2 for it"
                )
            self._calls.append(call)
            self._expected.append(before.outputs)

    def _groups_in(self, outputs: Values, result: Rewritten, call: Values) -> list[Values]:
        """The outputs of the rewritten model, as those of each call that the held one makes for `call`."""
        count = self._count(call)
        return [_rows_of_outputs(outputs, result.outputs, count, picks) for picks in self._picks(count)]

    def _run_in_groups(self, call: Values) -> Reply:
        """The one output of the reply lists the outputs of the groups."""
        results = []
        for group in self._groups(call):
            reply = self._bench.before.probe(group)
            if reply.failure:
                return reply
            results.append(dict(reply.outputs))
        return Reply({_GROUPS: results})

    def _count(self, call: Values) -> int:
        name, axis = next(iter(self._batch.inputs.items()))
        return int(call[name].shape[axis])

    def _picks(self, count: int) -> list[list[int]]:
        """The rows of each call of the held model. The last call is filled up from the first rows."""
        size = self._batch.traced
        return [[row % count for row in range(start, start + size)] for start in range(0, count, size)]

    def _groups(self, call: Values) -> Iterator[Values]:
        return (rows_in(call, self._batch, picks) for picks in self._picks(self._count(call)))


def pinned_batch(
    bench: Bench, model: ModelProto, batch: FreedBatch, real: Values | None
) -> FreedBatch | None:
    """The batch with its traced size, if the model declares any size but works with only that one."""
    bench.load_original(model)
    space = Space(Signature.from_model(model, derive=True), known=KnownValues([model.graph]))
    trials = Trials(space, bench.before.probe, real=real)
    first = trials.first_working(model.graph, {})
    name = str(batch.name)
    size = first.sizes[name]
    others = [trials.at({**first.sizes, name: other}) for other in (size + 1, 2 * size + 1, 4 * size)]
    is_pinned = first.works and all(other.was_made and not other.works for other in others)
    return batch._replace(traced=size) if is_pinned else None


def rows_in(call: Values, batch: FreedBatch, picks: Sequence[int]) -> dict[str, Any]:
    """The call with these rows in each input that has the batch. Past the last row come the first again."""
    for name, axis in batch.inputs.items():
        if not call[name].shape[axis]:
            raise ValidationError(Problem(name, "a call with at least one row", "one with none"))
    rows = {name: call[name].take(picks, axis, mode="wrap") for name, axis in batch.inputs.items()}
    return {**call, **rows}


def _with_dim(info: TypeInfo | None, place: int, name: str) -> TypeInfo | None:
    return with_dims(info, lambda axis, dim: name if axis == place else dim)


def _ranks(outputs: Values) -> dict[str, int]:
    return {name: value.ndim for name, value in outputs.items() if isinstance(value, np.ndarray)}


def _fullness(call: Values) -> tuple[int, int]:
    sizes = [size for value in call.values() for size in getattr(value, "shape", ())]
    return sum(min(size, 2) for size in sizes), sum(sizes)


def _rows_of_outputs(outputs: Values, axes: Mapping[str, RowAxis], count: int, picks: list[int]) -> Values:
    return {
        name: _rows_of_output(value, axes[name], count, picks) if name in axes else value
        for name, value in outputs.items()
    }


def _rows_of_output(value: Any, where: RowAxis, count: int, picks: list[int]) -> Any:
    if isinstance(value, list) and not any(isinstance(item, dict) for item in value):
        return [_rows_of_output(item, where, count, picks) for item in value]
    if isinstance(value, list):
        return [item for row in picks for item in np.array_split(np.array(value), count)[row]]
    rows = np.array_split(value, count, where.axis)
    picked = np.concatenate([rows[row] for row in picks], where.axis)
    return picked.reshape(picked.shape[1:]) if where.is_new and len(picked) == 1 else picked
