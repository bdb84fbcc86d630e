"""Control flow, with bodies that only pass values on; and the sequences and optionals that it carries."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from onnxbind.conformance._suites.variants._core import Array, Draw, recipe


def _body(inputs: dict[str, int], outputs: dict[str, str], shapes: dict[str, list[int]]) -> Any:
    """`inputs` have their element types, and each of `outputs` is a copy of an input."""

    def declared(name: str, like: str) -> Any:
        return helper.make_tensor_value_info(name, inputs[like], shapes.get(like, []))

    nodes = [helper.make_node("Identity", [source], [name]) for name, source in outputs.items()]
    takes = [declared(name, name) for name in inputs]
    gives = [declared(name, source) for name, source in outputs.items()]
    return helper.make_graph(nodes, "body", takes, gives)


@recipe("If", varied="V")
def conditional(d: Draw) -> Any:
    shape = d.shape(0, 3)
    values = {
        "then": d.data(shape),
        "else": d.data(d.shape(0, 3) if d.version >= 11 and d.flag("unlike") else shape),
    }
    for side, value in values.items():
        output = helper.make_tensor_value_info(side, d.element_type.code, value.shape)
        node = helper.make_node("Identity", [f"{side}_value"], [side])
        body = helper.make_graph([node], side, [], [output])
        body.initializer.append(numpy_helper.from_array(value, f"{side}_value"))
        d.put(f"{side}_branch", body)
    side = d.choose("then", "else")
    d.give(np.full([1] * d.number(0, 1), side == "then"))
    return values[side]


@recipe("Loop", varied="V")
def loop(d: Draw) -> Any:
    """Two values change places in each round, and one of them is collected."""
    shape, trips, code = d.shape(0, 2, empty=False), d.number(0, 3), d.element_type.code
    inputs = {"round": TensorProto.INT64, "going": TensorProto.BOOL, "a": code, "b": code}
    outputs = {"again": "going", "next_a": "b", "next_b": "a", "seen": "a", "rounds": "round"}
    d.put("body", _body(inputs, outputs, {"a": shape, "b": shape}))
    is_stopped, pair = d.flag("stopped", 0.15), [d.data(shape), d.data(shape)]
    condition = np.array(True) if not is_stopped and d.flag("condition") else None
    d.give(np.array(trips, np.int64), condition, *pair)
    if is_stopped:
        d.give(None, np.array(False))
        trips = 0
    d.tag(f"trips{trips}")
    seen = np.stack(pair * 2)[:trips]
    return pair[trips % 2], pair[1 - trips % 2], seen, np.arange(trips)


@recipe("Scan", varied="V", weight=2)
def scan(d: Draw) -> Any:
    """Each row becomes the state, and the state before it is collected."""
    d.discard_if(d.version < 9)
    shape, steps, code = d.shape(0, 2, empty=False), d.number(1, 4), d.element_type.code
    shapes = {"state": shape, "row": shape}
    body = _body({"state": code, "row": code}, {"next": "row", "seen": "state"}, shapes)
    d.attributes.update(body=body, num_scan_inputs=1)
    state, rows = d.data(shape), d.data([steps, *shape])
    axes, directions = [], []
    for side in ("input", "output"):
        axes.append(d.axis(rows.ndim) if d.flag(f"{side}axis") else 0)
        directions.append(int(d.flag(f"{side}reversed")))
        d.attributes.update({f"scan_{side}_axes": axes[-1:], f"scan_{side}_directions": directions[-1:]})
    d.give(state, np.moveaxis(rows[:: 1 - 2 * directions[0]], 0, axes[0]).copy())
    seen = np.concatenate([state[None], rows[:-1]])
    return rows[-1, ...], np.moveaxis(seen[:: 1 - 2 * directions[1]], 0, axes[1])


@recipe("SequenceMap")
def sequence_map(d: Draw) -> Any:
    items, other, code = [d.data([2]) for _ in range(d.number(1, 3))], d.data([3]), d.element_type.code
    outputs = {"same": "item", "again": "other"}
    d.put("body", _body({"item": code, "other": code}, outputs, {"item": [2], "other": [3]}))
    d.give(items, other)
    return items, [other] * len(items)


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
