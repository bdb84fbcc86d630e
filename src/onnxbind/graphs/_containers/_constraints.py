"""The constraints that still hold at a lowered boundary. The record keeps all the original ones."""

from collections.abc import Mapping
from typing import TypeVar

from onnxbind.typeinfo import Constraints, Signature
from onnxbind.values import LoweredBoundary, dimension_names

_T = TypeVar("_T")


def carried_constraints(record: LoweredBoundary, lowered: Signature) -> Constraints:
    """What was stated about a container's elements holds for the tensor that has them."""
    stated = record.original.constraints
    plain = {name: name for name in (*lowered.inputs, *lowered.overridable)}
    sections = (lowered.inputs, lowered.overridable, lowered.outputs)
    dims = {name: name for section in sections for name in dimension_names(section.values())}
    holders = dict(plain)
    key_holders = {}
    counts = {}
    for name, form in record.inputs.items():
        holders[name] = form.tensors.get("item") or form.tensors["values"]
        if "keys" in form.tensors:
            key_holders[name] = form.tensors["keys"]
        if "item" in form.tensors:
            counts[dimension_names([lowered.inputs[holders[name]]])[0]] = (0, 1)
    labels = {
        name: form.keys.tolist()
        for name, form in record.outputs.items()
        if form.keys is not None and not any(isinstance(key, bytes) for key in form.keys)
    }
    known_keys = _moved(stated.keys, key_holders)
    return Constraints(
        ranges=_moved(stated.ranges, dims) | _moved(stated.ranges, holders) | counts,
        columns=_moved(stated.columns, plain),
        labels=_moved(stated.labels, {name: name for name in lowered.outputs}) | labels,
        categories=_moved(stated.categories, holders) | known_keys,
        multiples=_moved(stated.multiples, dims),
        lenient={holders[name] for name in stated.lenient if name in holders} | known_keys.keys(),
        column_categories=_moved(stated.column_categories, plain),
    )


def _moved(section: Mapping[str, _T], places: Mapping[str, str]) -> dict[str, _T]:
    return {places[name]: entry for name, entry in section.items() if name in places}
