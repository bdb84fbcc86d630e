"""Gradient rules, one module for each family of operators. Importing a module registers its rules."""

from onnxbind.autodiff._rules import (  # noqa: F401
    _activations,
    _arithmetic,
    _convolution,
    _indexing,
    _layout,
    _losses,
    _matmul,
    _normalization,
    _pooling,
    _reductions,
)
