"""The hand-written part of a language's bindings, from which each binding takes only what it needs.

It is one source file, cut into pieces by lines such as `//: name < needed other`. A piece comes after those
that it needs.
"""

import re
from functools import cache
from importlib.resources import files
from typing import NamedTuple

_MARK = re.compile(r"^//: (\w+)(?: <)?(.*)\n", re.MULTILINE)


class _Helper(NamedTuple):
    needs: list[str]
    text: str


class Helpers:
    """Collects the names of the pieces that generated code uses."""

    def __init__(self, package: str, file: str) -> None:
        self._pieces = _pieces(package, file)
        self._used: set[str] = set()

    def use(self, name: str) -> str:
        if name not in self._used:
            self._used.add(name)
            for needed in self._pieces[name].needs:
                self.use(needed)
        return name

    def text(self) -> str:
        """The pieces that were used, with an empty line between any two."""
        return "\n".join(piece.text for name, piece in self._pieces.items() if name in self._used)


@cache
def _pieces(package: str, file: str) -> dict[str, _Helper]:
    _, *parts = _MARK.split(files(package).joinpath(file).read_text("utf-8"))
    return {
        name: _Helper(needs.split(), text.rstrip() + "\n")
        for name, needs, text in zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    }
