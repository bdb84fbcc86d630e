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
from onnxbind.tables._arrow._arrays import ARROW_ERRORS, numbers_array, texts_array
from onnxbind.tables._uses import RequestError
from onnxbind.typeinfo import ElementType, MapInfo, SequenceInfo, TensorInfo, TypeInfo, without_optional
from onnxbind.values import Array


class _Origin(NamedTuple):
    files: Sequence[StrPath]
    batches: Generator[Any, None, None]


# Of each reader that `as_reader` gave. pyarrow's readers take no attributes.
_ORIGINS: WeakKeyDictionary[Any, _Origin] = WeakKeyDictionary()


def result_columns(
    name: str, value: Any, info: TypeInfo | None, labels: Sequence[object]
) -> list[tuple[str, Any]]:
    """The titles and arrays of an output that has an item for each row. `labels` name a matrix's columns."""
    info = without_optional(info)
    try:
        if isinstance(value, np.ndarray):
            return list(_tensor_columns(name, value, labels))
        if isinstance(info, SequenceInfo) and isinstance(info.element, MapInfo):
            return list(_map_columns(name, value, info.element))
        return [(name, pa.array([item.tolist() for item in value]))]
    except (*ARROW_ERRORS, AttributeError) as error:
        raise UnsupportedError(f"a table cannot hold the output {name!r}: {error}") from None


def _tensor_columns(name: str, value: Array, labels: Sequence[object]) -> Iterator[tuple[str, Any]]:
    row_shape = value.shape[1:]
    if not labels or row_shape != (*[1] * (len(row_shape) - 1), len(labels)):
        yield name, _column(value[:, 0] if row_shape == (1,) else value)
        return
    counts = Counter(map(str, labels))
    for place, column in enumerate(value.reshape(len(value), len(labels)).T):
        title = f"{name}.{labels[place]}"
        yield title if counts[str(labels[place])] == 1 else f"{title}.{place}", _column(column)


def _map_columns(name: str, maps: list[dict[Any, Any]], info: MapInfo) -> Iterator[tuple[str, Any]]:
    dtype = info.value.element_type.dtype if isinstance(info.value, TensorInfo) else None
    for key in dict.fromkeys(chain.from_iterable(maps)):
        is_absent = np.array([key not in entries for entries in maps])
        column = _column(np.array([entries[key] for entries in maps if key in entries], dtype))
        yield f"{name}.{key}", column.take(pa.array(np.cumsum(~is_absent) - 1, mask=is_absent))


def _column(array: Array) -> Any:
    element_type = ElementType.from_dtype(array.dtype)
    if element_type.is_complex:
        raise UnsupportedError("a table has no complex numbers")
    if 0 in array.shape[1:]:
        raise ValueError("its rows have no items")
    if element_type is ElementType.STRING:
        try:
            column = texts_array(array.ravel().tolist())
        except TypeError:
            raise ValueError("it has bytes that are not UTF-8") from None
    elif element_type.is_native and element_type is not ElementType.FLOAT16:
        column = numbers_array(array.ravel())
    else:
        column = numbers_array(array.ravel().astype(np.float32 if element_type.is_floating else np.int8))
    for size in reversed(array.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


def record_batch(columns: list[tuple[str, Any]]) -> Any:
    titles = [title for title, _ in columns]
    for title, count in Counter(titles).items():
        if count > 1:
            raise RequestError(Problem("keep", "names that no result has", repr(title)))
    return pa.RecordBatch.from_arrays([column for _, column in columns], titles)


def as_reader(batches: Iterator[Any], files: Sequence[StrPath], prefix: str) -> Any:
    """The results for a table that is read from `files`, if any. `prefix` starts an error's message.

    The first batch is made at once, as it gives the schema.
    """
    first = next(batches)
    filled = (batch for batch in chain([first], batches) if batch.num_rows)
    alike = (_conformed(batch, first.schema, prefix) for batch in filled)
    reader = pa.RecordBatchReader.from_batches(first.schema, alike)
    _ORIGINS[reader] = _Origin(files, alike)
    return reader


def refuse_losing_rows(reader: Any, target: StrPath) -> None:
    """Raise if `target` is a file that is being scored, or if some of the results are gone."""
    origin = _ORIGINS.get(reader)
    if origin is None:
        return
    refuse_overwriting([target], origin.files)
    if inspect.getgeneratorstate(origin.batches) != inspect.GEN_CREATED:
        note = "to use them twice, keep the table that `read_all` gives"
        raise ValidationError(Problem("results", "a reader that is unread", "one that has been read", note))


def _conformed(batch: Any, schema: Any, prefix: str) -> Any:
    """With the columns of the first batch. A later one may lack a key of a map, or have only empty lists."""
    if batch.schema == schema:
        return batch
    columns = {field.name: pa.nulls(batch.num_rows, field.type) for field in schema}
    for field, column in zip(batch.schema, batch.columns, strict=True):
        with suppress(*ARROW_ERRORS):
            columns[field.name] = column.cast(columns[field.name].type)
            continue
        message = f"{prefix}the column {field.name!r} holds {field.type} only in a later batch"
        raise UnsupportedError(f"{message}; all rows need the type and the shape of the first")
    return pa.RecordBatch.from_arrays(list(columns.values()), schema=schema)
