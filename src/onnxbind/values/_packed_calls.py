"""Calls of a model whose containers were lowered to plain tensors."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np

from onnxbind._util import listed, suggestion, warn
from onnxbind.errors import FormatError, Problem, SignatureWarning, UnsupportedError, ValidationError
from onnxbind.typeinfo import (
    MapInfo,
    OptionalInfo,
    SequenceInfo,
    Signature,
    TensorInfo,
    TypeInfo,
    fixed_size,
    without_optional,
)
from onnxbind.values._coerce import Array, coerce
from onnxbind.values._containers import NamedValues
from onnxbind.values._infer import describe
from onnxbind.values._sample import choose_sizes, dimension_names, sample
from onnxbind.values._shapes import key_path
from onnxbind.values._tensor_form import LoweredBoundary, TensorForm, is_container, record_of, recorded_in

_NO_AXIS = -1  # Fills the row of `shapes` of an item whose rank is lower than the others'.


def pack_inputs(signature: Signature, feeds: object) -> dict[str, Array]:
    """The tensors for a model that `edit --tensors-only` wrote, from a call of the original model.

    `signature` is that of the edited model. `feeds` is converted and checked by the original types, as
    `Session.run` does it, and an optional that is left out is absent. A model that never had a container
    gets its converted feeds.
    """
    return _packed(_record(signature), feeds)


def sampled_sequences(properties: Mapping[str, str], sizes: Mapping[str, int], seed: int) -> dict[str, Array]:
    """The tensors of each sequence input, if these are the metadata of a lowered model.

    They must fit one another, so they are packed from a `sample` of the original's inputs at these `sizes`.
    """
    record = recorded_in(properties)
    forms = [] if record is None else record.inputs.values()
    names = [
        name for form in forms if form.tensors.keys() & {"shapes", "counts"} for name in form.tensors.values()
    ]
    if record is None or not names:
        return {}
    known = sizes.keys() & dimension_names(record.original.inputs.values())
    tensors = _packed(record, sample(record.original, seed=seed, dims={name: sizes[name] for name in known}))
    return {name: tensors[name] for name in names}


def _packed(record: LoweredBoundary, feeds: object) -> dict[str, Array]:
    checked = record.checker.check(feeds)
    if checked.findings:
        warn(SignatureWarning(str(ValidationError(checked.findings))))
    tensors = {}
    for name, value in checked.values.items():
        form = record.inputs.get(name)
        if form is None:
            tensors[name] = value
            continue
        types = form.types()
        if "item" not in types:
            parts = _parts(name, without_optional(form.info), value)
        elif value is None:
            parts = {"item": np.empty(_absent_shape(types["item"], record.original, checked.sizes))}
        else:
            parts = {"item": value[np.newaxis]}
        for role, tensor in form.tensors.items():
            tensors[tensor] = np.asarray(parts[role], types[role].element_type.dtype)
    return tensors


def unpack_outputs(signature: Signature, results: Mapping[str, Any]) -> dict[str, Any]:
    """The outputs of the original model, from the tensors of one that `edit --tensors-only` wrote.

    `signature` is that of the edited model. `results` has tensors by name, and may leave out whole outputs.
    The values have the form and the order that the original's `Session.run` gives.
    """
    record = _record(signature)
    if not isinstance(results, Mapping):
        raise ValidationError(Problem("results", "a mapping of output names to tensors", describe(results)))
    for name in results.keys() - signature.outputs.keys():
        expected = f"one of the outputs ({listed(signature.outputs)})"
        note = suggestion(str(name), signature.outputs)
        raise ValidationError(Problem(str(name), expected, "an unknown name", note))
    outputs = NamedValues()
    for name in record.original.outputs:
        form = record.outputs.get(name)
        if form is None and name in results:
            outputs[name] = results[name]
        elif form is not None and any(tensor in results for tensor in form.tensors.values()):
            outputs[name] = _unpacked(form, _received(name, form, results))
    return outputs


def _record(signature: Signature) -> LoweredBoundary:
    record = record_of(signature)
    if record is not None:
        return record
    for name, info in (*signature.inputs.items(), *signature.outputs.items()):
        if is_container(info):
            raise UnsupportedError(
                f"{name!r} has the type {info}: give the signature of the model that"
                " `onnxbind edit --tensors-only` writes"
            )
    return LoweredBoundary(signature, {}, {})


def _absent_shape(stacked: TensorInfo, original: Signature, sizes: Mapping[str, int]) -> list[int]:
    """No items, but of a shape that agrees with the rest of the call and with the constraints."""
    known = {name: sizes[name] for name in dimension_names([stacked]) if name in sizes}
    alone = Signature({"": stacked}, {}, constraints=original.constraints)
    chosen: Mapping[Any, int] = known
    with suppress(FormatError):  # A size such as `n - 6` may be negative in a call that does not need it.
        chosen = choose_sizes(alone, known, pick=lambda least: least)
    return [chosen.get(dim, fixed_size(dim) or 0) for dim in stacked.shape or ()]


def _parts(name: str, info: TypeInfo | None, value: Any) -> dict[str, Any]:
    """The contents of a container's tensors by role, and of some roles that it may not have."""
    if isinstance(info, SequenceInfo):
        items = value or []
        info = info.element
    else:
        items = [] if value is None else [value]
    parts = _entries(name, items) if isinstance(info, MapInfo) else _flattened(items)
    return parts | {"present": [value is not None]}


