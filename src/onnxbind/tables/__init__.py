"""Table files in and out: CSV, Parquet and JSON Lines. Internal: nothing here is public.

Names are loaded on first use, as only some of them need pyarrow.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
