"""Whatever a caller has, as the canonical value of a declared type."""

import operator
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeAlias, assert_never

import numpy as np

from onnxbind.errors import Problem, ValidationError
from onnxbind.typeinfo import (
    ElementType,
    MapInfo,
    OpaqueInfo,
    OptionalInfo,
    SequenceInfo,
    SparseTensorInfo,
    TensorInfo,
    TypeInfo,
    concrete,
    fixed_size,
)
from onnxbind.values._coerce._foreign import (
    cells_of,
    column_items,
    is_from,
    is_missing,
    map_entries,
    table_columns,
    to_sparse,
)
from onnxbind.values._coerce._numbers import Array, Refusal, integer_range
from onnxbind.values._coerce._tensor import Conversion, is_list_type, to_tensor, to_text
from onnxbind.values._containers import SparseTensor
from onnxbind.values._infer import describe, shown, unfit
from onnxbind.values._shapes import Bindings, key_path

Coercer: TypeAlias = Callable[[Any], Any]


def coerce(obj: object, info: TypeInfo, *, strict: bool = False) -> Any:
    """The canonical value of type `info` that `obj` stands for, or a `ValidationError`.

    A float may be rounded to a narrower float; every other conversion is exact or refused. A value that is
    already canonical is returned as it is. With `strict`, a value that carries a dtype must have the
    declared one. Rank and fixed sizes are enforced. Dimension names, and the shapes of a sequence's
    elements, are left to `validate`.

    >>> from onnxbind.typeinfo import parse
    >>> coerce([[1, 2]], parse("float[batch,2]"))
    array([[1., 2.]], dtype=float32)
    """
    value = coercer(info, strict=strict)(obj)
    bindings = Bindings(names=False)
    bindings.check(info, value)
    if bindings.problems:
        raise ValidationError(bindings.problems)
    return value


@lru_cache(maxsize=512)
def coercer(info: TypeInfo | None, *, strict: bool = False, rounds: bool = False) -> Coercer:
    """A function that gives the canonical value of type `info`. It does not look at declared sizes.

    `rounds` is for the cells of a table, whose integers are rounded to a floating type.
    """
    match known := None if info is None else concrete(info):
        case TensorInfo():
            return _tensor_coercer(known, strict, rounds)
        case SparseTensorInfo():
            return _sparse_coercer(known, strict)
        case SequenceInfo():
            return _sequence_coercer(known, strict, rounds)
        case MapInfo():
            return _map_coercer(known, strict, rounds)
        case OptionalInfo():
            present = coercer(known.element, strict=strict, rounds=rounds)
            return lambda obj: None if is_missing(obj) else present(obj)
        case OpaqueInfo() | None:
            return lambda obj: obj
        case _:
            assert_never(known)


def _tensor_coercer(info: TensorInfo, strict: bool, rounds: bool) -> Coercer:
    target = info.element_type
    how = Conversion(target, strict, rounds)
    dtype = None if target is ElementType.STRING else target.dtype
    ndarray = np.ndarray

    def coerce_tensor(obj: Any) -> Array:
        if type(obj) is ndarray and obj.dtype is dtype:
            return obj
        try:
            if type(obj) is not list and (columns := table_columns(obj)) is not None:
                return matrix_of(columns, len(obj), target, strict)
            array = to_tensor(obj, how)
        except Refusal as refusal:
            raise unfit(info, obj, refusal.note) from None
        if not array.size and info.shape and is_list_type(type(obj)) and not array.shape[-1]:
            # An empty list cannot spell the sizes inside it.
            inner = [size for dim in info.shape[array.ndim :] if (size := fixed_size(dim)) is not None]
            if array.ndim + len(inner) == len(info.shape):
                with suppress(ValueError):  # The sizes may be past what numpy can describe.
                    return array.reshape(*array.shape, *inner)
        return array

    return coerce_tensor


def matrix_of(columns: list[tuple[str, Any]], rows: int, target: ElementType, strict: bool) -> Array:
    """Columns side by side. Each is converted alone, as a common type could round some of them."""
    matrix = np.empty((rows, len(columns)), target.dtype)
    faults = []
    for index, (name, column) in enumerate(columns):
        try:
            values = to_tensor(column, Conversion(target, strict, rounds=True))
            if values.ndim != 1:
                raise Refusal("a cell holds more than one item")
            matrix[:, index] = values
        except Refusal as refusal:
            faults.append(f"column {name!r}: {refusal.note}")
    if faults:
        raise Refusal("; ".join(faults))
    return matrix


