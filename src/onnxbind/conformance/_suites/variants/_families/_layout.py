"""Operators that make, move or repeat elements without computing on them."""

import math
from typing import Any

import numpy as np
from onnx import numpy_helper

from onnxbind.conformance._suites.variants._core import MOVED, Array, Draw, recipe
from onnxbind.typeinfo import ElementType


def _operand(d: Draw, least_rank: int = 0, most_rank: int = 5, *, empty: bool = True) -> Array:
    d.give(x := d.data(d.shape(least_rank, most_rank, empty=empty)))
    return x


@recipe("Identity", kinds=MOVED)
def identity(d: Draw) -> Any:
    return _operand(d)


@recipe("Constant", kinds=MOVED)
def constant(d: Draw) -> Any:
    value = d.data(d.shape())
    short = {"float": "value_float", "int64": "value_int", "string": "value_string"}.get(str(d.element_type))
    if short and d.has(short) and value.ndim < 2 and value.size:
        d.tag("short")
        d.put(short + "s" * value.ndim, value)
    else:
        d.put("value", numpy_helper.from_array(value))
    return value


@recipe("ConstantOfShape", kinds=MOVED, varied="T2")
def constant_of_shape(d: Draw) -> Any:
    shape, value = d.shape(), d.data([1])
    d.give(np.array(shape, np.int64))
    if d.dtype == np.float32 and d.flag("default", 0.2):
        return np.zeros(shape)
    d.put("value", numpy_helper.from_array(value))
    return np.broadcast_to(value.reshape(()), shape)


@recipe("Shape", "Size")
def sizes(d: Draw) -> Any:
    x = _operand(d)
    if d.op_type == "Size":
        return x.size
    return np.array(x.shape[d.option("start", -7, -2, 1, 6) : d.option("end", -7, -1, 0, 2, 9)], np.int64)


@recipe("Flatten", kinds=MOVED)
def flatten(d: Draw) -> Any:
    x = _operand(d)
    axis = d.attributes["axis"] = x.ndim if not x.ndim or d.flag("pastlast", 0.2) else d.axis(x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@recipe("Reshape", kinds=MOVED, weight=2)
def reshape(d: Draw) -> Any:
    x = _operand(d)
    cut = d.number(0, x.ndim)
    shape = [*x.shape[:cut], *d.pick(([math.prod(x.shape[cut:])], [1, *x.shape[cut:][::-1]]))]
    spelt, is_literal = list(shape), d.option("allowzero", 1)
    d.discard_if(not is_literal and 0 in shape[cut:])
    if cut and not is_literal and d.flag("copydim"):
        spelt[d.number(0, cut - 1)] = 0
    if x.size and d.flag("infer"):
        spelt[d.number(0, len(spelt) - 1)] = -1
    d.put("shape", spelt)
    return x.reshape(shape)


@recipe("Squeeze", kinds=MOVED)
def squeeze(d: Draw) -> Any:
    shape = d.shape(1)
    axes = d.axes(len(shape))
    for axis in axes:
        shape[axis] = 1
    d.give(x := d.data(shape))
    if d.flag("allaxes", 0.25):
        return x.squeeze()
    d.put("axes", axes)
    return x.squeeze(tuple(axes))


@recipe("Unsqueeze", kinds=MOVED)
def unsqueeze(d: Draw) -> Any:
    x, count = _operand(d, 0, 3), d.number(1, 2)
    axes = d.spelt(d.random.permutation(x.ndim + count)[:count].tolist(), x.ndim + count)
    d.put("axes", axes if d.version >= 11 else sorted(axes))
    return np.expand_dims(x, tuple(axes))


@recipe("Transpose", kinds=MOVED, weight=2)
def transpose(d: Draw) -> Any:
    x = _operand(d)
    if not x.ndim or d.flag("default", 0.2):
        return x.T
    d.put("perm", order := d.random.permutation(x.ndim).tolist())
    return x.transpose(order)


@recipe("Expand", kinds=MOVED, weight=2)
def expand(d: Draw) -> Any:
    whole = d.shape()
    d.give(x := d.data(d.broadcast(whole)))
    d.put("shape", shape := d.broadcast(whole))
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape)))


