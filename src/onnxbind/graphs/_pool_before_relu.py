"""Pooling before Relu, so that Relu and its gradient have only the pooled elements to go through."""

from collections.abc import Collection

from onnx import GraphProto

from onnxbind.graphs._edit import replace_all
from onnxbind.graphs._walk import producers, use_counts
from onnxbind.typeinfo import is_op


def pool_before_relu(graph: GraphProto, loose_indices: Collection[str] = ()) -> None:
    """Exchange each Relu with the MaxPool that alone reads it, in place. The two commute.

    The indices of a window with no positive element may change. So a MaxPool that gives its indices is
    left alone, unless they are among `loose_indices`.
    """
    makers, uses = producers(graph.node), use_counts(graph)
    between = set()
    for pool in graph.node:
        if not is_op(pool, "MaxPool") or not pool.input or uses[pool.input[0]] != 1:
            continue
        relu, indices = makers.get(pool.input[0]), [name for name in pool.output[1:] if name]
        if relu is None or not is_op(relu, "Relu") or not all(name in loose_indices for name in indices):
            continue
        between.add(pool.input[0])
        relu.op_type, pool.op_type = pool.op_type, relu.op_type
        relu.name, pool.name = pool.name, relu.name
        relu.attribute.extend(pool.attribute)
        relu.output.extend(indices)
        del pool.attribute[:], pool.output[1:]
    replace_all(graph.value_info, [value for value in graph.value_info if value.name not in between])
