"""Operators that write updates into a copy of their data."""

from onnxbind.autodiff._graph import INT64, Builder, Gradients, Node, Value, rule
from onnxbind.autodiff._rules._indexing import positions_of, scatter_flat
from onnxbind.errors import UnsupportedError


@rule("ScatterElements", "ScatterND")
def scatter(op: Builder, node: Node, dy: Value) -> Gradients:
    data, indices, updates = node[0], node[1].cast(INT64), node[2]
    axis = node.attr("axis")

    def read(value: Value) -> Value:
        """What `value` has where each update goes."""
        return op.GatherND(value, indices) if axis is None else op.GatherElements(value, indices, axis=axis)

    def write(value: Value, new: Value, reduction: str | None = None) -> Value:
        if reduction is None:
            return op.call(node.op_type, value, indices, new, axis=axis)[0]
        # Through ScatterElements, as onnxruntime's ScatterND loses updates to a repeated index.
        flat = [item.reshape([-1]) for item in (value, read(positions_of(data)), new)]
        return op.ScatterElements(*flat, reduction=reduction).reshape_like(data)

    def is_equal(left: Value, right: Value | float) -> Value:
        return op.Equal(left, right).cast_like(dy)

    match node.attr("reduction"):
        case "none":
            return write(dy, updates.full_like(0)), None, read(dy)
        case "add":
            return dy, None, read(dy)
        case "mean":
            share = dy / write(data.full_like(1), updates.full_like(1), "add")
            return share, None, read(share)
        case "max" | "min":
            kept, won = is_equal(data, node.result), is_equal(updates, read(node.result))
            share = dy / write(kept, won, "add")
            return share * kept, None, read(share) * won
        case "mul":  # The product of the other factors, without dividing by a zero.
            data_zero, update_zero = is_equal(data, 0), is_equal(updates, 0)
            zeros = write(data_zero, update_zero, "add")
            scaled = dy * write(data + data_zero, updates + update_zero, "mul")
            d_updates = read(scaled) / (updates + update_zero) * is_equal(read(zeros), update_zero)
            return scaled / (data + data_zero) * is_equal(zeros, data_zero), None, d_updates
        case other:
            raise UnsupportedError(f"unknown reduction {other!r}")


@rule("TensorScatter")
def tensor_scatter(op: Builder, node: Node, dy: Value) -> Gradients:
    cache, update = node[0], node[1]
    positions = positions_of(update)
    untouched = op.full(cache.shape_tensor(), -1, positions)
    sources = op.TensorScatter(untouched, positions, node.get(2), **node.attributes)
    kept = op.Less(sources, 0)
    return dy.masked(kept), scatter_flat(dy.masked(op.Not(kept)), op.Max(sources, 0), update)
