"""Pooling before Relu, so that Relu and its gradient have only the pooled elements to go through."""

from collections.abc import Collection

from onnx import GraphProto

from onnxbind.graphs._edit import remove_named
from onnxbind.graphs._index import GraphIndex
from onnxbind.typeinfo import is_op, operand


def pool_before_relu(graph: GraphProto, loose_indices: Collection[str] = ()) -> None:
    """Exchange each Relu with the MaxPool that alone reads it, in place. The two commute.

    The indices of a window with no positive element may change. So a MaxPool that gives its indices is
    left alone, unless they are among `loose_indices`.
    """
    index = GraphIndex(graph)
    between = set()
    for pool in graph.node:
        rectified = operand(pool, 0)
        relu = index.made_by(rectified, "Relu")
        if relu is None or not is_op(pool, "MaxPool") or index.uses[rectified] != 1:
            continue
        indices = [name for name in pool.output[1:] if name]
        if not all(name in loose_indices for name in indices):
            continue
        between.add(rectified)
        relu.op_type, pool.op_type = pool.op_type, relu.op_type
        relu.name, pool.name = pool.name, relu.name
        relu.attribute.extend(pool.attribute)
        relu.output.extend(indices)
        del pool.attribute[:], pool.output[1:]
    remove_named(graph.value_info, between)
