"""If, Loop, Scan and SequenceMap, with bodies that only pass values on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from onnxbind.conformance._suites.variants._core import Draw, LeftOpen, recipe


def _body(inputs: dict[str, int], outputs: dict[str, str], shapes: dict[str, Sequence[int]]) -> Any:
    """`inputs` have their element types, and each of `outputs` is a copy of an input."""

    def declared(name: str, like: str) -> Any:
        return helper.make_tensor_value_info(name, inputs[like], shapes.get(like, []))

    nodes = [helper.make_node("Identity", [source], [name]) for name, source in outputs.items()]
    return helper.make_graph(
        nodes,
        "body",
        [declared(name, name) for name in inputs],
        [declared(*pair) for pair in outputs.items()],
    )


@recipe("If", varied="V")
def conditional(d: Draw) -> Any:
    shape = d.shape(0, 3)
    values = {
        "then": d.data(shape),
        "else": d.data(d.shape(0, 3) if d.version >= 11 and d.flag("unlike") else shape),
    }
    for side, value in values.items():
        output = helper.make_tensor_value_info(side, d.element_type.code, value.shape)
        body = helper.make_graph(
            [helper.make_node("Identity", [f"{side}_value"], [side])], side, [], [output]
        )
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
    d.give(
        np.array(trips, np.int64), np.array(True) if not is_stopped and d.flag("condition") else None, *pair
    )
    if is_stopped:
        d.give(None, np.array(False))
        trips = 0
    d.tag(f"trips{trips}")
    seen = np.stack(pair * 2)[:trips]
    return pair[trips % 2], pair[1 - trips % 2], seen, np.arange(trips)


@recipe("Scan", varied="V", weight=2)
def scan(d: Draw) -> Any:
    """Each row becomes the state, and the state before it is collected."""
    if d.version < 9:
        raise LeftOpen
    shape, steps, code = d.shape(0, 2, empty=False), d.number(1, 4), d.element_type.code
    body = _body(
        {"state": code, "row": code}, {"next": "row", "seen": "state"}, {"state": shape, "row": shape}
    )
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
    d.put(
        "body",
        _body({"item": code, "other": code}, {"same": "item", "again": "other"}, {"item": [2], "other": [3]}),
    )
    d.give(items, other)
    return items, [other] * len(items)
