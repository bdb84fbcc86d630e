"""Data sets in `test_data_N.npz` files, as the model zoo first stored them."""

from pathlib import Path
from typing import Any

import numpy as np

from onnxbind.errors import FormatError
from onnxbind.testdata_loader._layout import Direction, file_number, natural_order
from onnxbind.testdata_loader._read._matching import Slots, listed
from onnxbind.testdata_loader._read._npz import read_npz
from onnxbind.testdata_loader._read._stored_values import Member, StoredValue
from onnxbind.typeinfo import Signature, TensorInfo


def npz_values(path: Path, signature: Signature) -> tuple[dict[Direction, list[StoredValue]], list[str]]:
    """The values of each direction, and notes.

    They are in arrays that bear the model's names, or in `input_K` and `output_K`, or else stacked in
    `inputs` and `outputs`.
    """
    arrays = read_npz(path)
    stored: dict[Direction, list[StoredValue]] = {}
    notes: list[str] = []
    used: set[str] = set()
    sides: list[tuple[Direction, Slots, Slots]] = [
        ("input", signature.inputs, signature.overridable),
        ("output", signature.outputs, {}),
    ]
    for direction, slots, overridable in sides:
        stack = f"{direction}s"
        named = [key for key in arrays if key in slots or key in overridable]
        numbered = [
            key for key in arrays if key.startswith(direction) and file_number(f"{key}.pb") is not None
        ]
        if stack in arrays and (named == [stack] * len(slots) or not named):
            items = _unstacked(arrays[stack], slots, f"{path}: {stack!r}", notes)
            stored[direction] = [
                Member(f"{stack}[{at}]", at, path, "", item) for at, item in enumerate(items)
            ]
            used.add(stack)
        elif len(named) >= len(numbered):
            stored[direction] = [Member(key, None, path, key, arrays[key]) for key in named]
            used.update(named)
        else:
            numbered.sort(key=natural_order)
            stored[direction] = [
                Member(key, file_number(f"{key}.pb"), path, "", arrays[key]) for key in numbered
            ]
            used.update(numbered)
    if unused := [repr(key) for key in arrays if key not in used]:
        notes.append(f"ignored the arrays {listed(unused)}")
    return stored, notes


def _unstacked(array: np.ndarray[Any, Any], slots: Slots, what: str, notes: list[str]) -> list[Any]:
    """The values in `array`, which has an extra first axis unless a lone value's declared rank says not."""
    could_be_stack = array.shape[:1] == (len(slots),)
    if len(slots) == 1:
        (info,) = slots.values()
        rank = len(info.shape) if isinstance(info, TensorInfo) and info.shape is not None else None
        if array.ndim == rank or not could_be_stack:
            return [array]
        if rank is None:
            notes.append("the model declares no rank, so the first axis of an array is taken for the stack")
    elif not could_be_stack:
        raise FormatError(f"{what} has shape {list(array.shape)}, which is no stack of {len(slots)} values")
    return [array[index, ...] for index in range(len(slots))]
