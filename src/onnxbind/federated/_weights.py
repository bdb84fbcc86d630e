"""The weights that travel between a server and its clients: as a list, or by name in an `ArrayRecord`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from onnxbind._util import listed
from onnxbind.errors import Problem, ValidationError
from onnxbind.federated._flower import from_record, need_flower, to_record
from onnxbind.training import Array, TrainingSession, assign_shared, core_of, shared_weights
from onnxbind.typeinfo import is_op

_NEGATIVE_VARIANCE = (
    "the likely cause is a server optimizer that extrapolates, such as FedAvgM or FedAdam, or added noise; "
    "use plain FedAvg, or generate the artifacts with freeze_batch_norm=True"
)


def get_parameters(session: TrainingSession) -> list[Array]:
    """What a client sends: copies of the trained parameters and running statistics, float32 or wider."""
    return [array.astype(_sent_type(array)) for array in shared_weights(session).values()]


def set_parameters(session: TrainingSession, arrays: Sequence[Array]) -> None:
    """Give a session the arrays that `get_parameters` made of another.

    An array that has the wrong shape or is not finite raises `ValidationError`, and then nothing changes.
    So does a running variance below 0.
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
    raise ValidationError(Problem("update", f"{len(names)} arrays", actual, _likely_cause(len(keys))))


def _likely_cause(count: int) -> str:
    if not count:
        return "a strategy's result has none if every round failed; see the nodes' errors"
    return "is it another model's?"


def checked(session: TrainingSession, arrays: Sequence[Array]) -> dict[str, Array]:
    """The arrays by name, in the types in which they are sent."""
    stored = core_of(session).arrays
    names = list(shared_weights(session))
    if len(arrays) != len(names):
        note = _likely_cause(len(arrays))
        raise ValidationError(Problem("update", f"{len(names)} arrays", str(len(arrays)), note))
    variances = _variances(session)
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
        elif name in variances and (given < 0).any():
            expected = "a running variance of 0 or more"
            problems.append(Problem(repr(name), expected, f"{given.min():.3g}", _NEGATIVE_VARIANCE))
    if problems:
        raise ValidationError(problems).under("the update's ")
    return values


def _variances(session: TrainingSession) -> set[str]:
    """What batch normalisation takes as a variance. The training graph reads it through copies."""
    sources: dict[str, str] = {}
    variances = set()
    for node in core_of(session).graphs.training.graph.node:
        if is_op(node, "Where", "Cast", "Identity"):
            sources[node.output[0]] = sources.get(node.input[-1], node.input[-1])
        elif is_op(node, "BatchNormalization"):
            variances.add(sources.get(node.input[4], node.input[4]))
    return variances


def _sent_type(array: Array) -> type:
    return np.float64 if array.dtype == np.float64 else np.float32
