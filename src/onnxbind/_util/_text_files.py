"""Text and JSON files, as editors, shells and spreadsheets save them."""

import codecs
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import Any

from onnxbind._util._files import StrPath, naming
from onnxbind._util._text import shortened
from onnxbind._util._wire import Source
from onnxbind.errors import FormatError

_LARGEST = 16 << 20
_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252"]
# Almost any bytes are valid UTF-16 in both byte orders, so with no mark only a zero byte's place tells.
_ENCODINGS_BY_FIRST_ZERO = {0: ["utf_32", "utf_16_be"], 1: ["utf_16_le"]}
_UTF_16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_NOT_UNICODE = "it is not UTF-8, and was read as Windows-1252; --encoding names another encoding"
_END_MARKS = "\x1a\0"  # Ctrl-Z is the end-of-file mark that Windows' `copy` appends.
_EXACT_FLOATS = 2.0**53
# What stands where the parser stopped, and what that says about the file.
_JSON_HINTS = (
    (r"//|/\*|#", "JSON has no comments"),
    (r"['\u2018\u201c\u201d]", 'JSON has only straight double quotes (")'),
    (r"True|False|None|nan|-?inf", "JSON spells these true, false, null, NaN and Infinity"),
    (r",?\s*[\]}]", "JSON allows no comma before a closing bracket"),
    (r"\Z", "the file is cut short"),
)


def read_text(path: StrPath) -> str:
    """The text of a small file, with line feeds for line ends."""
    with open(path, "rb") as file, naming(path):
        data = file.read(_LARGEST + 1)
        if len(data) > _LARGEST:
            raise FormatError(f"it is over {_LARGEST >> 20} MiB, too large for a file of settings")
        return decode_text(data)[0]


def read_json(path: StrPath) -> Any:
    text = read_text(path)
    with naming(path):
        return parse_json(text)


def decode_text(data: bytes, encoding: str | None = None) -> tuple[str, list[str]]:
    """The text, with line feeds for line ends, and a note if its encoding was a guess."""
    notes: list[str] = []
    return "".join(text_pieces([data], encoding, notes.append)), notes


def text_pieces(chunks: Iterable[bytes], encoding: str | None, note: Callable[[str], None]) -> Iterator[str]:
    """As `decode_text`, for a file of any length that comes in `chunks` of whole characters."""
    held = ""
    for number, decoded in enumerate(_decoded(chunks, encoding, note)):
        text = held + decoded if number else _without_fence(decoded.lstrip("\ufeff"))
        body = text.rstrip("\r" + _END_MARKS)  # What these mean depends on what follows them.
        held = text[len(body) :]
        yield _with_line_feeds(body)
    yield _with_line_feeds(held.rstrip(_END_MARKS))


def _decoded(chunks: Iterable[bytes], encoding: str | None, note: Callable[[str], None]) -> Iterator[str]:
    decoder = None
    try:
        for chunk in chunks:
            Source(chunk).refuse_lfs_pointer()
            if encoding is None:
                if chunk.isascii() and b"\0" not in chunk:  # A later chunk will tell more.
                    yield chunk.decode()
                    continue
                encoding = _encoding_of(chunk)
                if encoding == "cp1252":
                    note(_NOT_UNICODE)
            decoder = decoder or codecs.getincrementaldecoder(encoding)()
            yield decoder.decode(chunk)
        if decoder is not None:
            decoder.decode(b"", final=True)
    except (LookupError, UnicodeError, TypeError) as error:
        raise FormatError(f"it cannot be read as {encoding}: {error}") from None


def _encoding_of(data: bytes) -> str:
    from charset_normalizer import from_bytes

    encodings = _ENCODINGS_BY_FIRST_ZERO.get(data.find(0, 0, 2), _ENCODINGS)
    # No sample is judged by its looks: that takes UTF-8 with a "€" in it for Windows-1252.
    match = from_bytes(data, cp_isolation=encodings, steps=1, chunk_size=0, preemptive_behaviour=False).best()
    if match is None or (match.encoding == "cp1252" and data.startswith(_UTF_16_MARKS)):
        raise FormatError("it is not text in UTF-8, UTF-16, UTF-32 or Windows-1252, or it is cut short")
    return match.encoding


def _with_line_feeds(text: str) -> str:
    if "\r" not in text:
        return text
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _without_fence(text: str) -> str:
    """Text that was copied from Markdown, without its fence. The lines keep their numbers."""
    fenced = re.fullmatch(r"```[^\r\n]*(.*[\r\n])```\s*", text, re.DOTALL)
    return fenced[1] if fenced else text


class RoundedNumber(float):
    """A JSON number that is whole as a float, and may not be the number that was written: that is `exact`."""

    exact: Decimal


def parse_json(text: str, first_line: int = 1) -> Any:
    """JSON data. A repeated key, or a number past the range of a double, is an error."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        if not text.strip():
            raise FormatError("the file is empty") from None
        rest = text[error.pos :]
        hint = next((hint for pattern, hint in _JSON_HINTS if re.match(pattern, rest)), "")
        if not hint and error.msg == "Extra data":
            hint = "the file holds more than one value"
        where = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise FormatError(f"not valid JSON at {where}: {hint or error.msg.lower()}") from None
    except FormatError:
        raise
    except RecursionError:
        raise FormatError("its JSON is nested too deeply") from None
    except ValueError:
        raise FormatError("it holds an integer of thousands of digits") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise FormatError(f"the key {shortened(repr(key))} is given twice")
    return result


def _parse_float(text: str) -> float:
    number = float(text)
    if math.isinf(number):
        raise FormatError(f"the number {shortened(text)} is too large for any floating type")
    if number and number.is_integer() and (len(text) > 16 or abs(number) >= _EXACT_FLOATS):
        rounded = RoundedNumber(number)
        rounded.exact = Decimal(text)
        return rounded
    return number


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=_parse_float)
