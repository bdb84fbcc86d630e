"""Operators on sequences and optionals."""

from typing import Any

import numpy as np
from onnx import helper

from onnxbind.conformance._suites.variants._core import Array, Draw, recipe


def _items(d: Draw, least: int = 1) -> list[Array]:
    return [d.data(d.numbers(d.number(0, 2), 1, 3)) for _ in range(d.number(least, 4))]


def _position(d: Draw, low: int, high: int) -> int:
    at = d.number(low, high)
    d.tag("negindex" if at < 0 else "index")
    d.put("position", at, d.other_type("I"))
    return at


@recipe("SequenceConstruct")
def construct(d: Draw) -> Any:
    d.give(*(items := _items(d)))
    return items


@recipe("SequenceEmpty")
def empty(d: Draw) -> Any:
    d.put("dtype", d.element_type.code)
    return []


@recipe("SequenceLength")
def length(d: Draw) -> Any:
    d.give(items := _items(d, 0))
    return len(items)


@recipe("SequenceAt")
def at(d: Draw) -> Any:
    d.give(items := _items(d))
    return items[_position(d, -len(items), len(items) - 1)]


@recipe("SequenceErase")
def erase(d: Draw) -> Any:
    d.give(items := _items(d))
    result = list(items)
    del result[-1 if d.flag("last", 0.3) else _position(d, -len(items), len(items) - 1)]
    return result


@recipe("SequenceInsert")
def insert(d: Draw) -> Any:
    d.give(items := _items(d, 0), new := d.data([2]))
    result = list(items)
    result.insert(len(items) if d.flag("last", 0.3) else _position(d, -len(items), len(items)), new)
    return result


@recipe("ConcatFromSequence", weight=2)
def concat(d: Draw) -> Any:
    shape, is_stacked = d.shape(1, 3), d.option("new_axis", 1)
    d.give(items := [d.data(shape) for _ in range(d.number(1, 3))])
    return (np.stack if is_stacked else np.concatenate)(items, d.axis_option(len(shape) + is_stacked))


@recipe("SplitToSequence", weight=2)
def split(d: Draw) -> Any:
    d.give(x := d.data(d.shape(1, 3, empty=False)))
    axis, form = d.axis_option(x.ndim), d.choose("ones", "chunks", "lengths")
    size = x.shape[axis]
    if form == "ones":
        parts = np.split(x, size, axis)
        return parts if d.option("keepdims", 0) else [part.squeeze(axis) for part in parts]
    chunk = d.number(1, size)
    d.put("split", chunk if form == "chunks" else [chunk, size - chunk], d.other_type("I"))
    return np.split(x, list(range(chunk, size, chunk)) if form == "chunks" else [chunk], axis)


def _content(d: Draw) -> Any:
    return _items(d) if d.flag("sequence", 0.3) else d.data(d.shape(0, 2))


@recipe("Optional")
def optional(d: Draw) -> Any:
    if d.flag("absent", 0.3):
        d.put("type", helper.make_tensor_type_proto(d.element_type.code, [2]))
        return None
    d.give(content := _content(d))
    return content


@recipe("OptionalGetElement", "OptionalHasElement")
def unwrap(d: Draw) -> Any:
    if d.op_type == "OptionalHasElement" and d.flag("absent", 0.4):
        d.give(())
        return False
    content = _content(d)
    d.give(content if d.version >= 18 and d.flag("bare", 0.3) else (content,))
    return content if d.op_type == "OptionalGetElement" else True
