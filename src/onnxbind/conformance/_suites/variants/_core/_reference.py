"""ONNX's reference evaluator as an oracle, for the operators on which it has been vetted."""

from typing import Any

import numpy as np
from onnx import defs, helper
from onnx.reference import ReferenceEvaluator

from onnxbind.conformance._suites.variants._core._draw import Draw, LeftOpen
from onnxbind.conformance._suites.variants._core._values import is_float


def by_reference(draw: Draw, count: int = 1, **attributes: Any) -> tuple[Any, ...]:
    """The node's first `count` outputs, computed in float64 by the operator's newest version."""
    names = [f"x{index}" if index in draw.inputs else "" for index in range(max(draw.inputs, default=-1) + 1)]
    outputs = [f"y{index}" for index in range(count)]
    node = helper.make_node(draw.op_type, names, outputs, **(draw.attributes | attributes))
    feeds = {
        f"x{index}": value.astype(np.float64) if is_float(value.dtype) else value
        for index, value in draw.inputs.items()
    }
    graph = helper.make_graph(
        [node],
        "oracle",
        [helper.make_empty_tensor_value_info(name) for name in feeds],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    try:
        return tuple(ReferenceEvaluator(graph, opsets={"": defs.onnx_opset_version()}).run(None, feeds))
    except Exception as error:  # It raises on some valid nodes, with errors of every class.
        raise LeftOpen from error
