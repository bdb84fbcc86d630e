"""Running a model at several sizes, to see whether its signature is true."""

from onnxbind.auditing._audit import audit
from onnxbind.auditing._results import Audit, Untruth

# isort: split
# Not public: for the other packages of onnxbind.
from onnxbind.auditing._formulas import observed_type as observed_type

__all__ = ["Audit", "Untruth", "audit"]
