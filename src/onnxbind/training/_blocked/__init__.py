"""Running the convolutional part of a graph on onnxruntime's blocked kernels.

Those kernels keep an image as `[N, C/B, H, W, B]`, so that one of the processor's vectors holds B channels of
a pixel. onnxruntime uses them by itself only where the weights are constant. They are no part of ONNX, and B
depends on the processor, so this rewrite is for the graph that a session loads and never for a stored one.
"""

from onnxbind.training._blocked._rewriter import use_blocked_kernels as use_blocked_kernels
