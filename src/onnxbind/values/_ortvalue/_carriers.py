"""Strings and containers into an `OrtValue` and out of one.

onnxruntime's Python package has no constructors or readers for them. So each is made as the output of a
model with one node, and read by passing it through a model with none.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, helper

from onnxbind.errors import UnsupportedError
from onnxbind.typeinfo import ElementType, MapInfo, OptionalInfo, SequenceInfo, TensorInfo, TypeInfo
from onnxbind.values._ortvalue._runtime import onnxruntime
from onnxbind.values._ortvalue._tensors import is_exotic, wrap

_RESULT = "result"


def wrap_strings(array: NDArray[Any]) -> Any:
    """A string tensor."""
    constant = helper.make_tensor("", ElementType.STRING.code, [0], [])
    constant.dims[:] = array.shape
    constant.string_data.extend(item.encode() if isinstance(item, str) else item for item in array.ravel())
    node = helper.make_node("Constant", [], [_RESULT], value=constant)
    return _run(_carrier([node], {}, TensorInfo(ElementType.STRING, None)), {})


def wrap_absent(info: OptionalInfo) -> Any:
    """An optional without a value."""
    node = helper.make_node("Optional", [], [_RESULT], type=info.element.to_proto())
    return _run(_carrier([node], {}, info), {})


def wrap_tensors(items: Sequence[NDArray[Any]], element_type: ElementType) -> Any:
    """A sequence of copies of `items`."""
    if not items:
        return _wrap_empty(SequenceInfo(TensorInfo(element_type, None)))
    carrier = _sequence_maker(element_type, len(items))
    wrapped = (
        wrap_strings(item) if element_type is ElementType.STRING else wrap(item, element_type)
        for item in items
    )
    return _run(carrier, {str(index): item for index, item in enumerate(wrapped)})


def wrap_maps(items: Sequence[dict[Any, Any]], info: MapInfo) -> Any:
    """A sequence of maps that ZipMap can make: the same keys in each, and a float for each key."""
    if not items:
        return _wrap_empty(SequenceInfo(info))
    keys = list(items[0])
    if not all(is_float_map(item, info) and item.keys() == items[0].keys() for item in items):
        raise UnsupportedError(
            f"an OrtValue can hold a sequence of {info} only if the maps have the same keys and float values"
        )
    node = _zip_map(keys, info)
    table = np.array([[item[key] for key in keys] for item in items], np.float32)
    carrier = _carrier([node], {"table": TensorInfo(ElementType.FLOAT, None)}, SequenceInfo(info))
    return _run(carrier, {"table": wrap(table, ElementType.FLOAT)})


def empty_sequence_model(info: SequenceInfo) -> tuple[bytes, str]:
    """A model without inputs that returns an empty sequence, and the name of its output."""
    match info.element:
        case TensorInfo(element_type=element_type):
            nodes = [helper.make_node("SequenceEmpty", [], [_RESULT], dtype=element_type.code)]
        case MapInfo() as item:
            no_rows = helper.make_tensor("", ElementType.FLOAT.code, [0, 1], [])
            keys = [""] if item.key_type is ElementType.STRING else [0]
            nodes = [helper.make_node("Constant", [], ["table"], value=no_rows), _zip_map(keys, item)]
        case _:
            raise UnsupportedError(f"onnxruntime has no way to carry {info} in an OrtValue")
    return _model(nodes, {}, info), _RESULT


def is_float_map(value: dict[Any, Any], info: MapInfo) -> bool:
    """Whether `value` is of the only kind that onnxruntime's Python package converts faithfully."""
    return (
        isinstance(info.value, TensorInfo)
        and info.value.element_type is ElementType.FLOAT
        and info.key_type in (ElementType.STRING, ElementType.INT64)
        and set(map(type, value.values())) == {float}
        and bytes not in set(map(type, value))
    )


def unwrap_container(value: Any, info: SequenceInfo | MapInfo) -> Any:
    """The list or dict in an `OrtValue`."""
    element = info.element if isinstance(info, SequenceInfo) else None
    if isinstance(element, TensorInfo) and is_exotic(element.element_type):
        raise UnsupportedError(f"onnxruntime has no way to read {info} from an OrtValue")
    try:
        return _reader(info).run(None, {_RESULT: value})[0]
    except UnicodeDecodeError as error:
        raise UnsupportedError("onnxruntime cannot read a string that is not UTF-8") from error


def _zip_map(keys: Sequence[Any], info: MapInfo) -> NodeProto:
    kind = "strings" if info.key_type is ElementType.STRING else "int64s"
    labels: dict[str, Any] = {f"classlabels_{kind}": keys}
    return helper.make_node("ZipMap", ["table"], [_RESULT], domain="ai.onnx.ml", **labels)


def _wrap_empty(info: SequenceInfo) -> Any:
    return _run(_load(empty_sequence_model(info)[0], info), {})


@lru_cache(maxsize=32)
def _sequence_maker(element_type: ElementType, length: int) -> Any:
    item = TensorInfo(element_type, None)
    names = [str(index) for index in range(length)]
    node = helper.make_node("SequenceConstruct", names, [_RESULT])
    return _carrier([node], dict.fromkeys(names, item), SequenceInfo(item))


@lru_cache(maxsize=32)
def _reader(info: TypeInfo) -> Any:
    return _carrier([], {_RESULT: info}, info)


def _carrier(nodes: list[NodeProto], inputs: dict[str, TypeInfo], result: TypeInfo) -> Any:
    return _load(_model(nodes, inputs, result), result)


def _model(nodes: list[NodeProto], inputs: dict[str, TypeInfo], result: TypeInfo) -> bytes:
    graph = helper.make_graph(
        nodes,
        "carrier",
        [helper.make_value_info(name, info.to_proto()) for name, info in inputs.items()],
        [helper.make_value_info(_RESULT, result.to_proto())],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 3)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def _load(model: bytes, result: TypeInfo) -> Any:
    ort = onnxruntime()
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False  # An arena would keep the largest value ever carried.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return ort.InferenceSession(model, options, ["CPUExecutionProvider"])
    except Exception as error:  # Its exceptions share no narrower base.
        raise UnsupportedError(f"onnxruntime has no way to carry {result} in an OrtValue") from error


def _run(carrier: Any, feeds: dict[str, Any]) -> Any:
    return carrier.run_with_ort_values(None, feeds)[0]
