"""Text and JSON files, as editors, shells and spreadsheets save them."""

import codecs
import gzip
import json
import math
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from io import BufferedReader
from itertools import chain
from typing import Any

from onnxbind._util._paths import StrPath, naming
from onnxbind._util._text import shortened
from onnxbind._util._wire import Source
from onnxbind.errors import FormatError

_LARGEST = 16 << 20
_NAME_THE_ENCODING = (
    "name the file's encoding with --encoding (encoding= in Python); Excel on Windows writes cp1252"
)
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_OPENING_FENCE = re.compile(r"```[^\r\n]*(?=[\r\n])")
_CLOSING_FENCE = re.compile(r"(?<=[\r\n])```\s*+\Z")
_UNDECIDED = "\r\n\x1a\0` \t"  # What these mean depends on what follows them.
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
        return decode_settings(data)


def read_json(path: StrPath) -> Any:
    text = read_text(path)
    with naming(path):
        return parse_json(text)


@contextmanager
def unzipped(file: BufferedReader) -> Iterator[BufferedReader | gzip.GzipFile]:
    """The file itself, or what it holds if it is compressed with gzip."""
    try:
        yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise FormatError(f"it is compressed with gzip, but cut short or damaged ({error})") from None


def decode_settings(data: bytes) -> str:
    """The text of a file for which no option names an encoding."""
    return decode_text(data, remedy="save the file as UTF-8")


def decode_text(data: bytes, encoding: str | None = None, remedy: str = _NAME_THE_ENCODING) -> str:
    """The text, with line feeds for line ends. With no `encoding` it must be UTF-8, UTF-16 or UTF-32."""
    return with_line_feeds("".join(text_pieces(iter([data]), encoding, remedy)).rstrip("\0"))


def text_pieces(
    chunks: Iterator[bytes], encoding: str | None, remedy: str = _NAME_THE_ENCODING
) -> Iterator[str]:
    """The text of a file of any length, with its own line ends. A chunk may end inside a character.

    A piece does not end inside a line end. A Markdown fence is left out, and the lines keep their numbers.
    """
    head = next(chunks, b"")
    Source(head).refuse_lfs_pointer()
    if not encoding or head.startswith(_MARKS):  # A file that states its encoding knows best.
        encoding = json.detect_encoding(head)
    line = 1
    held = ""
    fence = None
    try:
        "".encode(encoding)  # Unlike `iterdecode`, this refuses codecs such as "hex".
        for number, text in enumerate(codecs.iterdecode(chain([head], chunks), encoding)):
            if number == 0:
                text = text.lstrip("\ufeff")
                if fence := _OPENING_FENCE.match(text):
                    text = text[fence.end() :]
            body = text.rstrip(_UNDECIDED)
            if body:
                piece = held + body
                held = ""
                line += piece.count("\n") or piece.count("\r")
                yield piece
            held += text[len(body) :]
    except LookupError:
        raise FormatError(f"{encoding!r} is not the name of a text encoding") from None
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            held += error.object[: error.start].decode(error.encoding, "replace")
        line += with_line_feeds(held).count("\n")
        raise FormatError(f"line {line} is not {encoding} text; {remedy}") from None
    yield _CLOSING_FENCE.sub("", held) if fence else _without_end_marks(held)


def _without_end_marks(ending: str) -> str:
    """Windows' `copy` appends Ctrl-Z. NULs are padding after a line end, and else part of the last cell."""
    body = ending.rstrip("\x1a\0")
    return body if body.endswith(("\r", "\n")) else ending.rstrip("\x1a")


def with_line_feeds(text: str) -> str:
    if "\r" not in text:
        return text
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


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
