"""Text and numbers from a model as C++: an escaped literal, or reduced to an identifier."""

import math
import re
import unicodedata
from collections.abc import Iterable

from onnxbind.bindings._code import Brackets, Code, CodeStyle
from onnxbind.bindings._cpp._reserved import is_global, is_reserved
from onnxbind.bindings._names import distinct

STYLE = CodeStyle(width=100, step=2, ends_calls_with_comma=False)

_LONG_MAX = 2**63 - 1
_ESCAPES = {ord("\\"): r"\\", ord('"'): r"\"", ord("\n"): r"\n"}


def literal(text: str | bytes) -> str:
    """The bytes of UTF-8, in ASCII: a compiler may take the header for another encoding."""
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    spelt = "".join(_ESCAPES.get(byte, chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}") for byte in data)
    return '"' + re.sub(r"(?<=\?)\?", r"\\?", spelt) + '"'  # Two in a row may start a trigraph.


def item(value: str | int | float) -> str:
    """A text for a `std::string_view`, or a number."""
    if isinstance(value, str):
        size = len(value.encode(errors="surrogatepass"))
        return f"std::string_view({literal(value)}, {size})" if "\0" in value else literal(value)
    if isinstance(value, float):
        return repr(value) if math.isfinite(value) else f"{'-' if value < 0 else ''}HUGE_VAL"
    if value < -_LONG_MAX:
        return "INT64_MIN"
    return f"{value}u" if value > _LONG_MAX else str(value)


def braces(items: Iterable[Code]) -> Brackets:
    return Brackets("{", list(items), "}", fills=True)


def identifiers(names: Iterable[str]) -> dict[str, str]:
    return distinct(names, _stem)


def namespace(name: str) -> str:
    stem = _stem(name, "model")
    return f"{stem}_" if is_global(stem) else stem


def _stem(name: str, filler: str = "value") -> str:
    unmarked = "".join(
        char for char in unicodedata.normalize("NFKD", name) if not unicodedata.combining(char)
    )
    # A name that starts with an underscore may be the compiler's.
    stem = "_".join(re.findall(r"\w+", unmarked, re.ASCII)).lstrip("_")
    if not stem.isidentifier():
        stem = f"{filler}_{stem}".rstrip("_")
    return f"{stem}_" if is_reserved(stem) else stem
