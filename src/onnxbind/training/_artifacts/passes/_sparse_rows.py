"""Taking an embedding table's gradient from the graph as rows, in place of a table of mostly zeros."""

import math

from onnx import ModelProto, NodeProto, numpy_helper

from onnxbind.graphs import attribute, is_op, producers
from onnxbind.training._convention import GraphRoles
from onnxbind.training._flat import Specs

# Below both, the runtime's scatter, element by element, costs less than the calls that replace it.
_LARGE_TABLE = 1 << 17
_WIDE_ROW = 128


def find_tables(model: ModelProto, roles: GraphRoles, specs: Specs) -> dict[str, tuple[str, str]]:
    """For each parameter whose gradient is rows scattered into zeros: the names of indices and rows."""
    graph = model.graph
    makers = producers(graph.node)
    constants = {tensor.name: tensor for tensor in graph.initializer}

    def producer(name: str, op_type: str) -> NodeProto | None:
        node = makers.get(name)
        return node if is_op(node, op_type) else None

    def constant(name: str) -> list[float] | None:
        node = producer(name, "Constant")
        tensor = attribute(node, "value") if node else constants.get(name)
        return None if tensor is None else numpy_helper.to_array(tensor).reshape(-1).tolist()

    def scattered_rows(name: str, rank: int) -> tuple[str, str] | None:
        """Matches ScatterElements(zeros, Expand(Unsqueeze(indices)), rows), the gradient of Gather."""
        scatter = producer(name, "ScatterElements")
        if not scatter or attribute(scatter, "reduction") != b"add" or attribute(scatter, "axis", 0) != 0:
            return None
        zeros, spread = producer(scatter.input[0], "ConstantOfShape"), producer(scatter.input[1], "Expand")
        column = spread and producer(spread.input[0], "Unsqueeze")
        if not zeros or not column or constant(column.input[-1]) != list(range(1, rank)):
            return None
        fill = attribute(zeros, "value")
        return None if fill and numpy_helper.to_array(fill).any() else (column.input[0], scatter.input[2])

    tables = {}
    for name, output in roles.gradients.items():
        shape = specs[name][1]
        size, width = math.prod(shape), math.prod(shape[1:])
        worthwhile = size >= _LARGE_TABLE or size >= width >= _WIDE_ROW
        if worthwhile and (found := scattered_rows(output, len(shape))):
            tables[name] = found
    return tables
