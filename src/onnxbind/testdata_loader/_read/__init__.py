"""Reading a case from its folder, in each form that data sets are stored in."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
