"""Names in messages: short lists of them, and near misses."""

import difflib
from collections.abc import Collection, Iterable
from itertools import islice

from onnxbind._text import shortened

_LISTED = 8


def listed(names: Collection[str]) -> str:
    """The first few names, quoted."""
    first = ", ".join(shortened(repr(name), 50) for name in islice(names, _LISTED))
    return f"{first} and {len(names) - _LISTED} more" if len(names) > _LISTED else first or "none"


def suggestion(name: str, candidates: Iterable[str]) -> str:
    """A question that offers the candidate nearest to `name`, or nothing if none is near."""
    by_spelling = {candidate.casefold()[:200]: candidate for candidate in candidates}
    nearest = difflib.get_close_matches(name.casefold().strip()[:200], by_spelling, n=1)
    return f"did you mean {by_spelling[nearest[0]]!r}?" if nearest else ""