def _flattened(items: list[Array]) -> dict[str, Any]:
    width = max([1, *(item.ndim for item in items)])
    rows = [item.shape + (_NO_AXIS,) * (width - item.ndim) for item in items]
    values = np.concatenate(items, axis=None) if items else np.empty(0)
    return {"values": values, "shapes": np.reshape(rows, (len(items), width))}


def _entries(name: str, maps: list[dict[Any, Any]]) -> dict[str, Any]:
    keys = []
    values = []
    for each in maps:
        for key, value in each.items():
            if isinstance(value, np.ndarray) and value.size != 1:
                raise ValidationError(Problem(name + key_path(key), "a single value", describe(value)))
            keys.append(key)
            values.append(value.item() if isinstance(value, np.ndarray) else value)
    return {"keys": keys, "values": values, "counts": [len(each) for each in maps]}


def _received(name: str, form: TensorForm, results: Mapping[str, Any]) -> dict[str, Array]:
    parts = {}
    for role, info in form.types().items():
        tensor = form.tensors[role]
        if tensor not in results:
            raise ValidationError(Problem(tensor, str(info), "nothing", f"it is a part of {name!r}"))
        try:
            # An optional output may lack its declared shape, as any output may.
            parts[role] = coerce(results[tensor], TensorInfo(info.element_type) if role == "item" else info)
        except ValidationError as error:
            raise error.under(tensor) from None
    return parts


def _unpacked(form: TensorForm, parts: dict[str, Array]) -> Any:
    if form.keys is not None:
        columns = _in_key_order(form.keys.tolist(), range(len(form.keys)))
        rows = parts["matrix"][:, list(columns.values())].tolist()
        return [dict(zip(columns, row, strict=True)) for row in rows]
    if "item" in parts:
        stacked = parts["item"]
        if not stacked.ndim:
            raise ValidationError(Problem(form.tensors["item"], "an axis of 0 or 1 items", "a scalar"))
        items: list[Any] = [stacked[index, ...] for index in range(len(stacked))]
    elif "keys" in parts:
        items = _maps(form, parts)
    else:
        items = _items(form, parts)
    is_present = parts["present"][0] if "present" in parts else bool(items)
    if isinstance(form.info, OptionalInfo) and not is_present:
        return None
    if isinstance(without_optional(form.info), SequenceInfo):
        return items
    if len(items) != 1:
        tensor = next(iter(form.tensors.values()))
        raise ValidationError(Problem(tensor, f"the one item of {form.info}", f"{len(items)} items"))
    return items[0]


def _items(form: TensorForm, parts: dict[str, Array]) -> list[Array]:
    if (parts["shapes"] < _NO_AXIS).any():
        raise ValidationError(Problem(form.tensors["shapes"], "sizes, or -1", str(parts["shapes"].min())))
    shapes = [[size for size in row if size != _NO_AXIS] for row in parts["shapes"].tolist()]
    pieces = _pieces(form.tensors["values"], parts["values"], [math.prod(shape) for shape in shapes])
    try:
        return [piece.reshape(shape).copy() for piece, shape in zip(pieces, shapes, strict=True)]
    except ValueError as error:  # An empty item may have sizes that no array can.
        raise ValidationError(Problem(form.tensors["shapes"], "shapes of arrays", str(error))) from None


def _maps(form: TensorForm, parts: dict[str, Array]) -> list[dict[Any, Any]]:
    counts = parts["counts"].tolist() if "counts" in parts else [len(parts["keys"])]
    if min(counts, default=0) < 0:
        raise ValidationError(Problem(form.tensors["counts"], "counts from 0", str(min(counts))))
    keys = _pieces(form.tensors["keys"], parts["keys"], counts)
    values = _pieces(form.tensors["values"], parts["values"], counts)
    return [_in_key_order(some.tolist(), theirs.tolist()) for some, theirs in zip(keys, values, strict=True)]


def _pieces(name: str, flat: Array, sizes: list[int]) -> list[Array]:
    if sum(sizes) != len(flat):
        note = "the other tensors of this output give that number"
        raise ValidationError(Problem(name, f"{sum(sizes)} elements", str(len(flat)), note))
    return [flat[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _in_key_order(keys: list[Any], values: Iterable[Any]) -> dict[Any, Any]:
    """A map in onnxruntime's order, which is that of the bytes for a text."""
    entries = dict(zip(keys, values, strict=True))
    order = sorted(entries, key=lambda key: key.encode() if isinstance(key, str) else key)
    return {key: entries[key] for key in order}
