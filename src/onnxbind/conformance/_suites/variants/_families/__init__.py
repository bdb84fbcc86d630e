"""Recipes, a file for each family of operators. Importing this registers them."""

from onnxbind.conformance._suites.variants._families import (  # noqa: F401
    _casts,
    _control,
    _elementwise,
    _indexing,
    _layout,
    _linear,
    _normalization,
    _reductions,
    _sequence_models,
    _signals,
    _text,
    _windows,
)
