"""One pass of a model over a table.

The table is read in blocks, and each block is cut into batches of results. A batch is one call, or several
where the model limits the number of its rows; a call that is short of rows is padded.
"""

import os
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
from onnxbind.sessions._scoring._refusals import located
from onnxbind.sessions._scoring._rows import CallRows, Values, by_row, padded
from onnxbind.tables import (
    Block,
    CsvChoices,
    TableRequest,
    TableSource,
    as_reader,
    record_batch,
    result_columns,
)
from onnxbind.typeinfo import Choices, SequenceInfo, TensorInfo, TypeInfo, fixed_size
from onnxbind.values import CanonicalFeeds, FeedChecker


class TableRun:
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
        if not isinstance(fill, Mapping) or not all(isinstance(name, str) for name in (*keep, *fill)):
            raise ValidationError(Problem("keep, fill", "names of columns", f"{keep!r} and {fill!r}"))
        self._prefix = f"{os.fspath(table)}: " if isinstance(table, str | os.PathLike) else ""
        self._keep = distinct_names(keep, "keep")
        self._outputs = outputs
        self._batch_size = batch_size
        self._timeout = timeout
        self._engines, keys = _without_maps(engines, outputs)
        self._labels = engines.signature.constraints.labels | keys
        needed = engines.needs(outputs).inputs
        inputs = {name: info for name, info in engines.signature.inputs.items() if name in needed}
        self._signature = attrs.evolve(engines.table_signature, inputs=inputs, overridable={})
        self._axis = CallRows(attrs.evolve(self._signature, outputs=self._engines.signature.outputs))
        self._is_proven = False
        self._check = FeedChecker(self._axis.with_any_rows(), dims="ignore", strict=engines.strict).check
        self._call = Call(self._engines, tuple(inputs), outputs, ())
        request = TableRequest(self._signature, self._keep, fill)
        self._source = TableSource(table, request, choices, batch_size, self._warn)

    def reader(self, progress: Callable[[int, float], object] | None) -> Any:
        return as_reader(self._batches(progress), self._source.files, self._prefix)

    def _warn(self, note: str) -> None:
        warn(UserWarning(self._prefix + note))

    def _batches(self, progress: Callable[[int, float], object] | None) -> Iterator[Any]:
        """At least one, which may be empty."""
        _keep_freed_memory()
        done = 0
        most = min(self._batch_size, self._axis.call_size(self._batch_size))
        try:
            for block in self._source.blocks():
                for start, stop in _spans(0, block.rows, self._batch_size):
                    calls = [self._results(block, *span) for span in _spans(start, stop, most)]
                    results = {name: _joined(name, [call[name] for call in calls]) for name in self._outputs}
                    done += stop - start
                    if progress is not None:
                        progress(done, self._source.progress)
                    yield self._as_batch([column[start:stop] for column in block.kept], results)
        except ValidationError as error:
            raise error.under(self._prefix) from None
        if not done:  # Many models cannot run on no rows.
            declared = self._engines.signature.outputs
            yield self._as_batch(block.kept, {name: _no_rows(declared[name]) for name in self._outputs})

    def _results(self, block: Block, start: int, stop: int) -> Values:
        """Each output, with an item for each of these rows."""
        feeds = self._feeds(block, start, stop)
        try:
            results = self._run(feeds)
        except ExecutionError as error:
            derived = attrs.evolve(self._signature, constraints=self._engines.derived)
            message = located(error, block, start, stop, lambda *rows: self._run(self._feeds(*rows)), derived)
            raise type(error)(self._prefix + message) from error
        size = self._axis.call_size(stop - start)
        dealt = {name: by_row(name, value, size)[: stop - start] for name, value in results.items()}
        if not self._is_proven:
            self._axis.require_results_by_row(feeds, results, size, self._run)
            self._is_proven = True
        return dealt

    def _feeds(self, block: Block, start: int, stop: int) -> Values:
        feeds = block.feeds(start, stop, self._signature, self._engines.strict, self._check).values
        return padded(feeds, stop - start, self._axis.call_size(stop - start))

    def _run(self, feeds: Values) -> Values:
        results = self._call.run_with(CanonicalFeeds(feeds), None, self._timeout, None)
        return dict(zip(self._outputs, results, strict=True))

    def _as_batch(self, kept: list[Any], results: Values) -> Any:
        columns = list(zip(self._keep, kept, strict=True))
        for name, value in results.items():
            columns += result_columns(name, value, self._signature.outputs[name], self._labels.get(name, ()))
        return record_batch(columns)


def _keep_freed_memory() -> None:
    """glibc gives a block's arrays back to the system, and faults them in again for the next block.

    It stops doing so for sizes below the largest that it has seen freed. These pages are never touched.
    """
    np.empty(16 << 20, np.uint8)


def _joined(name: str, parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], list):
        return list(chain.from_iterable(parts))
    shapes = sorted({part.shape[1:] for part in parts})
    if len(shapes) > 1:
        sizes = " and ".join(str(list(shape)) for shape in shapes[:2])
        raise UnsupportedError(f"the output {name!r} has rows of the shapes {sizes}, so it is no column")
    return np.concatenate(parts)


def _spans(start: int, stop: int, size: int) -> Iterator[tuple[int, int]]:
    for first in range(start, stop, size):
        yield first, min(first + size, stop)


def _no_rows(info: TypeInfo | None) -> Any:
    if not isinstance(info, TensorInfo):
        return []
    row_shape = [fixed_size(dim) or 1 for dim in (info.shape or ())[1:]]
    return np.empty([0, *row_shape], info.element_type.dtype)


def _without_maps(engines: Engines, outputs: Sequence[str]) -> tuple[Engines, dict[str, Choices]]:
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
    return part, {name: tuple(each) for name, each in keys.items()}
