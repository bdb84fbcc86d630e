"""JSON records, such as `{"age": 40, "city": "Oslo"}`, as the feeds of a tabular model.

A model is tabular if each input that it needs is one column, or a matrix whose columns it states.
"""

import math
from typing import Any

import numpy as np

from onnxbind._util import listed, suggestion
from onnxbind.errors import Problem, ValidationError
from onnxbind.typeinfo import (
    Constraints,
    OptionalInfo,
    Signature,
    TensorInfo,
    column_lists,
    fixed_size,
)
from onnxbind.values._allowed import size_rule
from onnxbind.values._infer import describe
from onnxbind.values._json import from_json


class RecordReader:
    """`columns` has an input, with its constraints, for each key of a record. A model may have none."""

    def __init__(self, signature: Signature) -> None:
        self._constraints = signature.constraints
        self._inputs = _tabular_inputs(signature)
        self.columns = self._column_signature()
        self.counts = self._count_schema()

    def _count_schema(self) -> dict[str, int]:
        """How many records a list may have, in the words of JSON Schema."""
        dims = [dim for info in self._inputs.values() for dim in (info.shape or ())[:1]]
        limits = [size_rule(dim, self._constraints, self._inputs).limits for dim in dims]
        fixed = [size for size in map(fixed_size, dims) if size is not None]
        lows = [*fixed, *(math.ceil(low) for low, _ in limits if low is not None and low > 0)]
        highs = [*fixed, *(math.floor(high) for _, high in limits if high is not None)]
        counts = {"minItems": max(lows, default=None), "maxItems": min(highs, default=None)}
        return {word: count for word, count in counts.items() if count is not None}

    def _keys_of(self, name: str) -> tuple[str, ...]:
        return self._constraints.columns.get(name, (name,))

    def _column_signature(self) -> Signature:
        stated = self._constraints
        types, ranges, categories, lenient = {}, {}, {}, set()
        for name, info in self._inputs.items():
            own_lists = column_lists(name, stated)
            for column, key in enumerate(self._keys_of(name)):
                types[key] = TensorInfo(info.element_type, (None,))
                if name in stated.ranges:
                    ranges[key] = stated.ranges[name]
                if column in own_lists and own_lists[column]["categories"]:
                    categories[key] = own_lists[column]["categories"]
                    # An encoder's column of floats also takes fractions and NaN.
                    if own_lists[column]["lenient"] or info.element_type.is_floating:
                        lenient.add(key)
                elif name in stated.categories:
                    categories[key] = stated.categories[name]
                    if name in stated.lenient:
                        lenient.add(key)
        return Signature(
            types, {}, constraints=Constraints(ranges=ranges, categories=categories, lenient=lenient)
        )

    def takes(self, data: object) -> bool:
        """Whether `data` is meant as records. Among tensors, some value is a list or has a shape."""
        if not self._inputs:
            return False
        if isinstance(data, dict):
            return bool(data) and all(map(_is_cell, data.values()))
        return isinstance(data, list)

    def feeds(self, data: dict[str, Any] | list[Any]) -> dict[str, Any]:
        """The tensors that one record, or a list of them, stands for. Raises `ValidationError`."""
        records = data if isinstance(data, list) else [data]
        for row, record in enumerate(records):
            problems = self._misfits(record)
            if problems:
                raise ValidationError(problems).under(f"[{row}]" if records is data else "")
        cells = {key: [record[key] for record in records] for key in self.columns.inputs}
        columns = from_json(cells, self.columns)
        feeds = {}
        for name, info in self._inputs.items():
            matrix = np.stack([columns[key] for key in self._keys_of(name)], axis=1)
            feeds[name] = matrix if len(info.shape or ()) == 2 else matrix[:, 0]
        return feeds

    def _misfits(self, record: object) -> list[Problem]:
        keys = self.columns.inputs
        if not isinstance(record, dict):
            return [Problem("", f"a record of {listed(keys)}", describe(record))]
        if record.keys() == keys.keys():
            return []
        missing = [key for key in keys if key not in record]
        unknown = [str(key) for key in record if key not in keys]
        if not unknown:
            return [Problem("", f"a record with {listed(missing)} too", f"one with {listed(record)}")]
        hint = suggestion(unknown[0], missing)
        return [Problem("", f"a record of {listed(keys)}", f"one with {listed(unknown)}", hint)]


def _tabular_inputs(signature: Signature) -> dict[str, TensorInfo]:
    inputs = {}
    for name, info in signature.inputs.items():
        if isinstance(info, OptionalInfo):
            continue
        if not isinstance(info, TensorInfo) or not info.shape or fixed_size(info.shape[0]) not in (None, 1):
            return {}
        is_matrix = len(info.shape) == 2 and name in signature.constraints.columns
        is_column = info.shape[1:] in ((), (1,)) and name not in signature.constraints.columns
        if not (is_matrix or is_column):
            return {}
        inputs[name] = info
    return inputs


def _is_cell(value: object) -> bool:
    if isinstance(value, dict):
        return "shape" not in value
    return isinstance(value, str | int | float | None)
