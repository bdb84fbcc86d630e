"""CSV text, rewritten with bytes that UTF-8 never uses in place of its delimiters, line ends and quotes.

After that, nothing depends on what came before it, so numpy can find every cell at once.
"""

import re
from typing import NamedTuple

import numpy as np

from onnxbind.values import Array

CELL_END = b"\xff"
ROW_END = b"\xfe"
QUOTED = b"\xfd"  # It starts a cell that stood in quotes.
_DROPPED = b"\xfc"
_HIDDEN = b"\xf9\xfa\xfb"  # For the delimiter, CR and LF inside quotes.
_LONG_DELIMITER = b"\xf8"
_QUOTE = ord('"')


class CsvDialect(NamedTuple):
    delimiter: str
    spaced: bool  # Whether spaces may stand between a delimiter and a quote.


class Marked(NamedTuple):
    """`end` is where the marked text ends in the original: at its end, or at the quote of a faulty cell.

    That cell has a stray quote, or else is still open.
    """

    text: bytes
    end: int
    is_stray: bool = False


def marked(lines: bytes, dialect: CsvDialect, *, strict: bool = True) -> Marked:
    """`lines` start where a cell does, and end with a line end. Unless `strict`, no cell is faulty."""
    delimiter = dialect.delimiter.encode()
    # A delimiter of several bytes gets the length of one, and the text keeps its own.
    text = lines.replace(delimiter, _LONG_DELIMITER * len(delimiter)) if len(delimiter) > 1 else lines
    ends = (delimiter if len(delimiter) == 1 else _LONG_DELIMITER) + b"\r\n"
    found = Marked(text, len(text))
    if _QUOTE in text:
        found = _without_plain_quotes(text, ends) or _without_quotes(text, ends, dialect.spaced, strict)
    text = found.text
    if b"\r" in text:
        text = text.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n")
    table = bytes.maketrans(ends + _HIDDEN, CELL_END + ROW_END * 2 + ends)
    if len(delimiter) > 1:
        text = text.replace(ends[:1] * len(delimiter), ends[:1])
        text = text.translate(table, _DROPPED).replace(ends[:1] * len(delimiter), delimiter)
    else:
        # Translating is twice as quick with nothing to drop.
        text = text.translate(table, _DROPPED if _DROPPED in text else b"")
    if dialect.spaced:
        text = re.sub(b"(?<! ) ++" + QUOTED, QUOTED, text)
    return found._replace(text=text)


def _without_plain_quotes(text: bytes, ends: bytes) -> Marked | None:
    """The usual case, in a few passes: quotes stand around whole cells, which hold no quote and no end."""
    array = np.frombuffer(text, np.uint8)
    quotes = np.flatnonzero(array == _QUOTE)
    opening = quotes[::2]
    closing = quotes[1::2]
    for outside in (opening - 1, closing + 1):
        if array.take(outside, mode="wrap").tobytes().translate(None, ends):
            return None
    others = bytes(range(256)).translate(None, ends + b'"')
    if text.translate(None, others).count(b'""') * 2 != len(quotes):
        return None
    array = array.copy()
    array[opening] = ord(QUOTED)
    array[closing] = ord(_DROPPED)
    return Marked(array.tobytes(), len(text))


def _without_quotes(text: bytes, ends: bytes, spaced: bool, strict: bool) -> Marked:
    """With the bytes of `ends` hidden where they stand inside quotes.

    Quotes come in runs, and an even run neither opens nor closes a cell. An odd run at the start of a cell
    does one of the two. Any other odd run leaves the text outside quotes, as in `5" nail`.
    """
    array = np.frombuffer(text, np.uint8).copy()
    is_end = np.isin(np.arange(256), list(ends))
    edges = np.flatnonzero(np.diff(array == _QUOTE, prepend=False))
    starts = edges[::2]
    stops = edges[1::2]
    at_cell = is_end[array[_before(array, starts, spaced)]]
    is_odd = ((stops - starts) & 1).astype(bool)
    switches = np.cumsum(is_odd & at_cell)
    is_inside = ((switches - np.maximum.accumulate(switches * (is_odd & ~at_cell))) & 1).astype(bool)
    was_inside = np.concatenate([[False], is_inside[:-1]])
    opens = at_cell & ~was_inside
    is_quoting = opens | was_inside

    strays = np.flatnonzero(is_quoting & ~is_inside & ~is_end[array[stops]])
    end = len(text)
    if strict and (len(strays) or is_inside[-1]):
        last = strays[0] if len(strays) else len(starts)
        end = int(starts[np.flatnonzero(opens[: last + 1])[-1]])
    elif is_inside[-1]:
        is_inside[np.flatnonzero(opens)[-1] :] = False

    inside = np.repeat(np.concatenate([[False], is_inside]), np.diff(starts, prepend=0, append=len(array)))
    for byte, hidden in zip(ends, _HIDDEN, strict=True):
        array[inside & (array == byte)] = hidden
    array[starts[opens]] = ord(QUOTED)
    # Of the others, a pair stands for one quote, and one that is left over closes the cell.
    firsts = starts + opens
    counts = (stops - firsts + 1) // 2 * is_quoting
    array[np.repeat(firsts - 2 * (np.cumsum(counts) - counts), counts) + 2 * np.arange(counts.sum())] = ord(
        _DROPPED
    )
    return Marked(array[:end].tobytes(), end, bool(len(strays)))


def _before(array: Array, places: Array, spaced: bool) -> Array:
    """The place before each. Before the first byte comes the last, which is a line end."""
    if not spaced:
        return places - 1
    solid = np.flatnonzero(array != ord(" "))
    return np.asarray(solid[np.searchsorted(solid, places) - 1])
