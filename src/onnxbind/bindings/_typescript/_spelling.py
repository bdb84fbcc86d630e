"""Text and numbers from a model as TypeScript, laid out as Prettier does by default."""

import math
import re
from collections.abc import Iterable, Mapping

from onnxbind.bindings._code import Brackets, Code, CodeStyle, between

STYLE = CodeStyle(width=80, step=2)

_IDENTIFIER = re.compile(r"[A-Za-z_$][A-Za-z0-9_$]*")
_ESCAPES = {"\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"}


def literal(text: str) -> str:
    quote = "'" if text.count('"') > text.count("'") else '"'
    escapes = _ESCAPES | {quote: f"\\{quote}"}
    spelt = (escapes.get(char, char if char.isprintable() else rf"\u{{{ord(char):x}}}") for char in text)
    return quote + "".join(spelt) + quote


def number(value: int | float, *, is_big: bool = False) -> str:
    if is_big:
        return f"{value}n"
    if math.isinf(value):
        return "Infinity" if value > 0 else "-Infinity"
    return re.sub(r"\.0$|(?<=e)\+?0*|(?<=e-)0+", "", repr(value))


def array(items: Iterable[str | int], *, is_big: bool = True) -> Brackets:
    spelt = [literal(item) if isinstance(item, str) else number(item, is_big=is_big) for item in items]
    return Brackets("[", spelt, "]", fills=all(each[-1].isdigit() for each in spelt))


def key(name: str) -> str:
    if name == "__proto__":  # Any other spelling would set the object's prototype.
        return f"[{literal(name)}]"
    return name if _IDENTIFIER.fullmatch(name) else literal(name)


def member(owner: str, name: str) -> str:
    return f"{owner}.{name}" if _IDENTIFIER.fullmatch(name) else f"{owner}[{literal(name)}]"


def record(entries: Mapping[str, Code], *first: str) -> Brackets:
    """An object, with a line for each entry."""
    lines = [between(f"{key(name)}: ", code) for name, code in entries.items()]
    return Brackets("{", [*first, *lines], "}", is_open=True)
