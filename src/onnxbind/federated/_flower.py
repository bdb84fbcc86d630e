"""Flower is optional, so it is imported by the calls that need it."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from onnxbind.errors import Problem, UnsupportedError, ValidationError
from onnxbind.training import Array


def need_flower(user: str) -> None:
    try:
        import_module("flwr")
    except ImportError:
        raise UnsupportedError(f'{user} needs a package: pip install "onnxbind[federated]"') from None


def to_record(arrays: Mapping[str, Array]) -> Any:
    from flwr import app

    record = app.ArrayRecord()
    for name, array in arrays.items():
        record[name] = app.Array(array)
    return record


def from_record(record: Mapping[str, Any]) -> dict[str, Array]:
    from flwr import app

    if not isinstance(record, app.ArrayRecord):
        raise ValidationError(Problem("arrays", "an ArrayRecord", type(record).__name__))
    return {name: array.numpy() for name, array in record.items()}