def _sparse_coercer(info: SparseTensorInfo, strict: bool) -> Coercer:
    def coerce_sparse(obj: Any) -> SparseTensor:
        if (sparse := to_sparse(obj)) is None:
            raise unfit(info, obj, "give a SparseTensor, or a sparse value of scipy or torch")
        try:
            values = to_tensor(sparse.values, Conversion(info.element_type, strict))
        except Refusal as refusal:
            raise unfit(info, obj, f"in its stored values: {refusal.note}") from None
        return sparse if values is sparse.values else SparseTensor(values, sparse.indices, sparse.shape)

    return coerce_sparse


def _sequence_coercer(info: SequenceInfo, strict: bool, rounds: bool) -> Coercer:
    coerce_item = coercer(info.element, strict=strict, rounds=rounds)

    def coerce_sequence(obj: Any) -> list[Any]:
        if type(obj) is not list and isinstance(info.element, MapInfo) and table_columns(obj) is not None:
            return list(coercer(info, strict=strict, rounds=True)(_records(obj, info)))
        if (items := obj if is_list_type(type(obj)) else column_items(obj)) is None:
            hint = "list(array) makes a sequence of its rows" if isinstance(obj, np.ndarray) else ""
            raise unfit(info, obj, hint)
        values, problems = [], []
        for index, item in enumerate(items):
            try:
                values.append(coerce_item(item))
            except ValidationError as error:
                problems += error.under(f"[{index}]").problems
        if problems:
            raise ValidationError(problems)
        return obj if type(obj) is list and all(map(operator.is_, values, obj)) else values

    return coerce_sequence


def _records(table: Any, info: SequenceInfo) -> list[dict[str, Any]]:
    try:
        return records_of(table_columns(table) or [], len(table))
    except Refusal as refusal:
        raise unfit(info, table, refusal.note) from None


def records_of(columns: list[tuple[str, Any]], rows: int) -> list[dict[str, Any]]:
    """Each row of a table as a dict, without the keys whose cells are missing."""
    if len(dict(columns)) < len(columns):
        raise Refusal("two columns have the same name")
    records: list[dict[str, Any]] = [{} for _ in range(rows)]
    for name, column in columns:
        cells = cells_of(column)
        # pandas has NaN where a record lacked the key, and writes that to a file as a missing value.
        gaps = column.isna() if is_from(column, "pandas", "Series") else map(is_missing, cells)
        for record, cell, is_gap in zip(records, cells, gaps, strict=True):
            if not is_gap:
                record[name] = cell
    return records


def _map_coercer(info: MapInfo, strict: bool, rounds: bool) -> Coercer:
    coerce_key = _key_coercer(info.key_type, strict)
    coerce_value = coercer(info.value, strict=strict, rounds=rounds)
    scalars = _scalars_coercer(info.value)

    def coerce_map(obj: Any) -> dict[Any, Any]:
        if (entries := map_entries(obj)) is None:
            raise unfit(info, obj)
        ready = scalars([item for _, item in entries])
        result, problems = {}, []
        for index, (given, item) in enumerate(entries):
            try:
                key = coerce_key(given)
                if key in result:
                    raise ValidationError(Problem("", "each key once", f"the key {shown(key)} again"))
                result[key] = ready[index] if ready else _unwrapped(coerce_value(item))
            except ValidationError as error:
                problems += error.under(key_path(given)).problems
        if problems:
            raise ValidationError(problems)
        if type(obj) is dict and _same_items(result, obj) and _same_items(result.values(), obj.values()):
            return obj
        return result

    return coerce_map


def _unwrapped(value: Any) -> Any:
    return value.item() if type(value) is np.ndarray and not value.ndim else value


def _same_items(ours: Iterable[Any], theirs: Iterable[Any]) -> bool:
    return all(
        new is old or (type(new) is type(old) in (int, float, complex) and (new == old or new != new))
        for new, old in zip(ours, theirs, strict=True)
    )


def _scalars_coercer(info: TypeInfo | None) -> Callable[[list[Any]], list[Any] | None]:
    """Converts a map's values in one go, when all are plain numbers that fit."""

    def coerce_scalars(items: list[Any]) -> list[Any] | None:
        if not (isinstance(info, TensorInfo) and set(map(type, items)) <= {int, float}):
            return None
        try:
            return list(to_tensor(items, Conversion(info.element_type, strict=False)).tolist())
        except Refusal:
            return None  # One at a time, each fault gets its key.

    return coerce_scalars


def _key_coercer(key_type: ElementType, strict: bool) -> Coercer:
    low, high = (0, -1) if key_type is ElementType.STRING else integer_range(key_type)

    def coerce_key(key: Any) -> Any:
        if type(key) is int and low <= key <= high:
            return key
        try:
            if key_type is ElementType.STRING:
                return to_text(key)
            if (number := to_tensor(key, Conversion(key_type, strict))).ndim:
                raise Refusal
        except Refusal as refusal:
            expected = f"a key of type {key_type}"
            raise ValidationError(Problem("", expected, describe(key), refusal.note)) from None
        return number.item()

    return coerce_key
