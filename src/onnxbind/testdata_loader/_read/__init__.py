"""Reading values from files: a case's data sets, in each form that they are stored in, and a call's inputs."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
