"""Gradient rules, one module for each family of operators. Importing a module registers its rules."""

from onnxbind.autodiff._rules import (  # noqa: F401
    _activations,
    _arithmetic,
    _block_quantized,
    _control_flow,
    _indexing,
    _layout,
    _losses,
    _matmul,
    _normalization,
    _quantization,
    _recurrent,
    _reductions,
    _scatter,
    _sequences,
)
from onnxbind.autodiff._rules._activations import (
    dropout_gradient,
    gelu_gradient,
    leaky_relu_gradient,
    log_softmax_gradient,
    relu_gradient,
    sigmoid_gradient,
    softmax_gradient,
    swish_gradient,
    tanh_gelu_gradient,
    tanh_gradient,
)
from onnxbind.autodiff._rules._broadcasting import unbroadcast
from onnxbind.autodiff._rules._indexing import gather_gradient, slice_gradient
from onnxbind.autodiff._rules._losses import cross_entropy_gradient
from onnxbind.autodiff._rules._normalization import (
    all_but_channels,
    batch_norm_gradients,
    from_axis,
    inverse_rms,
    layer_norm_gradients,
    statistics,
)
from onnxbind.autodiff._rules._recurrent import recurrent
from onnxbind.autodiff._rules._spatial import (
    average_pool_gradient,
    conv_gradients,
    conv_transpose_gradients,
    max_pool_gradient,
)

__all__ = [
    "all_but_channels",
    "average_pool_gradient",
    "batch_norm_gradients",
    "conv_gradients",
    "conv_transpose_gradients",
    "cross_entropy_gradient",
    "dropout_gradient",
    "from_axis",
    "gather_gradient",
    "gelu_gradient",
    "inverse_rms",
    "layer_norm_gradients",
    "leaky_relu_gradient",
    "log_softmax_gradient",
    "max_pool_gradient",
    "recurrent",
    "relu_gradient",
    "sigmoid_gradient",
    "slice_gradient",
    "softmax_gradient",
    "statistics",
    "swish_gradient",
    "tanh_gelu_gradient",
    "tanh_gradient",
    "unbroadcast",
]
