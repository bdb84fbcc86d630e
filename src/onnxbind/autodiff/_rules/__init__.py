"""Gradient rules, one module for each family of operators. Importing a module registers its rules."""

from onnxbind.autodiff._rules import (  # noqa: F401
    _activations,
    _algebra,
    _arithmetic,
    _control_flow,
    _convolution,
    _indexing,
    _layout,
    _losses,
    _matmul,
    _normalization,
    _pooling,
    _recurrent,
    _reductions,
    _resize,
    _sampling,
    _scatter,
    _sequences,
)