@recipe("Tile", kinds=MOVED, weight=2)
def tile(d: Draw) -> Any:
    x = _operand(d, 1, 4)
    repeats = d.numbers(x.ndim, 1, 3 if x.size < 30 else 2)
    repeats[0] *= not d.flag("norepeat", 0.1)
    d.put("repeats", repeats)
    return np.tile(x, repeats)


@recipe("Concat", kinds=MOVED, weight=2)
def concat(d: Draw) -> Any:
    shape, count = d.shape(1), d.number(1, 4)
    axis = d.axis_option(len(shape))
    lengths = d.numbers(count, 0 if d.flag("emptypart", 0.25) else 1, 3)
    d.give(*(d.data([*shape[:axis], length, *shape[axis + 1 :]]) for length in lengths))
    return np.concatenate(list(d.inputs.values()), axis)


@recipe("Split", kinds=MOVED, weight=2)
def split(d: Draw) -> Any:
    shape, count = d.shape(1), d.number(1, 4)
    axis = d.axis_option(len(shape))
    if d.flag("lengths"):
        d.put("split", lengths := d.numbers(count, 0 if d.flag("emptypart", 0.25) else 1, 3))
    else:
        lengths = [d.number(2, 3)] * count
        if d.has("num_outputs"):
            d.put("num_outputs", count)
            lengths[-1] -= count > 1 and d.flag("uneven")
    shape[axis] = sum(lengths)
    d.give(x := d.data(shape))
    return tuple(np.split(x, np.cumsum(lengths)[:-1], axis))


@recipe("Slice", kinds=MOVED, weight=4)
def slice_(d: Draw) -> Any:
    x = _operand(d, 1)
    dtype = d.other_type("Tind") if d.version >= 10 else np.dtype(np.int64)
    axes = d.axes(x.ndim) if d.flag("axes", 0.7) else list(range(x.ndim))
    far = [int(np.iinfo(dtype).max), int(np.iinfo(dtype).min), 99, -99] if d.flag("outside") else []
    has_steps = d.has("steps") and d.flag("steps")
    steps = [d.pick((1, 2, 3, -1, -2)) if has_steps else 1 for _ in axes]
    starts, ends, result = [], [], x
    for axis, step in zip(axes, steps, strict=True):
        size = x.shape[axis]
        start, end = sorted(d.numbers(2, 0, size), reverse=step < 0)
        start, end = (d.pick([each, each, each - size, *far]) for each in (start, end))
        if step < 0:
            d.tag("backwards")
            # The clamping rule and numpy's, which the text also cites, disagree.
            d.discard_if(start < -size or not size or end == np.iinfo(dtype).max)
        starts.append(start)
        ends.append(end)
        result = result.take(np.arange(size)[start:end:step], axis)
    d.put("starts", starts, dtype)
    d.put("ends", ends, dtype)
    if "axes" in d.words:
        d.put("axes", axes, dtype)
    if has_steps:
        d.put("steps", steps, dtype)
    return result


@recipe("Pad", kinds=MOVED, weight=3)
def pad(d: Draw) -> Any:
    mode = d.option("mode", "constant", "edge", "reflect", *["wrap"] * (d.version >= 19))
    x = _operand(d, 1, 4, empty=False)
    axes = d.axes(x.ndim) if d.has("axes") and d.flag("axes") else list(range(x.ndim))
    least = -1 if mode == "constant" and d.flag("crop", 0.3) else 0
    most = [x.shape[axis] - (mode == "reflect") if mode in ("reflect", "wrap") else 2 for axis in axes]
    pads = [
        d.number(least * (x.shape[axis] > 2), min(2, each))
        for axis, each in [*zip(axes, most, strict=True)] * 2
    ]
    d.put("pads", pads)
    if "axes" in d.words:
        d.put("axes", axes, d.other_type("Tind"))
    fill = np.array("" if d.dtype.hasobject else 0, d.dtype)
    if mode == "constant" and (d.element_type.name == "FLOAT8E8M0" or d.flag("value")):
        fill = d.data([]) if d.version >= 11 else np.array(1.5, d.dtype)
        d.put(*(("constant_value", fill, d.dtype) if d.version >= 11 else ("value", 1.5, None)))
    places = np.arange(x.size).reshape(x.shape)
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        places = places.take(range(max(-before, 0), places.shape[axis] + min(after, 0)), axis)
        widths = [(0, 0)] * x.ndim
        widths[axis] = max(before, 0), max(after, 0)
        places = (
            np.pad(places, widths, constant_values=-1) if mode == "constant" else np.pad(places, widths, mode)
        )
    return np.concatenate([x.ravel(), fill.ravel()])[places]


