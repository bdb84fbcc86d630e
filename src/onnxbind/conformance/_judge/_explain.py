"""What `--explain` adds to a failure, and the size of an error in units in the last place."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxbind._protos import ModelProto, NodeProto
from onnxbind._util import capped, shortened
from onnxbind.graphs import GraphIndex
from onnxbind.typeinfo import ElementType, float_facts
from onnxbind.values import compare, describe

_REACH = 3  # Elements shown on each side of the worst.
_MOST_WHOLE = 64
_MOST_NODES = 6


def explanation(
    model: ModelProto,
    inputs: Mapping[str, Any],
    outputs: tuple[Mapping[str, Any], Mapping[str, Any]],
    tolerance: tuple[float, float],
) -> Iterator[str]:
    """`outputs` are the actual and the expected ones, or empty where the backend gave none."""
    from onnx import numpy_helper

    actual, expected = outputs
    rtol, atol = tolerance
    name = next(
        (each for each in actual if compare(actual[each], expected.get(each), rtol=rtol, atol=atol)), ""
    )
    maker = GraphIndex(model.graph).producer(name)
    opsets = ", ".join(f"{entry.domain or 'opset'} {entry.version}" for entry in model.opset_import)
    nodes = [maker] if maker is not None else list(model.graph.node)
    yield from capped([f"node: {_node_text(node)}  [{opsets}]" for node in nodes], _MOST_NODES)
    worst = _worst_place(actual.get(name), expected.get(name), rtol, atol)
    shape = None if worst is None else expected[name].shape
    read = {each for node in nodes for each in node.input}
    stored = {
        t.name: numpy_helper.to_array(t)
        for t in model.graph.initializer
        if t.name in read and not t.external_data
    }
    for role, values in (("input", inputs), ("constant", stored)):
        for each, value in values.items():
            around = worst if getattr(value, "shape", None) == shape else None
            yield f"{role} {each}: {_value_text(value, around)}"
    if name:
        yield f"actual {name}: {_value_text(actual[name], worst)}"
        yield f"expected {name}: {_value_text(expected.get(name), worst)}"
        yield f"tolerance: rtol {rtol:.3g}, atol {atol:.3g}"


def _node_text(node: NodeProto) -> str:
    from onnx import helper

    attributes = ", ".join(shortened(helper.printable_attribute(each), 100) for each in node.attribute)  # type: ignore[arg-type]
    inputs = ", ".join(name or '""' for name in node.input)
    return f"{', '.join(node.output)} = {node.op_type}{f'<{attributes}>' if attributes else ''}({inputs})"


def _worst_place(actual: Any, expected: Any, rtol: float, atol: float) -> tuple[int, ...] | None:
    are_arrays = isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)
    if not are_arrays or actual.shape != expected.shape or not expected.size or not expected.ndim:
        return None
    errors = (actual != expected).astype(float)
    if expected.dtype.kind != "O" and actual.dtype.kind != "O":
        with np.errstate(all="ignore"):
            got, wanted = actual.astype(np.complex128), expected.astype(np.complex128)
            distance = np.nan_to_num(np.abs(got - wanted), nan=np.inf)
            is_fine = (actual == expected) | (np.isnan(got) & np.isnan(wanted))
            if ElementType.from_dtype(expected.dtype).is_floating:
                is_fine |= np.isfinite(wanted) & (distance <= atol + rtol * np.abs(wanted))
            errors = np.where(is_fine, -1, distance)
    return tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))


def _value_text(value: Any, place: tuple[int, ...] | None) -> str:
    if not isinstance(value, np.ndarray):
        return shortened(" ".join(repr(value).split()), 300)
    if place is None:
        items = [_item(each) for each in value.ravel()[:_MOST_WHOLE]]
        return f"{describe(value)} = {', '.join(items)}{', ...' * (value.size > _MOST_WHOLE)}"
    *row, at = place
    start = max(0, at - _REACH)
    near = enumerate(value[tuple(row)][start : at + _REACH + 1], start)
    items = [f">{_item(each)}<" if index == at else _item(each) for index, each in near]
    return f"{describe(value)} around {list(place)}: {', '.join(items)}"


def _item(item: Any) -> str:
    return shortened(repr(item), 40) if isinstance(item, str | bytes) else str(item)


def worst_ulps(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> float | None:
    """The largest error among the finite floats, in steps of their type at the expected value."""
    pairs = [(actual.get(name), value) for name, value in expected.items()]
    return max((_ulps(*pair) for pair in pairs if _are_like_floats(*pair)), default=None)


def _are_like_floats(actual: Any, expected: Any) -> bool:
    if not (isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)):
        return False
    is_alike = (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    return is_alike and ElementType.from_dtype(expected.dtype).is_floating


def _ulps(actual: Any, expected: NDArray[Any]) -> float:
    if actual.tobytes() == expected.tobytes():
        return 0.0
    finfo = float_facts(ElementType.from_dtype(expected.dtype))
    with np.errstate(all="ignore"):
        got, wanted = actual.astype(np.float64), expected.astype(np.float64)
        # Against an expected zero, any rounding would count as billions of steps.
        size = np.where(wanted == 0, np.abs(wanted[np.isfinite(wanted)]).max(initial=0) or 1, np.abs(wanted))
        step = np.exp2(np.floor(np.log2(np.maximum(size, float(finfo.tiny))))) * float(finfo.eps)
        errors = np.abs(got - wanted) / step
    return float(f"{errors[np.isfinite(errors)].max(initial=0.0):.3g}")
