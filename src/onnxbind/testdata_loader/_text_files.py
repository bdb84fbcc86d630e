"""Text and JSON files, as editors, shells and spreadsheets save them."""

import codecs
import json
import math
import re
from typing import Any

from onnxbind._files import StrPath, naming
from onnxbind._text import shortened
from onnxbind._wire import Source
from onnxbind.errors import FormatError

_LARGEST = 16 << 20
# UTF-32 first: its little-endian mark starts with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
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
        return decode(data)[0]


def read_json(path: StrPath) -> Any:
    text = read_text(path)
    with naming(path):
        return parse_json(text)


def decode(data: bytes, encoding: str | None = None) -> tuple[str, list[str]]:
    """The text, with line feeds for line ends, and a note if its encoding was a guess."""
    Source(data).refuse_lfs_pointer()
    try:
        text = _guessed_text(data) if encoding is None else data.decode(encoding)
    except (LookupError, UnicodeError) as error:
        raise FormatError(f"it cannot be read as {encoding}: {error}") from None
    notes = []
    if encoding is None and not text.isascii() and len(text) == len(data):
        notes.append("it is not UTF-8, and was read as Windows-1252; --encoding names another encoding")
    # Ctrl-Z is the end-of-file mark that Windows' `copy` appends.
    text = text.lstrip("\ufeff").rstrip("\x1a\0")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if text.startswith("```") and text.rstrip().endswith("\n```"):  # Copied from Markdown with its fence.
        text = text[text.index("\n") :].rstrip().removesuffix("```")
    return text, notes


def parse_json(text: str) -> Any:
    """JSON data. A repeated key, or a number past the range of a double, is an error."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeats, parse_float=_finite)
    except json.JSONDecodeError as error:
        if not text.strip():
            raise FormatError("the file is empty") from None
        rest = text[error.pos :]
        hint = next((hint for pattern, hint in _JSON_HINTS if re.match(pattern, rest)), "")
        if not hint and error.msg == "Extra data":
            hint = "the file holds more than one value"
        where = f"line {error.lineno}, column {error.colno}"
        raise FormatError(f"not valid JSON at {where}: {hint or error.msg.lower()}") from None
    except FormatError:
        raise
    except RecursionError:
        raise FormatError("its JSON is nested too deeply") from None
    except ValueError:
        raise FormatError("it holds an integer of thousands of digits") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise FormatError(f"the key {shortened(repr(key))} is given twice")
        result[key] = value
    return result


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise FormatError(f"the number {shortened(text)} is too large for any floating type")
    return number


def _guessed_text(data: bytes) -> str:
    """Text by its byte-order mark or zero bytes; else UTF-8; else Windows-1252."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None and b"\0" in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        return data.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        if encoding:
            raise FormatError(f"it starts as {encoding.upper()} text, but is cut short or damaged") from None
        return data.decode("cp1252", errors="replace")
