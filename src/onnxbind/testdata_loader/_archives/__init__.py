"""Reading zip and tar archives within the stated limits."""

from onnxbind.testdata_loader._archives._unpack import archive_stem, is_archive, unpacked
from onnxbind.testdata_loader._archives._zip import open_zip

__all__ = ["archive_stem", "is_archive", "open_zip", "unpacked"]
