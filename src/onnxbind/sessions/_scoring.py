"""Running a model over a table of any length."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import attrs
import numpy as np

from onnxbind._util import warn
from onnxbind.errors import ExecutionError, Problem, UnsupportedError, ValidationError
from onnxbind.graphs import remove_zipmaps
from onnxbind.sessions._call import Call
from onnxbind.sessions._engines import Engines
from onnxbind.sessions._names import distinct_names
from onnxbind.tables import Block, CsvChoices, TableRequest, TableSource, result_columns
from onnxbind.typeinfo import (
    MapInfo,
    OptionalInfo,
    SequenceInfo,
    TensorInfo,
    TypeInfo,
    fixed_size,
    without_optional,
)
from onnxbind.values import FeedChecker, from_items


class TableRun:
    """One pass over a table.

    It reads the first rows at once, so that the schema and most errors are known.
    """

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
        note: Callable[[str], None] | None = None,
        timeout: float | None = None,
    ) -> None:
        if type(batch_size) is not int or batch_size < 1:
            raise ValidationError(Problem("batch_size", "a positive whole number", repr(batch_size)))
        self._prefix = f"{os.fspath(table)}: " if isinstance(table, str | os.PathLike) else ""
        self._keep, self._outputs, self._timeout = distinct_names(keep, "keep"), outputs, timeout
        self._engines, self._keys = _without_maps(engines, outputs)
        needed = engines.needs(outputs).inputs
        inputs = {name: info for name, info in engines.signature.inputs.items() if name in needed}
        self._signature = attrs.evolve(engines.signature, inputs=inputs, overridable={})
        self._fixed_rows = _rows_for_each_call(inputs)
        self._batch_size = batch_size
        # The number of rows is checked by the call, after a short batch has been padded.
        free = attrs.evolve(
            self._signature, inputs={name: _with_any_rows(info) for name, info in inputs.items()}
        )
        self._checker = FeedChecker(free, dims="ignore", strict=engines.strict)
        self._call = Call(self._engines, tuple(inputs), outputs, ())
        request = TableRequest(self._signature, self._keep, fill)
        self.source = TableSource(table, request, choices, batch_size, note or self._warn, from_items)
        self._batches = self._all_batches()
        self._first = next(self._batches)
        self.schema = self._first.schema

    def batches(self) -> Iterator[Any]:
        return (self._like_first(batch) for batch in chain([self._first], self._batches) if batch.num_rows)

    def reader(self) -> Any:
        import pyarrow

        return pyarrow.RecordBatchReader.from_batches(self.schema, self.batches())

    def _warn(self, note: str) -> None:
        warn(UserWarning(self._prefix + note))

    def _all_batches(self) -> Iterator[Any]:
        is_empty = True
        try:
            for block in self.source.blocks():
                for start in range(0, block.rows, self._batch_size):
                    is_empty = False
                    yield self._batch(block, start, min(start + self._batch_size, block.rows))
        except ValidationError as error:
            raise error.under(self._prefix) from None
        if is_empty:
            yield self._as_batch(block.kept, self._no_results(), 0)

    def _batch(self, block: Block, start: int, stop: int) -> Any:
        import pyarrow

        step = self._fixed_rows or stop - start
        parts = []
        for first in range(start, stop, step):
            rows = min(step, stop - first)
            feeds = block.feeds(
                first, first + rows, self._signature, self._engines.strict, self._checker.check
            ).values
            if rows < step:
                feeds = {name: _padded(value, step) for name, value in feeds.items()}
            try:
                results = self._call.run_with(feeds, None, self._timeout, None)
            except ExecutionError as error:
                where = f"{self._prefix}{block.place(first)} to {block.place(first + rows - 1)}"
                raise type(error)(f"{where}: {error}") from error
            if rows < step:
                results = [result[:rows] for result in results]
            parts.append(self._as_batch([column.slice(first, rows) for column in block.kept], results, rows))
        return (
            parts[0]
            if len(parts) == 1
            else pyarrow.Table.from_batches(parts).combine_chunks().to_batches()[0]
        )

    def _as_batch(self, kept: list[Any], results: list[Any], rows: int) -> Any:
        import pyarrow

        columns = list(zip(self._keep, kept, strict=True))
        for name, value in zip(self._outputs, results, strict=True):
            columns += result_columns(name, value, rows, self._signature.outputs[name], self._keys.get(name))
        titles = [title for title, _ in columns]
        if len(set(titles)) < len(titles):
            ((twice, _),) = Counter(titles).most_common(1)
            raise ValidationError(Problem("keep", "names that no result has", repr(twice)))
        return pyarrow.RecordBatch.from_arrays([column for _, column in columns], titles)

    def _no_results(self) -> list[Any]:
        """The outputs for no rows, as they are declared. Many models cannot run on none."""
        results: list[Any] = []
        for name in self._outputs:
            info = self._engines.signature.outputs[name]
            if isinstance(info, TensorInfo):
                row_shape = [fixed_size(dim) or 1 for dim in (info.shape or ())[1:]]
                results.append(np.empty([0, *row_shape], info.element_type.dtype))
            else:
                results.append([])
        return results

    def _like_first(self, batch: Any) -> Any:
        import pyarrow

        if batch.schema == self.schema:
            return batch
        try:
            if batch.schema.names == self.schema.names:
                return batch.cast(self.schema)
        except pyarrow.ArrowException:
            pass
        changed = next((field for field in batch.schema if field not in self.schema), batch.schema[0])
        raise UnsupportedError(
            f"{self._prefix}the column {changed.name!r} holds {changed.type} only in a later batch"
        )


def _without_maps(engines: Engines, outputs: Sequence[str]) -> tuple[Engines, dict[str, list[str | int]]]:
    """The model with a matrix for each ZipMap, whose dicts would take most of the time; and their keys."""
    stored = engines.loaded()[0]
    if stored.is_ort_format or not any(
        isinstance(engines.signature.outputs[name], SequenceInfo) for name in outputs
    ):
        return engines, {}
    model = stored.parse()
    keys = remove_zipmaps(model, outputs)
    if not keys:
        return engines, {}
    part = engines.for_part(model)
    part.reported = engines.reported
    engines.close_with(part)
    return part, keys


def _rows_for_each_call(inputs: Mapping[str, TypeInfo | None]) -> int | None:
    """How many rows a call takes, if the model fixes that."""
    for declared in inputs.values():
        info = without_optional(declared)
        if isinstance(info, MapInfo) or (isinstance(info, TensorInfo) and info.shape == ()):
            return 1
        if isinstance(info, TensorInfo) and info.shape and fixed_size(info.shape[0]):
            return fixed_size(info.shape[0])
    return None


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
