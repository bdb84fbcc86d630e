"""Fourier transforms and their windows."""

from typing import Any

import numpy as np
from onnx import TensorProto

from onnxbind.conformance._suites.variants._core import Array, Draw, recipe, wide

_COSINE_WEIGHTS = {
    "HannWindow": (0.5, 0.5, 0),
    "HammingWindow": (25 / 46, 21 / 46, 0),
    "BlackmanWindow": (0.42, 0.5, 0.08),
}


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
