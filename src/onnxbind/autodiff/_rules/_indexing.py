"""Operators that pick elements, whose gradient adds each back where it came from, and that scatter them."""

from collections.abc import Callable

from onnxbind.autodiff._graph import (
    END,
    INT64,
    Builder,
    Gradients,
    Node,
    Size,
    Value,
    items,
    rule,
    slice_range,
)
from onnxbind.autodiff._rules._arithmetic import unbroadcast
from onnxbind.errors import UnsupportedError


def scatter_flat(dy: Value, positions: Value, like: Value) -> Value:
    """Zeros shaped as `like`, plus each element of `dy` at its row-major position."""
    op = dy.op
    zeros = op.full(op.ReduceProd(like.shape_tensor()), 0, dy)
    flat = op.ScatterElements(zeros, positions.reshape([-1]), dy.reshape([-1]), reduction="add")
    return flat.reshape_like(like)


def gather_gradient(dy: Value, indices: Value, like: Value, axis: int) -> Value:
    """Of `Gather(like, indices, axis)`. Only the shape of `like` is used."""
    op = dy.op
    axis %= like.rank
    if indices.shape == () and indices.integers:
        index, last = indices.integers[0], like.size(axis) - 1
        before = index if index >= 0 else last + index + 1
        return dy.unsqueeze(axis).pad([axis], [before], [last - before])
    # Not ScatterND: onnxruntime shares its rows among threads, which lose updates to a repeated index.
    indices = indices.cast(INT64).reshape([-1])
    sizes = like.sizes()
    updates = dy.reshape([*sizes[:axis], indices.size(0), *sizes[axis + 1 :]])
    spread = indices.along(axis, like.rank).expand_like(updates)
    return op.ScatterElements(op.full(sizes, 0, dy), spread, updates, axis=axis, reduction="add")


def slice_gradient(
    dy: Value, like: Value, starts: Value, ends: Value, axes: Value | None, steps: Value | None
) -> Value:
    """Of `Slice(like, starts, ends, axes, steps)`. Only the shape of `like` is used."""
    op = dy.op
    count = len(items(starts) or ())
    listed = list(range(count)) if axes is None else axes.integers
    strides = [1] * count if steps is None else steps.integers
    if like.shape is None or not listed or strides is None:
        return _by_position(dy, like, lambda positions: op.Slice(positions, starts, ends, axes, steps))
    starts, ends = starts.cast(INT64), ends.cast(INT64)
    padded, before = [], []
    for at, (axis, step) in enumerate(zip(listed, strides, strict=True)):
        start, size = starts.slice(0, at, at + 1), like.size(axis)
        if step == 1:
            padded.append(axis)
            before.append(_clamped_start(start, size))
        else:
            taken = op.Slice(op.arange(size), start, ends.slice(0, at, at + 1), [0], [step])
            sizes = dy.sizes()
            sizes[axis] = size
            dy = gather_gradient(dy, taken, op.full(sizes, 0, dy), axis)
    after = [like.size(axis) - dy.size(axis) - start for axis, start in zip(padded, before, strict=True)]
    return dy.pad(padded, before, after)


def _clamped_start(start: Value, size: Size) -> Size:
    op = start.op
    if start.number == 0:
        return 0
    if start.integers and isinstance(size, int):
        return slice_range(size, start.integers[0], END, 1).start
    return op.Min(op.Max(start + op.Less(start, 0).cast(INT64) * size, 0), op.ints([size]))


def _by_position(dy: Value, x: Value, pick: Callable[[Value], Value]) -> Value:
    """The gradient of any `pick` that only copies elements of `x`: it is shown their positions."""
    return scatter_flat(dy, pick(_positions_of(x)), x)


def _positions_of(x: Value) -> Value:
    return x.op.arange(x.op.ReduceProd(x.shape_tensor())).reshape_like(x)


@rule("Gather")
def gather(op: Builder, node: Node, dy: Value) -> Gradients:
    x, indices = node.operands
    if x.shape is None:
        return _by_position(dy, x, lambda positions: op.Gather(positions, indices, **node.attributes))
    return gather_gradient(dy, indices, x, node.attr("axis"))


@rule("GatherElements")
def gather_elements(op: Builder, node: Node, dy: Value) -> Gradients:
    return op.ScatterElements(node[0].full_like(0), node[1], dy, axis=node.attr("axis"), reduction="add")


@rule("GatherND", "Compress")
def picked(op: Builder, node: Node, dy: Value) -> Gradients:
    pick = getattr(op, node.op_type)
    return _by_position(dy, node[0], lambda positions: pick(positions, node[1], **node.attributes))


@rule("Slice")
def slice_(op: Builder, node: Node, dy: Value) -> Gradients:
    return slice_gradient(dy, node[0], node[1], node[2], node.get(3), node.get(4))


@rule("TopK")
def top_k(op: Builder, node: Node, dy: Value) -> Gradients:
    return op.ScatterElements(node[0].full_like(0), op.output(node, 1), dy, axis=node.attr("axis"))


@rule("Pad")
def pad(op: Builder, node: Node, dy: Value) -> Gradients:
    x, pads, value, axes = node[0], node[1], node.get(2), node.get(3)
    if node.attr("mode") != "constant":
        return _by_position(dy, x, lambda positions: op.Pad(positions, pads, None, axes, **node.attributes))
    border = op.Pad(x.full_like(0), pads, op.scalar(1, x), axes)
    return op.Pad(dy, -pads, None, axes), None, value and unbroadcast(dy * border, value)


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
        flat = [item.reshape([-1]) for item in (value, read(_positions_of(data)), new)]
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
    positions = _positions_of(update)
    untouched = op.full(cache.shape_tensor(), -1, positions)
    sources = op.TensorScatter(untouched, positions, node.get(2), **node.attributes)
    kept = op.Less(sources, 0)
    return dy.masked(kept), scatter_flat(dy.masked(op.Not(kept)), op.Max(sources, 0), update)
