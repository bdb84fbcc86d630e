"""Changes to a node that keep its meaning, and let shape inference get it right."""

from onnx import helper

from onnxbind.autodiff._graph import _dims
from onnxbind.autodiff._graph._builder import Builder
from onnxbind.autodiff._graph._ir import Node, Type

_FIXED_RANKS = {"RNN": 3, "GRU": 3, "LSTM": 3, "DepthToSpace": 4, "SpaceToDepth": 4}


def prepare_for_inference(op: Builder, node: Node) -> None:
    """Prepare a node that is about to be added."""
    if node.domain or (data := node.get(0)) is None:
        return
    if node.op_type == "Range":
        # AffineGrid's definition passes vectors of one element, which fails once their shape is known.
        node.inputs = [value.squeeze(0) if value.shape == (1,) else value for value in node.operands]
    if node.op_type == "Squeeze" and len(node.operands) == 2 and node[1].shape == (0,):
        del node.inputs[1]  # Runtimes take no axes to mean all, and onnx's inference takes it to mean none.
    if data.shape is None and data.scope is op.scope and (rank := _implied_rank(node)):
        op.retype(data, Type(data.dtype, tuple(_dims.unknown() for _ in range(rank))))
    if node.attr("ceil_mode") and node.attr("auto_pad") == "NOTSET" and data.shape is not None:
        _drop_idle_windows(node)


def _implied_rank(node: Node) -> int | None:
    """The rank that the first input must have for the node to run."""
    if node.op_type in ("Conv", "ConvTranspose") and node[1].shape is not None:
        return node[1].rank
    if kernel := node.attr("kernel_shape"):
        return len(kernel) + 2
    return len(node.attr("perm", ())) or _FIXED_RANKS.get(node.op_type)


def _drop_idle_windows(node: Node) -> None:
    """Runtimes leave out a pooling window that would start in the padding at the end.

    Before opset 22 onnx's inference counts it, so the padding is cut to end with the window before.
    """
    kernel = node.attr("kernel_shape")
    count = len(kernel)
    strides, dilations = node.attr("strides") or [1] * count, node.attr("dilations") or [1] * count
    pads = list(node.attr("pads") or [0] * (2 * count))
    has_idle, needs_ceiling = False, False
    for at, size in enumerate(node[0].dims[2:]):
        if not isinstance(size, int):
            needs_ceiling = True
            continue
        span, stride, end = (kernel[at] - 1) * dilations[at] + 1, strides[at], pads[at] + size
        room = end + pads[count + at] - span
        last_start = -(-room // stride) * stride
        if last_start >= end:
            has_idle, pads[count + at] = True, max(0, last_start - stride + span - end)
        else:
            needs_ceiling |= last_start > room
    if has_idle:
        changes = {"pads": pads, "ceil_mode": int(needs_ceiling)}
        node.attributes |= {name: helper.make_attribute(name, value) for name, value in changes.items()}
