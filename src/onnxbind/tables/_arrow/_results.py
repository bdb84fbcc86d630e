"""A model's outputs as Arrow columns, batches and a reader of those."""

import inspect
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from onnxbind._util import StrPath, refuse_overwriting
from onnxbind.errors import Problem, UnsupportedError, ValidationError
from onnxbind.tables._uses import RequestError
from onnxbind.typeinfo import ElementType, MapInfo, SequenceInfo, TensorInfo, TypeInfo
from onnxbind.values import Array, describe


class _Origin(NamedTuple):
    source: StrPath | None
    batches: Generator[Any, None, None]


# Of each reader that `as_reader` gave. pyarrow's readers take no attributes.
_ORIGINS: WeakKeyDictionary[Any, _Origin] = WeakKeyDictionary()


def result_columns(
    name: str, value: Any, rows: int, info: TypeInfo | None, keys: Sequence[object] | None
) -> Iterator[tuple[str, Any]]:
    """The titles and arrays of one output. With `keys`, a matrix stands for a sequence of maps."""
    if isinstance(value, np.ndarray) and rows == 1 and value.shape[:1] != (1,):
        value = value[np.newaxis]
    has_rows = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)
    if not has_rows or len(value) != rows:
        raise UnsupportedError(
            f"the output {name!r} is {describe(value)} for {rows} rows, so it is no column; leave it out"
        )
    if keys is not None:
        for key, column in zip(keys, value.reshape(rows, len(keys)).T, strict=True):
            yield f"{name}.{key}", _column(column)
    elif isinstance(value, np.ndarray):
        yield name, _column(value[:, 0] if value.shape[1:] == (1,) else value)
    elif isinstance(info, SequenceInfo) and isinstance(info.element, MapInfo):
        item = info.element.value
        dtype = item.element_type.dtype if isinstance(item, TensorInfo) else None
        for key in dict.fromkeys(key for entries in value for key in entries):
            yield f"{name}.{key}", _column(np.array([entries.get(key, np.nan) for entries in value], dtype))
    else:
        yield name, pa.array([item.tolist() for item in value])


def _column(array: Array) -> Any:
    element_type = ElementType.from_dtype(array.dtype)
    if element_type.is_complex:
        raise UnsupportedError("a table has no complex numbers")
    if element_type is ElementType.STRING:
        column = pa.array(array.ravel(), pa.string())
    elif element_type.is_native and element_type is not ElementType.FLOAT16:
        column = pa.array(array.ravel())
    else:
        column = pa.array(array.ravel().astype(np.float32 if element_type.is_floating else np.int8))
    for size in reversed(array.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


def record_batch(columns: list[tuple[str, Any]]) -> Any:
    titles = [title for title, _ in columns]
    for title, count in Counter(titles).items():
        if count > 1:
            raise RequestError(Problem("keep", "names that no result has", repr(title)))
    return pa.RecordBatch.from_arrays([column for _, column in columns], titles)


def joined(batches: list[Any]) -> Any:
    """The same rows in as few batches as Arrow allows."""
    return pa.Table.from_batches(batches).combine_chunks().to_batches()


def as_reader(batches: Iterator[Any], source: StrPath | None, prefix: str) -> Any:
    """The results for the file `source`, if any. `prefix` starts an error's message.

    The first batch is made at once, as it gives the schema.
    """
    first = next(batches)
    filled = (batch for batch in chain([first], batches) if batch.num_rows)
    alike = (_cast(batch, first.schema, prefix) for batch in filled)
    reader = pa.RecordBatchReader.from_batches(first.schema, alike)
    _ORIGINS[reader] = _Origin(source, alike)
    return reader


def refuse_losing_rows(reader: Any, target: StrPath) -> None:
    """Raise if `target` is the file that is being scored, or if some of the results are gone."""
    origin = _ORIGINS.get(reader)
    if origin is None:
        return
    refuse_overwriting([target], [origin.source])
    if inspect.getgeneratorstate(origin.batches) != inspect.GEN_CREATED:
        note = "to use them twice, keep the table that `read_all` gives"
        raise ValidationError(Problem("results", "a reader that is unread", "one that has been read", note))


def _cast(batch: Any, schema: Any, prefix: str) -> Any:
    if batch.schema.names == schema.names:
        with suppress(pa.ArrowException):
            return batch.cast(schema)
    changed = next((field for field in batch.schema if field not in schema), batch.schema[0])
    raise UnsupportedError(f"{prefix}the column {changed.name!r} holds {changed.type} only in a later batch")
