"""Recipes, a file for each family of operators. Importing this registers them."""

from onnxbind.conformance._suites.variants._families import (
    _attention,
    _casts,
    _control,
    _elementwise,
    _indexing,
    _layout,
    _linear,
    _normalization,
    _recurrent,
    _reductions,
    _resampling,
    _sequences,
    _signals,
    _text,
    _windows,
)

__all__ = [
    "_attention",
    "_casts",
    "_control",
    "_elementwise",
    "_indexing",
    "_layout",
    "_linear",
    "_normalization",
    "_recurrent",
    "_reductions",
    "_resampling",
    "_sequences",
    "_signals",
    "_text",
    "_windows",
]
