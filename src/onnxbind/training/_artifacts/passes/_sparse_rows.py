"""Taking an embedding table's gradient from the graph as rows, in place of a table of mostly zeros."""

import math

from onnx import ModelProto, numpy_helper

from onnxbind.graphs import GraphIndex, attribute
from onnxbind.training._convention import GraphRoles
from onnxbind.training._flat import Specs

# Below both, the runtime's scatter, element by element, costs less than the calls that replace it.
_LARGE_TABLE = 1 << 17
_WIDE_ROW = 128


def find_tables(model: ModelProto, roles: GraphRoles, specs: Specs) -> dict[str, tuple[str, str]]:
    """For each parameter whose gradient is rows scattered into zeros: the names of indices and rows."""
    index = GraphIndex(model.graph)
    tables = {}
    for name, gradient in roles.gradients.items():
        _, shape = specs[name]
        size = math.prod(shape)
        is_worthwhile = size >= _LARGE_TABLE or size >= math.prod(shape[1:]) >= _WIDE_ROW
        if is_worthwhile and (found := _scattered_rows(index, gradient, len(shape))):
            tables[name] = found
    return tables


def _scattered_rows(index: GraphIndex, name: str, rank: int) -> tuple[str, str] | None:
    """Matches ScatterElements(zeros, Expand(Unsqueeze(indices)), rows), the gradient of Gather."""
    scatter = index.made_by(name, "ScatterElements")
    if scatter is None or attribute(scatter, "reduction") != b"add" or attribute(scatter, "axis", 0) != 0:
        return None
    zeros = index.made_by(scatter.input[0], "ConstantOfShape")
    spread = index.made_by(scatter.input[1], "Expand")
    if zeros is None or spread is None:
        return None
    fill = attribute(zeros, "value")
    column = index.made_by(spread.input[0], "Unsqueeze")
    if column is None or (fill and numpy_helper.to_array(fill).any()):
        return None
    axes = index.stored(column.input[-1])
    if axes is None or numpy_helper.to_array(axes).ravel().tolist() != list(range(1, rank)):
        return None
    return column.input[0], scatter.input[2]