@recipe("CenterCropPad", weight=2)
def center_crop_pad(d: Draw) -> Any:
    x = _operand(d, 1, 4, empty=False)
    axes = d.axes(x.ndim) if d.flag("axes") else list(range(x.ndim))
    if "axes" in d.words:
        d.put("axes", axes)
    d.put("shape", lengths := d.numbers(len(axes), 1, 6), d.other_type("Tind"))
    places = np.arange(x.size).reshape(x.shape)
    for axis, length in zip(axes, lengths, strict=True):
        spare = places.shape[axis] - length
        widths = [(0, 0)] * x.ndim
        widths[axis] = (0, 0) if spare > 0 else (-spare // 2, -spare - -spare // 2)
        places = np.pad(places, widths, constant_values=-1).take(np.arange(length) + max(spare, 0) // 2, axis)
    return np.concatenate([x.ravel(), np.array(["" if d.dtype.hasobject else 0], d.dtype)])[places]


@recipe("DepthToSpace", "SpaceToDepth", kinds=MOVED, weight=2)
def blocks(d: Draw) -> Any:
    block, (batch, depth, height, width) = d.number(2, 3), d.numbers(4, 1, 2)
    d.put("blocksize", block)
    is_depth_last = d.option("mode", "CRD", "DCR", default="DCR") == "DCR"
    places = np.arange(batch * depth * block**2 * height * width)
    if is_depth_last:
        spread = places.reshape(batch, block, block, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        spread = places.reshape(batch, depth, block, block, height, width).transpose(0, 1, 4, 2, 5, 3)
    deep = d.data([batch, depth * block**2, height, width])
    flat = deep.ravel()[spread.reshape(batch, depth, height * block, width * block)]
    d.give(deep if d.op_type == "DepthToSpace" else flat)
    return flat if d.op_type == "DepthToSpace" else deep


@recipe("ReverseSequence", kinds=MOVED, weight=2)
def reverse_sequence(d: Draw) -> Any:
    x = _operand(d, 2, 4, empty=False)
    time_axis = int(d.flag("batchfirst"))
    d.attributes.update(time_axis=time_axis, batch_axis=1 - time_axis)
    result = x.copy()
    rows = result.swapaxes(0, 1 - time_axis)
    d.put("sequence_lens", lengths := d.numbers(len(rows), 1, rows.shape[1]))
    for row, length in zip(rows, lengths, strict=True):
        row[:length] = row[:length][::-1].copy()
    return result


@recipe("Trilu", kinds=MOVED, weight=3)
def trilu(d: Draw) -> Any:
    x, k = _operand(d, 2, 4), 0
    if d.flag("k", 0.7):
        d.put("k", k := d.pick((-7, -2, -1, 0, 1, 2, 7)))
    kept = (np.triu if d.option("upper", 0) else np.tril)(np.ones(x.shape[-2:], bool), k)
    d.discard_if(d.dtype.hasobject)  # Text has no zero.
    return np.where(kept, x, np.zeros((), d.dtype))


@recipe("EyeLike")
def eye_like(d: Draw) -> Any:
    x = _operand(d, 2, 2)
    if d.flag("dtype"):
        d.put("dtype", ElementType.from_dtype(d.other_type("T2")).code)
    return np.eye(len(x), x.shape[1], k=d.option("k", -6, -1, 1, 2))


@recipe("Range", kinds=("plain", "past32", "past53"), weight=2)
def range_(d: Draw) -> Any:
    start = {"past32": 2**32 + 1, "past53": 2**53 + 1}.get(d.kind, d.number(-5, 5))
    delta = d.pick((1, 2, 3, *(0.5, 0.25) * d.is_float)) * (-1 if d.flag("down") else 1)
    limit = start + int(math.copysign(1, delta)) * (-2 if d.flag("empty", 0.15) else d.number(1, 9))
    d.give(*(np.array(each, d.dtype) for each in (start, limit, delta)))
    return np.array([start + delta * at for at in range(max(math.ceil((limit - start) / delta), 0))], object)
