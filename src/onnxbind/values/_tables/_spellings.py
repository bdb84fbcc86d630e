"""Cells that spell a known category or key in another way, which a model would take for an unknown one."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import attrs
import numpy as np

from onnxbind.errors import Problem
from onnxbind.typeinfo import Choices, Constraints
from onnxbind.values._infer import shown

_UNSEEN = re.compile(r"[\s\xad\u200b-\u200f\u2060\ufeff]+")


def with_known_texts(stated: Constraints, derived: Constraints) -> Constraints:
    """`stated`, with the derived categories and keys as spellings to look for. They refuse nothing else."""
    columns = {
        name: {column: {**entry, "lenient": True} for column, entry in entries.items()}
        for name, entries in derived.column_categories.items()
    }
    return attrs.evolve(
        stated,
        categories=derived.categories | stated.categories,
        lenient=stated.lenient | (derived.categories.keys() - stated.categories.keys()),
        column_categories=columns | stated.column_categories,
        keys=derived.keys | stated.keys,
    )


def misspelt_feeds(feeds: Mapping[str, Any], constraints: Constraints) -> Iterator[Problem]:
    for name, value in feeds.items():
        titles = constraints.columns.get(name, [name])
        for item in value if isinstance(value, list) else [value]:
            yield from misspellings(name, item, titles, constraints)


def misspellings(name: str, value: Any, titles: Sequence[str], constraints: Constraints) -> Iterator[Problem]:
    """The problems of an input's canonical value, which was made from the columns `titles`."""
    categories = constraints.categories.get(name, ())
    by_column = constraints.column_categories.get(name, {})
    if isinstance(value, np.ndarray):
        if value.dtype != object or not value.size or not (categories or by_column):
            return
        for place, cells in enumerate(np.atleast_2d(value.reshape(-1, *value.shape[1:][-1:]).T)):
            known = by_column[place]["categories"] if place in by_column else categories
            title = titles[min(place, len(titles) - 1)]
            yield from _first(name, cells.tolist(), known, "category", f" in the column {title!r}")
        return
    maps = [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)]
    yield from _first(name, chain.from_iterable(maps), constraints.keys.get(name, ()), "key", "")
    texts = (item for each in maps for item in each.values() if isinstance(item, str))
    yield from _first(name, texts, categories, "category", "")


def _first(name: str, cells: Iterable[Any], known: Choices, kind: str, where: str) -> Iterator[Problem]:
    if not known:
        return
    exact, by_folded, longest = _spellings(known)
    for cell in dict.fromkeys(cells):
        if cell in exact or not isinstance(cell, str):
            continue
        # Normalising a long run of accents takes quadratic time.
        if len(_UNSEEN.sub("", cell)) <= longest and _folded(cell) in by_folded:
            expected = f"the {kind} {shown(by_folded[_folded(cell)])}"
            note = "they differ only in case, spaces or width, and the model would take it for an unknown one"
            yield Problem(name, expected, shown(cell) + where, note)
            return


@lru_cache(maxsize=256)
def _spellings(known: Choices) -> tuple[frozenset[object], dict[str, str], int]:
    """The known values, each text by its folded form, and the longest that a spelling of one can be."""
    by_folded = {_folded(text): text for text in known if isinstance(text, str)}
    longest = max((len(unicodedata.normalize("NFKD", text)) for text in by_folded), default=0)
    return frozenset(known), by_folded, longest


def _folded(text: str) -> str:
    return _UNSEEN.sub("", unicodedata.normalize("NFKC", text).casefold())
