"""The weights that travel between a server and its clients: as a list, or by name in an `ArrayRecord`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from onnxbind._util import listed
from onnxbind.errors import Problem, ValidationError
from onnxbind.federated._flower import from_record, need_flower, to_record
from onnxbind.training import Array, TrainingSession, assign_shared, core_of, shared_weights


def get_parameters(session: TrainingSession) -> list[Array]:
    """What a client sends: copies of the trained parameters and running statistics, float32 or wider."""
    return [array.astype(_sent_type(array)) for array in shared_weights(session).values()]


def set_parameters(session: TrainingSession, arrays: Sequence[Array]) -> None:
    """Give a session the arrays that `get_parameters` made of another.

    An array that has the wrong shape or is not finite raises `ValidationError`, and then nothing changes.
    """
    assign_shared(session, checked(session, arrays))


def get_arrays(session: TrainingSession) -> Any:
    """The arrays of `get_parameters` by name, in a Flower `ArrayRecord`: a strategy's `initial_arrays`."""
    need_flower("get_arrays")
    return to_record(dict(zip(shared_weights(session), get_parameters(session), strict=True)))


def set_arrays(session: TrainingSession, arrays: Mapping[str, Any]) -> None:
    """Give a session an `ArrayRecord`, such as a strategy's `result.arrays`.

    It refuses what `set_parameters` refuses, and the names of another model.
    """
    need_flower("set_arrays")
    given = from_record(arrays)
    set_parameters(session, [given[key] for key in keys_in_order(session, given)])


def keys_in_order(session: TrainingSession, keys: Collection[str]) -> list[str]:
    """A record's keys, in the order of `get_parameters`. They are names, or the places in that list."""
    names = list(shared_weights(session))
    for order in (names, [str(place) for place in range(len(names))]):
        if set(keys) == set(order):
            return order
    missing = [name for name in names if name not in keys]
    strange = [key for key in keys if key not in names]
    actual = f"{len(keys)} (missing: {listed(missing)}; unknown: {listed(strange)})"
    note = "is it another model's? get_arrays gives this one's"
    raise ValidationError(Problem("update", f"{len(names)} arrays", actual, note))


def checked(session: TrainingSession, arrays: Sequence[Array]) -> dict[str, Array]:
    """The arrays by name, in the types in which they are sent."""
    stored = core_of(session).arrays
    names = list(shared_weights(session))
    if len(arrays) != len(names):
        raise ValidationError(
            Problem("update", f"{len(names)} arrays", str(len(arrays)), "is it another model's?")
        )
    values: dict[str, Array] = {}
    problems = []
    for name, given in zip(names, map(np.asarray, arrays), strict=True):
        like = stored[name]
        if given.shape != like.shape or given.dtype.kind != "f":
            actual = f"{given.dtype}{list(given.shape)}"
            problems.append(Problem(repr(name), f"floats of shape {list(like.shape)}", actual))
            continue
        with np.errstate(over="ignore"):
            values[name] = given.astype(_sent_type(like))
            is_finite = np.isfinite(values[name].astype(like.dtype, copy=False)).all()
        if not is_finite:
            problems.append(Problem(repr(name), f"numbers that are finite in {like.dtype}", "others"))
    if problems:
        raise ValidationError(problems).under("the update's ")
    return values


def _sent_type(array: Array) -> type:
    return np.float64 if array.dtype == np.float64 else np.float32
