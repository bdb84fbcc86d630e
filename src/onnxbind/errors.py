"""The errors and the warning that onnxbind raises."""

from collections.abc import Iterable
from typing import Any

import attrs

__all__ = [
    "Cancelled",
    "ExecutionError",
    "FormatError",
    "OnnxBindError",
    "Problem",
    "SignatureWarning",
    "UnsupportedError",
    "ValidationError",
]


def printable(text: str, *, keep_lines: bool = False) -> str:
    """Escape every character that a terminal could act on; `keep_lines` spares line feeds."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or (keep_lines and char == "\n") else ascii(char)[1:-1] for char in text
    )


class OnnxBindError(Exception):
    """The base of every error that onnxbind raises."""


class FormatError(OnnxBindError, ValueError):
    """A file or message is malformed, or past one of the stated `limits`."""


@attrs.frozen
class Problem:
    """One way in which a value does not fit its type.

    `path` leads from the input's name, if there is one, into the container: `probs[2]['cat']`.
    `note` adds the cause or the remedy.
    """

    path: str
    expected: str
    actual: str
    note: str = ""

    def under(self, prefix: str) -> "Problem":
        """The same problem, seen from the container or call that holds the value at `prefix`."""
        return attrs.evolve(self, path=prefix + self.path)

    def __str__(self) -> str:
        where = f"{self.path}: " if self.path else ""
        note = f"; {self.note}" if self.note else ""
        return printable(f"{where}expected {self.expected}, got {self.actual}{note}")


class ValidationError(OnnxBindError, ValueError):
    """A value does not fit its type. `problems` lists every `Problem` found."""

    def __init__(self, problems: Problem | Iterable[Problem]) -> None:
        self.problems = [problems] if isinstance(problems, Problem) else list(problems)
        if len(self.problems) == 1:
            super().__init__(str(self.problems[0]))
        else:
            super().__init__("\n  ".join([f"{len(self.problems)} problems:", *map(str, self.problems)]))

    def under(self, prefix: str) -> "ValidationError":
        """The same problems, with `prefix` before each path."""
        return type(self)(problem.under(prefix) for problem in self.problems)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problems,), self.__dict__


class UnsupportedError(OnnxBindError):
    """The model or value is valid, but this backend cannot do it."""


class ExecutionError(OnnxBindError):
    """The runtime failed."""


class Cancelled(OnnxBindError):
    """A call was stopped by its timeout, or from another thread."""


class SignatureWarning(UserWarning):
    """A value disagrees with a part of the signature that exporters often get wrong."""
