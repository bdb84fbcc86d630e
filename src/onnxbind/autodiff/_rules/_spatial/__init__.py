"""Rules of the operators that slide a window over an image, or sample it at other places."""

from onnxbind.autodiff._rules._spatial import _resize, _sampling  # noqa: F401
from onnxbind.autodiff._rules._spatial._convolution import conv_gradients, conv_transpose_gradients
from onnxbind.autodiff._rules._spatial._pooling import average_pool_gradient, max_pool_gradient

__all__ = ["average_pool_gradient", "conv_gradients", "conv_transpose_gradients", "max_pool_gradient"]
