"""An estimate of the memory that a train step needs."""

import copy
import math
from collections.abc import Mapping

from onnx import ModelProto, TypeProto, helper

from onnxbind.graphs import Moving, byte_size, used_names
from onnxbind.training._flat import working_dtype
from onnxbind.training._session._core import SessionCore

_SHARE_THEIR_INPUT = ("Identity", *Moving.RESHAPES)


def peak_bytes(core: SessionCore, batch: object) -> int:
    """The weights, their gradients and moments, and the most activations that `batch` has at one time."""
    graphs = core.graphs
    stored = sum(map(byte_size, graphs.training.graph.initializer))
    stored += sum(array.nbytes for array in core.arrays.values())
    copies = 1 + (len(core.updater.optimizer.moments) if core.updater else 0)
    trained = (core.arrays[name] for name in graphs.roles.gradients)
    stored += copies * sum(array.size * working_dtype(array.dtype).itemsize for array in trained)
    shapes = {
        name: getattr(value, "shape", None) for name, value in core.train_feeder.check(batch).values.items()
    }
    return stored + _activations(graphs.training, shapes, set(graphs.roles.gradients.values()))


def _activations(model: ModelProto, shapes: Mapping[str, tuple[int, ...] | None], gradients: set[str]) -> int:
    from onnxbind.autodiff import infer_types

    model = copy.deepcopy(model)
    for value in model.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, shapes.get(value.name) or (), strict=False):
            dim.dim_value = size
    types, nodes = infer_types(model), model.graph.node
    owners: dict[str, str] = {}
    for node in nodes:
        if node.op_type in _SHARE_THEIR_INPUT:
            owners[node.output[0]] = owners.get(node.input[0], node.input[0])
    reading = ((at, node) for at, node in enumerate(nodes) if node.op_type != "Shape")
    last_use = {owners.get(name, name): at for at, node in reading for name in used_names(node)}
    freed = [0] * len(nodes)
    alive = peak = 0
    for at, node in enumerate(nodes):
        for name in node.output:
            size = 0 if name in owners or name in gradients else _bytes(types.get(name, TypeProto()))
            alive += size
            freed[last_use.get(name, at)] += size
        peak = max(peak, alive)
        alive -= freed[at]
    return peak


def _bytes(kind: TypeProto) -> int:
    """A size that cannot be inferred counts as 1."""
    tensor = kind.tensor_type
    if not tensor.elem_type:
        return 0
    sizes = (dim.dim_value if dim.HasField("dim_value") else 1 for dim in tensor.shape.dim)
    return int(math.prod(sizes) * helper.tensor_dtype_to_np_dtype(tensor.elem_type).itemsize)
