"""The inputs of a language model that a step may leave out: the mask, the positions and an empty cache."""

import re

from onnx import TensorProto

from onnxbind.graphs import attribute
from onnxbind.training._artifacts._view import GraphView
from onnxbind.training._convention import Fill

_BY_TOKEN = {"mask": "ones", "position": "positions", "type_ids|segment": "zeros"}
_CACHE = re.compile("past|cache")


def token_input(view: GraphView) -> str | None:
    integers = [
        name
        for name, value in view.inputs.items()
        if value.type.tensor_type.elem_type in (TensorProto.INT64, TensorProto.INT32)
        and len(value.type.tensor_type.shape.dim) == 2
        and not any(re.search(pattern, name.lower()) for pattern in _BY_TOKEN)
    ]
    return "input_ids" if "input_ids" in view.inputs else next(iter(integers), None)


def fills_of(view: GraphView) -> dict[str, Fill]:
    fills = {name: _fill(view, name) for name in view.inputs}
    return {name: fill for name, fill in fills.items() if fill is not None}


def _fill(view: GraphView, name: str) -> Fill | None:
    dims = view.inputs[name].type.tensor_type.shape.dim
    value = next((value for pattern, value in _BY_TOKEN.items() if re.search(pattern, name.lower())), None)
    if value is not None and len(dims) == 2:
        return Fill(value, ("batch", "sequence"))
    if name == "use_cache_branch":
        return Fill("zeros", [1] * len(dims))
    if not _CACHE.search(name.lower()) or len(dims) < 4:
        return None
    sizes: list[int | str] = [dim.dim_value for dim in dims]  # A free length is 0.
    sizes[-4] = "batch"
    sizes[-1] = sizes[-1] or _head_size(view, name)
    return Fill("zeros", sizes) if sizes[-1] and not sizes[-2] else None


def _head_size(view: GraphView, cache: str) -> int:
    """onnxruntime-genai leaves it free in the cache's declaration."""
    for node in view.readers(cache):
        width = (view.shape(node.input[0]) or [None])[-1]
        if node.op_type == "GroupQueryAttention" and width:
            packed = 0 if node.input[1] else 2 * attribute(node, "kv_num_heads")
            return int(width // (attribute(node, "num_heads") + packed))
    return 0
