"""Signal processing: reading an image between its pixels, and Fourier transforms with their windows."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxbind.conformance._suites.variants._core import Array, Draw, by_reference, recipe, wide

_TRANSFORMS = ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")

_COSINE_WEIGHTS = {
    "HannWindow": (0.5, 0.5, 0),
    "HammingWindow": (25 / 46, 21 / 46, 0),
    "BlackmanWindow": (0.42, 0.5, 0.08),
}


@recipe("Upsample")
def upsample(d: Draw) -> Any:
    x, factors = d.data([*d.numbers(2, 1, 2), *d.numbers(2, 1, 4)]), [1, 1, *d.numbers(2, 1, 3)]
    d.give(x)
    d.put("scales", [float(factor) for factor in factors], np.float32)
    return x.repeat(factors[2], 2).repeat(factors[3], 3)


@recipe("Resize", weight=12)
def resize(d: Draw) -> Any:
    if d.version < 11:  # It defines nothing but whole factors.
        return upsample(d)
    mode = d.option("mode", "nearest", "linear", "linear", "cubic") if d.is_float else "nearest"
    shape = [*d.numbers(2, 1, 2), *d.numbers(2, 2, 6)]
    newer = ["half_pixel_symmetric"] * (d.version >= 19) + ["tf_crop_and_resize"] * d.is_float
    transform = d.option("coordinate_transformation_mode", *_TRANSFORMS, *newer)
    axes = [2, 3] if d.has("axes") and d.flag("axes", 0.3) else [0, 1, 2, 3]
    if len(axes) == 2:
        d.put("axes", axes)
    # Factors of two keep coordinates exact, so that a tie between two pixels is one in every precision.
    choices = (0.5, 2.0, 4.0) if mode == "nearest" else (0.5, 0.75, 1.5, 2.0)
    factors = [1.0, 1.0, d.pick(choices), d.pick(choices)]
    lengths = [size * factor for size, factor in zip(shape, factors, strict=True)]
    is_whole = all(length == int(length) for length in lengths)
    is_aligned = transform in ("align_corners", "tf_crop_and_resize")
    d.discard_if(min(lengths[2:]) < 2 or (is_aligned and not is_whole))
    if mode == "nearest" and (is_aligned or not is_whole):
        _require_no_tie(d, shape[2:], lengths[2:], transform)
    region = [0, 0, 0.25, 0.125, 1, 1, 0.75, 1.25] if transform == "tf_crop_and_resize" else []
    if region:
        d.put("roi", [region[axis + end] for end in (0, 4) for axis in axes], np.float32)
        d.option("extrapolation_value", 10.0)
    elif d.version == 11:
        d.put("roi", [], np.float32)
    if is_whole and d.flag("sizes"):
        d.put("sizes", [lengths[axis] for axis in axes])
        if d.version == 11:
            d.put("scales", [], np.float32)
    else:
        d.put("scales", [factors[axis] for axis in axes], np.float32)
    if mode == "nearest":
        d.option("nearest_mode", "round_prefer_ceil", "floor", "ceil")
    elif transform in ("half_pixel", "pytorch_half_pixel"):
        d.option("antialias", 1, 0)
    if mode == "cubic":
        d.option("cubic_coeff_a", -0.5)
        d.option("exclude_outside", 1)
    x = d.data(shape)
    if mode != "nearest":
        d.give(x)
        d.allow(64, 4)
        return by_reference(d)
    d.give(np.arange(x.size, dtype=float).reshape(shape))
    places = by_reference(d, extrapolation_value=-1.0)[0].astype(int)
    d.give(x)
    return np.append(x, d.attributes.get("extrapolation_value", 0))[places] if region else x.ravel()[places]


def _require_no_tie(d: Draw, sizes: Sequence[int], lengths: Sequence[float], transform: str) -> None:
    """Where a coordinate is a quotient, its rounding could land on either side of a pixel's edge."""
    d.discard_if(transform != "align_corners")
    for size, length in zip(sizes, lengths, strict=True):
        inner = [Fraction(at * (size - 1), int(length) - 1) for at in range(1, int(length) - 1)]
        d.discard_if(any(place.denominator <= 2 for place in inner))


@recipe("GridSample", weight=6)
def grid_sample(d: Draw) -> Any:
    d.discard_if(not d.is_float)
    prefix = "bi" if d.version < 20 else ""
    mode = d.option("mode", "nearest", f"{prefix}linear", f"{prefix}cubic").removeprefix("bi")
    rank = 3 if d.version >= 20 and mode != "cubic" and d.flag("3d", 0.3) else 2
    padding = d.option("padding_mode", "border", "reflection")
    is_aligned = d.option("align_corners", 1)
    batch, reach = d.number(1, 2), 1.6 if d.flag("outside") else 1
    # Nothing says whether the point is moved to the border, or each of its neighbours.
    d.discard_if((mode, padding) == ("cubic", "border") and (reach > 1 or not is_aligned))
    x = d.data([batch, d.number(1, 2), *d.numbers(rank, 2, 4)])
    # So coarse a grid often lies on the edge between two pixels.
    d.discard_if(mode == "nearest" and d.dtype.itemsize == 2)
    d.give(x, d.plain([batch, *d.numbers(rank, 1, 3), rank], -reach, reach))
    d.allow(0 if mode == "nearest" else 128, 8)
    d.allow(0 if mode == "nearest" else 128, 8, dtype=np.float32)  # The reference's coordinates are float32.
    return by_reference(d, mode=mode)


