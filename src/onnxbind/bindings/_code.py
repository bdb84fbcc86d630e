"""Generated code as nested brackets, which are laid out as a formatter would."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from onnxbind._util import printable

_SPECIAL_PAIR = re.compile(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)")  # The place inside `*/`, `/*` or `??`.


class Brackets(NamedTuple):
    """Items between `head` and `tail`: on one line if they fit and it is not `is_open`, else indented.

    Indented items have a line each, or with `fills` share lines.
    """

    head: str
    items: Sequence["Code"]
    tail: str
    is_open: bool = False
    fills: bool = False


Code: TypeAlias = str | Brackets


def call(function: str, *arguments: Code) -> Brackets:
    return Brackets(f"{function}(", arguments, ")")


def between(before: str, code: Code, after: str = "") -> Code:
    if isinstance(code, str):
        return before + code + after
    return code._replace(head=before + code.head, tail=code.tail + after)


def flat(code: Code) -> str:
    if isinstance(code, str):
        return code
    return code.head + ", ".join(map(flat, code.items)) + code.tail


class CodeStyle(NamedTuple):
    """A language's line width and indentation, and whether a call's last argument may have a comma."""

    width: int
    step: int
    ends_calls_with_comma: bool = True

    def laid_out(self, code: Code, indent: int = 0) -> str:
        """The lines of `code`, each with its line feed."""
        margin = " " * indent
        line = margin + flat(code)
        if isinstance(code, str) or not code.items or (len(line) <= self.width and not code.is_open):
            return line + "\n"
        items = [between("", item, ",") for item in code.items]
        if code.tail.startswith(")") and not self.ends_calls_with_comma:
            items[-1] = between("", code.items[-1], code.tail)
            return f"{margin}{code.head}\n{self._filled(items, indent + 2 * self.step)}"
        if code.fills:
            body = self._filled(items, indent + self.step)
        else:
            body = self.block(items, indent + self.step)
        return f"{margin}{code.head}\n{body}{margin}{code.tail}\n"

    def block(self, statements: Iterable[Code], indent: int = 0) -> str:
        return "".join(self.laid_out(statement, indent) for statement in statements)

    def comment(self, text: str, indent: int = 0) -> str:
        """A documentation comment of the C family. No text can end it, open another or make a trigraph."""
        margin = " " * indent
        text = _SPECIAL_PAIR.sub(r"\\", printable(text))
        if len(f"{margin}/** {text} */") <= self.width:
            return f"{margin}/** {text} */\n"
        lines = textwrap.wrap(text, self.width - indent - 3, break_on_hyphens=False)
        return f"{margin}/**\n" + "".join(f"{margin} * {line}\n" for line in lines) + f"{margin} */\n"

    def _filled(self, items: Iterable[Code], indent: int) -> str:
        lines: list[Code] = []
        for item in items:
            last = lines[-1] if lines else None
            joined = "" if last is None else f"{flat(last)} {flat(item)}"
            if joined and indent + len(joined) <= self.width:
                lines[-1] = joined
            else:
                lines.append(item)
        return self.block(lines, indent)
