"""Reading values from files: a case's data sets, in each of their forms, and the inputs of a call."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
