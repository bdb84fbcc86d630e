"""Small text files, in the encodings that editors and shells save them in."""

import codecs
import json
from typing import Any

from onnxbind._files import StrPath, naming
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


def read_text(path: StrPath) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252, with line feeds for line ends."""
    with open(path, "rb") as file, naming(path):
        data = file.read(_LARGEST + 1)
        if len(data) > _LARGEST:
            raise FormatError(f"it is over {_LARGEST >> 20} MiB, too large for a file of settings")
        Source(data).refuse_lfs_pointer()
        text = decode_text(data)
    # Ctrl-Z is the end-of-file mark that Windows' `copy` appends.
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def decode_text(data: bytes) -> str:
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


def read_json(path: StrPath) -> Any:
    """The JSON data in a file. A key that is given twice, with different values, is an error."""
    text = read_text(path)
    with naming(path):
        try:
            return json.loads(text, object_pairs_hook=_without_conflicts)
        except FormatError:
            raise
        except (ValueError, RecursionError) as error:
            raise FormatError(f"not valid JSON: {error if text.strip() else 'it is empty'}") from None


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise FormatError(f"{key!r} is given twice, with different values")
        result[key] = value
    return result
