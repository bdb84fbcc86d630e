"""Running a model over a table of any length.

The table is read in blocks, and each block is cut into batches of results. A batch is one call, or several
where the model fixes the number of its rows; a call that is short of rows is then padded.
"""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from onnxbind._util import warn
from onnxbind.errors import ExecutionError, Problem, ValidationError
from onnxbind.graphs import remove_zipmaps
from onnxbind.sessions._call import Call, distinct_names
from onnxbind.sessions._engines import Engines
from onnxbind.tables import (
    Block,
    CsvChoices,
    TableRequest,
    TableSource,
    as_reader,
    joined,
    record_batch,
    result_columns,
)
from onnxbind.typeinfo import (
    MapInfo,
    OptionalInfo,
    SequenceInfo,
    Signature,
    TensorInfo,
    TypeInfo,
    fixed_size,
    without_optional,
)
from onnxbind.values import FeedChecker, size_rule


class TableRun:
    """One pass over a table."""

    def __init__(
        self,
        engines: Engines,
        table: object,
        outputs: tuple[str, ...],
        *,
        keep: Sequence[str],
        fill: Mapping[str, Any],
        batch_size: int,
        choices: CsvChoices,
        timeout: float | None,
    ) -> None:
        if type(batch_size) is not int or batch_size < 1:
            raise ValidationError(Problem("batch_size", "a positive whole number", repr(batch_size)))
        self._file = table if isinstance(table, str | os.PathLike) else None
        self._prefix = "" if self._file is None else f"{os.fspath(self._file)}: "
        self._keep = distinct_names(keep, "keep")
        self._outputs = outputs
        self._batch_size = batch_size
        self._timeout = timeout
        self._engines, self._keys = _without_maps(engines, outputs)
        needed = engines.needs(outputs).inputs
        inputs = {name: info for name, info in engines.signature.inputs.items() if name in needed}
        self._signature = attrs.evolve(engines.signature, inputs=inputs, overridable={})
        self._fixed_rows = _rows_for_each_call(inputs)
        self._row_step = self._fixed_rows or _multiple_of_rows(self._signature)
        # The number of rows is checked by the call, after a short batch has been padded.
        free = attrs.evolve(
            self._signature, inputs={name: _with_any_rows(info) for name, info in inputs.items()}
        )
        self._check = FeedChecker(free, dims="ignore", strict=engines.strict).check
        self._call = Call(self._engines, tuple(inputs), outputs, ())
        request = TableRequest(self._signature, self._keep, fill)
        self._source = TableSource(table, request, choices, batch_size, self._warn)

    def reader(self, progress: Callable[[int, float], object] | None) -> Any:
        return as_reader(self._batches(progress), self._file, self._prefix)

    def _warn(self, note: str) -> None:
        warn(UserWarning(self._prefix + note))

    def _batches(self, progress: Callable[[int, float], object] | None) -> Iterator[Any]:
        """At least one, which may be empty."""
        done = 0
        try:
            for block in self._source.blocks():
                for start, stop in _spans(0, block.rows, self._batch_size):
                    calls = _spans(start, stop, self._fixed_rows or self._batch_size)
                    parts = [self._run(block, *span) for span in calls]
                    done += stop - start
                    if progress is not None:
                        progress(done, self._source.progress)
                    yield from joined(parts)
        except ValidationError as error:
            raise error.under(self._prefix) from None
        if not done:  # Many models cannot run on no rows.
            declared = self._engines.signature.outputs
            yield self._as_batch(block.kept, [_no_rows(declared[name]) for name in self._outputs], 0)

    def _run(self, block: Block, start: int, stop: int) -> Any:
        rows = stop - start
        missing = -rows % self._row_step
        feeds = block.feeds(start, stop, self._signature, self._engines.strict, self._check).values
        if missing:
            feeds = {name: _padded(value, rows + missing) for name, value in feeds.items()}
        try:
            results = self._call.run_with(feeds, None, self._timeout, None)
        except ExecutionError as error:
            where = f"{self._prefix}{block.place(start)} to {block.place(stop - 1)}"
            raise type(error)(f"{where}: {error}") from error
        if missing:
            results = [result[:rows] for result in results]
        return self._as_batch([column.slice(start, rows) for column in block.kept], results, rows)

    def _as_batch(self, kept: list[Any], results: list[Any], rows: int) -> Any:
        columns = list(zip(self._keep, kept, strict=True))
        for name, value in zip(self._outputs, results, strict=True):
            columns += result_columns(name, value, rows, self._signature.outputs[name], self._keys.get(name))
        return record_batch(columns)


def _multiple_of_rows(signature: Signature) -> int:
    shapes = [info.shape for info in signature.inputs.values() if isinstance(info, TensorInfo) and info.shape]
    return math.lcm(*(size_rule(shape[0], signature.constraints, {}).step for shape in shapes))


def _spans(start: int, stop: int, size: int) -> Iterator[tuple[int, int]]:
    for first in range(start, stop, size):
        yield first, min(first + size, stop)


def _no_rows(info: TypeInfo | None) -> Any:
    if not isinstance(info, TensorInfo):
        return []
    row_shape = [fixed_size(dim) or 1 for dim in (info.shape or ())[1:]]
    return np.empty([0, *row_shape], info.element_type.dtype)


def _without_maps(engines: Engines, outputs: Sequence[str]) -> tuple[Engines, dict[str, list[str | int]]]:
    """The model with a matrix for each ZipMap, whose dicts would take most of the time; and their keys."""
    stored = engines.loaded()[0]
    has_sequence = any(isinstance(engines.signature.outputs[name], SequenceInfo) for name in outputs)
    if stored.is_ort_format or not has_sequence:
        return engines, {}
    model = stored.parse()
    keys = remove_zipmaps(model, outputs)
    if not keys:
        return engines, {}
    part = engines.for_part(model)
    part.reported = engines.reported
    engines.close_with(part)
    return part, keys


def _rows_for_each_call(inputs: Mapping[str, TypeInfo | None]) -> int:
    """How many rows a call takes if the model fixes that, and else 0."""
    for declared in inputs.values():
        info = without_optional(declared)
        if isinstance(info, MapInfo) or (isinstance(info, TensorInfo) and info.shape == ()):
            return 1
        if isinstance(info, TensorInfo) and info.shape and (rows := fixed_size(info.shape[0])):
            return rows
    return 0


def _with_any_rows(info: TypeInfo | None) -> TypeInfo | None:
    if isinstance(info, OptionalInfo):
        return OptionalInfo(_with_any_rows(info.element) or info.element)
    if isinstance(info, TensorInfo) and info.shape:
        return TensorInfo(info.element_type, (None, *info.shape[1:]))
    return info


def _padded(value: Any, rows: int) -> Any:
    """With its last row repeated."""
    if not isinstance(value, np.ndarray):
        return value
    return value.take(np.arange(rows), axis=0, mode="clip")
