"""Text and JSON files as people save them, and signatures kept in either form."""

import json
import math
import re
from pathlib import Path
from typing import Any

from onnxbind._files import naming
from onnxbind._text import shortened
from onnxbind._wire import Source
from onnxbind.errors import FormatError
from onnxbind.testdata_loader._text_files import decode_text
from onnxbind.typeinfo import Signature

# What stands where the parser stopped, and what that says about the file.
_JSON_HINTS = (
    (r"//|/\*|#", "JSON has no comments"),
    (r"['\u2018\u201c\u201d]", 'JSON has only straight double quotes (")'),
    (r"True|False|None|nan|-?inf", "JSON spells these true, false, null, NaN and Infinity"),
    (r",?\s*[\]}]", "JSON allows no comma before a closing bracket"),
    (r"\Z", "the file is cut short"),
)


def decode(data: bytes, encoding: str | None = None) -> tuple[str, list[str]]:
    """The text, with line feeds for line ends, and a note if its encoding was a guess."""
    Source(data).refuse_lfs_pointer()
    try:
        text = decode_text(data) if encoding is None else data.decode(encoding)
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


def starts_like_json(head: bytes) -> bool:
    """Whether a file opens with a JSON object, in any Unicode encoding."""
    return re.match(rb'[\xef\xbb\xbf\xff\xfe\0\s]*\{[\0\s]*["}]', head) is not None


def read_signature(path: Path) -> Signature:
    """The signature of a model, or the one that `inspect --json` wrote."""
    with open(path, "rb") as file:
        head = file.read(256)
        is_json = path.suffix.lower() == ".json" or starts_like_json(head)
        if is_json or not file.seekable():  # A pipe, such as `<(git show ...)`, can be read only once.
            data = head + file.read()
            with naming(path):
                return (
                    Signature.from_json(parse_json(decode(data)[0]))
                    if is_json
                    else Signature.from_model(data)
                )
    return Signature.from_model(path)
