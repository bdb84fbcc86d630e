"""Table files in and out: CSV, Parquet and JSON Lines.

Names are loaded on first use, as only some of them need pyarrow.
"""

import lazy_loader

__all__ = ["write_table"]

__getattr__, _, _ = lazy_loader.attach_stub(__name__, __file__)
__dir__ = __all__.copy
