"""Bounds on what a file may ask for. Past one of them, readers raise `FormatError`.

Each has an environment variable, `ONNXBIND_MAX_` and its name in capitals, read on first use.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import attrs

from onnxbind.errors import FormatError

__all__ = ["Limits", "current", "override"]

_POSITIVE = [attrs.validators.instance_of(int), attrs.validators.gt(0)]


@attrs.frozen(kw_only=True, cache_hash=True)
class Limits:
    """The bounds in force.

    `depth`: containers nested in a type or value. `rank`: dimensions of a tensor.
    `dense_bytes`: an array made from a description of it, such as a sparse tensor or a sampled shape.
    `expression_length`: characters in a dimension's arithmetic.
    `archive_bytes`, `archive_members`: what one archive expands to.
    `archive_ratio`: how many times its own size a large archive expands to.
    `body_bytes`: what a compressed HTTP body expands to.
    """

    depth: int = attrs.field(default=32, validator=_POSITIVE)
    rank: int = attrs.field(default=64, validator=_POSITIVE)
    dense_bytes: int = attrs.field(default=4 << 30, validator=_POSITIVE)
    expression_length: int = attrs.field(default=4096, validator=_POSITIVE)
    archive_bytes: int = attrs.field(default=32 << 30, validator=_POSITIVE)
    archive_members: int = attrs.field(default=500_000, validator=_POSITIVE)
    archive_ratio: int = attrs.field(default=200, validator=_POSITIVE)
    body_bytes: int = attrs.field(default=64 << 20, validator=_POSITIVE)


_current: Limits | None = None


def current() -> Limits:
    """The limits of this process."""
    global _current
    if _current is None:
        _current = _from_environment()
    return _current


@contextmanager
def override(**changes: int) -> Iterator[Limits]:
    """Change limits for the whole process while the block runs: `with limits.override(depth=40):`."""
    global _current
    before = current()
    _current = attrs.evolve(before, **changes)
    try:
        yield _current
    finally:
        _current = before


def check(name: str, amount: int, what: str) -> None:
    """Raise `FormatError` if `amount`, which is `what`, is past the limit `name`."""
    bound = getattr(current(), name)
    if amount > bound:
        raise FormatError(
            f"{what} is {amount}, past the {name} limit of {bound} (set {_variable(name)} to raise it)"
        )


def _variable(name: str) -> str:
    return f"ONNXBIND_MAX_{name.upper()}"


def _from_environment() -> Limits:
    settings = {}
    for name in attrs.fields_dict(Limits):
        if text := os.environ.get(_variable(name), "").strip():
            if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) > 0):
                raise FormatError(f"{_variable(name)} must be a positive whole number, not {text!r}")
            settings[name] = int(text)
    return Limits(**settings)
