"""The elements of a `TensorProto`, as an array.

A signature needs this part of the protobuf codec to read a graph's constants, and so it lies here.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
