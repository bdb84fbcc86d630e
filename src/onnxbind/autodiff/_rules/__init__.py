"""Gradient rules, one module for each family of operators. Importing a module registers its rules."""

from onnxbind.autodiff._rules import (  # noqa: F401
    _control_flow,
    _layout,
    _linear,
    _quantization,
    _reductions,
    _resampling,
    _sequences,
)
from onnxbind.autodiff._rules._activations import dropout_gradient as dropout_gradient
from onnxbind.autodiff._rules._activations import gelu_gradient as gelu_gradient
from onnxbind.autodiff._rules._activations import leaky_relu_gradient as leaky_relu_gradient
from onnxbind.autodiff._rules._activations import log_softmax_gradient as log_softmax_gradient
from onnxbind.autodiff._rules._activations import relu_gradient as relu_gradient
from onnxbind.autodiff._rules._activations import sigmoid_gradient as sigmoid_gradient
from onnxbind.autodiff._rules._activations import softmax_gradient as softmax_gradient
from onnxbind.autodiff._rules._activations import swish_gradient as swish_gradient
from onnxbind.autodiff._rules._activations import tanh_gelu_gradient as tanh_gelu_gradient
from onnxbind.autodiff._rules._activations import tanh_gradient as tanh_gradient
from onnxbind.autodiff._rules._arithmetic import unbroadcast as unbroadcast
from onnxbind.autodiff._rules._convolution import conv_gradients as conv_gradients
from onnxbind.autodiff._rules._convolution import conv_transpose_gradients as conv_transpose_gradients
from onnxbind.autodiff._rules._indexing import gather_gradient as gather_gradient
from onnxbind.autodiff._rules._indexing import slice_gradient as slice_gradient
from onnxbind.autodiff._rules._losses import cross_entropy_gradient as cross_entropy_gradient
from onnxbind.autodiff._rules._normalization import all_but_channels as all_but_channels
from onnxbind.autodiff._rules._normalization import batch_norm_gradients as batch_norm_gradients
from onnxbind.autodiff._rules._normalization import from_axis as from_axis
from onnxbind.autodiff._rules._normalization import inverse_rms as inverse_rms
from onnxbind.autodiff._rules._normalization import layer_norm_gradients as layer_norm_gradients
from onnxbind.autodiff._rules._normalization import statistics as statistics
from onnxbind.autodiff._rules._pooling import average_pool_gradient as average_pool_gradient
from onnxbind.autodiff._rules._pooling import max_pool_gradient as max_pool_gradient
from onnxbind.autodiff._rules._recurrent import recurrent as recurrent
