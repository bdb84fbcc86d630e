"""Faults that leave a right answer: writing to an input, and answering from memory."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from onnxbind.errors import OnnxBindError
from onnxbind.sessions import BackendDied, Session
from onnxbind.typeinfo import element_type_of
from onnxbind.values import clone, compare

Values = Mapping[str, Any]


def _are_equal(one: Any, other: Any) -> bool:
    return not compare(one, other, rtol=0, atol=0)


def written_inputs(given: Values, original: Values) -> Iterator[str]:
    for name, value in original.items():
        if not _are_equal(given[name], value):
            yield f"the backend wrote to its input {name!r}"


def is_stale(session: Session, reopen: Callable[[], Session], inputs: Values, outputs: Values) -> bool:
    """Whether other inputs get the same `outputs` again, though a new session gives them others."""
    others = _other_inputs(inputs)
    try:
        if others is None or not _are_equal(dict(session.run(clone(others))), dict(outputs)):
            return False
        with reopen() as fresh:
            if _are_equal(dict(fresh.run(others)), dict(outputs)):
                return False
        with reopen() as fresh, reopen() as again:  # One that draws numbers when it loads is not stale.
            return _are_equal(*(dict(each.run(clone(dict(inputs)))) for each in (fresh, again)))
    except BackendDied:
        raise
    except OnnxBindError:
        return False


def _other_inputs(inputs: Values) -> dict[str, Any] | None:
    """The first input with its elements moved on by one, so that they stay in their range."""
    name, first = next(iter(inputs.items()), ("", None))
    element_type = element_type_of(first.dtype) if isinstance(first, np.ndarray) else None
    if first is None or element_type is None or first.size < 2:
        return None
    return {**clone(dict(inputs)), name: np.roll(first, 1)}