@recipe("AffineGrid", weight=2)
def affine_grid(d: Draw) -> Any:
    rank, batch = 3 if d.flag("3d") else 2, d.number(1, 2)
    d.option("align_corners", 1)
    d.give(d.data([batch, rank, rank + 1], -1, 1), np.array([batch, 2, *d.numbers(rank, 2, 4)], np.int64))
    d.allow(16, 4)
    d.allow(16, 4, dtype=np.float32)  # The reference computes it in float32.
    return by_reference(d)


def _regions(d: Draw, count: int) -> Array:
    corners = d.plain([count, 2], 0, 4, np.int8) / 4 + 1 / 16
    return np.concatenate([corners, corners + 1 + d.plain([count, 2], 0, 3, np.int8) / 4], 1)


@recipe("RoiAlign", weight=3)
def roi_align(d: Draw) -> Any:
    batch, count = d.number(1, 2), d.number(1, 3)
    x = d.data([batch, d.number(1, 2), 7, 8])
    d.give(x, _regions(d, count).astype(d.dtype), d.indices([count], batch, since=99))
    d.attributes.update(output_height=d.number(1, 3), output_width=d.number(1, 3))
    d.option("sampling_ratio", 1, 2)
    d.option("spatial_scale", 0.5)
    transform = d.option("coordinate_transformation_mode", "output_half_pixel", default="output_half_pixel")
    d.allow(128, 8)
    d.allow(128, 8, dtype=np.float32)
    return by_reference(d, coordinate_transformation_mode=transform)


@recipe("MaxRoiPool")
def max_roi_pool(d: Draw) -> Any:
    """Regions that the bins divide evenly: nothing says how others are cut."""
    batch, count, (rows, columns) = d.number(1, 2), d.number(1, 3), d.numbers(2, 1, 2)
    x, regions, results = d.data([batch, 2, 8, 8]), [], []
    for _ in range(count):
        image, (top, left, high, broad) = d.number(0, batch - 1), d.numbers(4, 1, 2)
        regions.append([image, left, top, left + columns * broad - 1, top + rows * high - 1])
        part = x[image, :, top : top + rows * high, left : left + columns * broad]
        results.append(part.reshape(2, rows, high, columns, broad).max((2, 4)))
    d.give(x, np.array(regions, d.dtype))
    d.put("pooled_shape", [rows, columns])
    return np.stack(results)


def _as_pairs(z: Array) -> Array:
    return np.stack([z.real, z.imag], -1)


def _as_complex(x: Array) -> Any:
    return wide(x) @ np.array([1, 1j])[: x.shape[-1]]


@recipe(*_COSINE_WEIGHTS)
def window(d: Draw) -> Any:
    size = d.number(2, 20)
    d.give(np.array(size, d.dtype))
    angles = 2 * np.pi * np.arange(size) / (size - 1 + d.option("periodic", 0))
    if d.flag("double", 0.3):
        d.put("output_datatype", TensorProto.DOUBLE)
    d.allow(32, 1, dtype=np.float32)
    first, second, third = _COSINE_WEIGHTS[d.op_type]
    return first - second * np.cos(angles) + third * np.cos(2 * angles)


@recipe("DFT", weight=3)
def fourier(d: Draw) -> Any:
    shape = [d.number(1, 2), *(d.pick((2, 3, 4, 5, 8)) for _ in range(d.number(1, 2)))]
    d.give(x := d.data([*shape, 2 if d.flag("complex") else 1]))
    axis = d.number(1, len(shape) - 1)
    d.put("axis", axis - x.ndim if d.flag("negaxis") else axis)
    length = shape[axis]
    if d.flag("length", 0.4):
        d.put("dft_length", length := d.number(2, 9))
    is_inverse = d.option("inverse", 1)
    result = (np.fft.ifft if is_inverse else np.fft.fft)(_as_complex(x), length, axis)
    if x.shape[-1] == 1 and not is_inverse and d.option("onesided", 1):
        result = result.take(range(length // 2 + 1), axis)
    d.allow(128, 4 * length, terms=length)
    return _as_pairs(result)


@recipe("STFT", weight=2)
def short_time_fourier(d: Draw) -> Any:
    length, step = d.pick((4, 6, 8)), d.number(1, 4)
    signal = d.data([d.number(1, 2), d.number(8, 20), 1])
    weights = d.plain([length], 0, 1) if d.flag("window") else None
    d.give(signal, np.array(step, np.int64), weights, np.array(length, np.int64))
    frames = np.lib.stride_tricks.sliding_window_view(_as_complex(signal), length, 1)[:, ::step]
    result = np.fft.fft(frames * (1 if weights is None else wide(weights)))
    d.put("onesided", is_onesided := int(d.flag("onesided")))
    d.allow(128, 4 * length, terms=length)
    return _as_pairs(result[..., : length // 2 + 1] if is_onesided else result)
