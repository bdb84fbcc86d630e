"""onnxruntime's fused operators, spelt in standard ones where a gradient passes through them.

Importing a module registers its operators.
"""

from onnxbind.autodiff._lowering.fused import (  # noqa: F401
    _attention,
    _group_query,
    _layers,
    _quantized,
    _rotary,
)
