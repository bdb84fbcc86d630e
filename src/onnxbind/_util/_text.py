"""Text from models and files, made safe to show."""

from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import Any

from onnxbind.errors import printable as printable


def shortened(text: str, width: int = 80) -> str:
    """Cut `text` to `width` characters, marking the cut."""
    return text if len(text) <= width else f"{text[: width - 3]}..."


def is_unicode(text: str) -> bool:
    """Whether UTF-8 can hold `text`: it has no lone surrogate."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def as_text(item: Any) -> Any:
    """Bytes as `str` where they are UTF-8; anything else as it is."""
    try:
        return item.decode() if isinstance(item, bytes) else item
    except UnicodeDecodeError:
        return item


def and_more(count: int, form: str = " {}") -> str:
    """The end of a list that leaves out `count` items, set into `form`; nothing if none is left out."""
    return form.format(f"and {count} more") if count > 0 else ""


def capped(lines: Sequence[str], most: int) -> list[str]:
    """The first `most` lines, and one that counts the rest."""
    if len(lines) <= most:
        return list(lines)
    return [*lines[:most], and_more(len(lines) - most, "{}")]


_LISTED = 8
MOST_SUGGESTIONS = 10  # For one error. Each compares a name with every candidate.


def listed(names: Collection[object]) -> str:
    """The first few names, quoted."""
    first = ", ".join(shortened(repr(name), 50) for name in islice(names, _LISTED))
    return (first or "none") + and_more(len(names) - _LISTED)


def suggestion(name: str, candidates: Iterable[str]) -> str:
    """A question that offers the candidate nearest to `name`, or nothing if none is near."""
    import difflib

    by_spelling = {candidate.casefold()[:200]: candidate for candidate in candidates}
    nearest = difflib.get_close_matches(name.casefold().strip()[:200], by_spelling, n=1)
    return f"did you mean {by_spelling[nearest[0]]!r}?" if nearest else ""
