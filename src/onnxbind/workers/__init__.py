"""Worker processes, so that a crash or a hang costs one call. Internal: nothing here is public.

Names are loaded on first use: a worker imports this package before it knows whether it needs onnx.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
