"""What a run found, as JSON, JUnit and HTML, alone or beside other runs."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
