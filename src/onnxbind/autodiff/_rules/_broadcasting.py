"""Undoing broadcasting in a gradient."""

from onnxbind.autodiff._graph import Value, alike


def unbroadcast(gradient: Value, like: Value) -> Value:
    """Sum `gradient` over the axes along which `like` was broadcast to its shape."""
    if gradient.shape is None or like.shape is None:
        return _sum_at_run_time(gradient, like)
    extra = gradient.rank - like.rank
    stretched, doubtful = [], []
    for axis, (own, full) in enumerate(zip(like.shape, gradient.shape[extra:], strict=True)):
        if own == 1 and full != 1:
            stretched.append(axis)
        elif full != 1 and not isinstance(own, int) and not alike(own, full):
            doubtful.append(axis)
    if stretched and extra:
        gradient = gradient.sum([*range(extra), *(extra + axis for axis in stretched)], keep=True)
        gradient = gradient.squeeze(*range(extra))
    else:
        gradient = gradient.sum(range(extra)).sum(stretched, keep=True)
    if not doubtful:
        return gradient
    op = like.op
    axes = op.Compress(
        op.ints(doubtful), op.Equal(op.ints([like.size(axis) for axis in doubtful]), 1), axis=0
    )
    return op.ReduceSum(gradient, axes, noop_with_empty_axes=1)


def _sum_at_run_time(gradient: Value, like: Value) -> Value:
    op = like.op
    shape = like.shape_tensor()
    rank = op.Shape(gradient.shape_tensor())
    aligned = op.Concat(op.full(rank - op.Shape(shape), 1, shape), shape, axis=0)
    axes = op.Compress(op.arange(rank), op.Equal(aligned, 1), axis=0)
    return op.ReduceSum(gradient, axes, noop_with_empty_axes=1).reshape(shape)
