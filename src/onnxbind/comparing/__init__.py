"""Whether two models or runtimes agree, and if not, at which node.

`compare_models` and its results are public in `onnxbind.conformance`. `Judge` is the one rule of agreement,
which `edit` and `test --against` use too.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
