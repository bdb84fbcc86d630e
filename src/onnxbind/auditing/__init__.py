"""Running a model at several sizes, to see whether its signature is true."""

from onnxbind.auditing._audit import audit
from onnxbind.auditing._results import Audit, Untruth

# isort: split
# Not public: for the other packages of onnxbind.
from onnxbind.auditing._audit import Observation as Observation
from onnxbind.auditing._audit import observe as observe
from onnxbind.auditing._formulas import observed_type as observed_type
from onnxbind.auditing._noise import drawn_values as drawn_values
from onnxbind.auditing._noise import noisy_values as noisy_values
from onnxbind.auditing._noise import without_noise as without_noise

__all__ = ["Audit", "Untruth", "audit"]
