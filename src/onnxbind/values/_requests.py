"""What a service refuses beyond a session's checks: calls that no client means to make."""

import math
import unicodedata
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from onnxbind._util import listed
from onnxbind.errors import Problem
from onnxbind.typeinfo import (
    Choices,
    Constraints,
    Signature,
    TensorInfo,
    fixed_size,
    is_anonymous,
    without_optional,
)
from onnxbind.values._allowed import has_columns
from onnxbind.values._infer import shown

_MOST_EMPTY_ROWS = 1 << 20


def request_problems(values: Mapping[str, Any], signature: Signature) -> list[Problem]:
    """The faults of canonical values that have passed the checks of `signature`."""
    return [
        *_claimed_sizes(values, signature),
        *_unequal_rows(values, signature),
        *_misspellings(values, signature.constraints),
    ]


def _claimed_sizes(values: Mapping[str, Any], signature: Signature) -> Iterator[Problem]:
    """The shape `[2**30, 0]` takes a few bytes to send, and a model may answer each of its rows."""
    for name, declared in (signature.inputs | signature.overridable).items():
        info = without_optional(declared)
        value = values.get(name)
        if not isinstance(info, TensorInfo) or value is None or value.size:
            continue
        dims = info.shape or (None,) * value.ndim
        open_sizes = [size for size, dim in zip(value.shape, dims, strict=True) if fixed_size(dim) is None]
        if math.prod(filter(None, open_sizes)) > _MOST_EMPTY_ROWS:
            yield Problem(name, f"at most {_MOST_EMPTY_ROWS} empty rows", f"the shape {list(value.shape)}")


def _unequal_rows(values: Mapping[str, Any], signature: Signature) -> Iterator[Problem]:
    """skl2onnx declares each column as `[?,1]`, with no name for the rows, and one row may broadcast."""
    if not all(map(_is_unnamed_column, signature.inputs.values())):
        return
    first = next(iter(signature.inputs), "")
    for name in signature.inputs:
        if len(values[name]) != len(values[first]):
            yield Problem(
                name, f"as many rows as {first!r} has ({len(values[first])})", str(len(values[name]))
            )


def _is_unnamed_column(info: object) -> bool:
    if not isinstance(info, TensorInfo) or info.shape is None:
        return False
    return info.shape[1:] == (1,) and is_anonymous(info.shape[0])


def _misspellings(values: Mapping[str, Any], constraints: Constraints) -> Iterator[Problem]:
    """A lenient encoder scores "OSLO" as no city at all, and a map's reader ignores such a key."""
    for name, value in values.items():
        if name in constraints.keys:
            yield from _near_misses(name, list(_keys(value)), constraints.keys[name], "keys")
        if has_columns(value, name, constraints):
            for column, entry in constraints.column_categories[name].items():
                cells = list(_items(value[..., column : column + 1]))
                yield from _near_misses(name, cells, entry["categories"], f"categories of column {column}")
        elif name in constraints.categories:
            yield from _near_misses(name, list(_items(value)), constraints.categories[name], "categories")


def _keys(value: Any) -> Iterator[object]:
    if isinstance(value, list):
        for item in value:
            yield from _keys(item)
    elif isinstance(value, dict):
        yield from value


def _items(value: Any) -> Iterator[object]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _items(item)
    elif not isinstance(value, np.ndarray):
        yield value
    elif value.dtype == object:
        yield from value.flat


def _near_misses(name: str, items: list[object], known: Choices, kind: str) -> Iterator[Problem]:
    exact, by_spelling = _spellings(known)
    for item in dict.fromkeys(items):
        if isinstance(item, str) and item not in exact and _plain(item) in by_spelling:
            note = f"did you mean {by_spelling[_plain(item)]!r}? The model would take it for an unknown one"
            yield Problem(name, f"one of the {kind} ({listed(known)})", shown(item), note)


@lru_cache(maxsize=256)
def _spellings(known: Choices) -> tuple[frozenset[object], dict[str, str]]:
    return frozenset(known), {_plain(item): item for item in known if isinstance(item, str)}


def _plain(text: str) -> str:
    """Without case, spaces and width. Punctuation stays, since "A+" is not "A-"."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())
