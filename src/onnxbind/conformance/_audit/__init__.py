"""Running a model at several sizes, to see whether its signature is true, or an edit of it sound."""

from onnxbind.conformance._audit._audit import Audit, Untruth, audit, calls_that_work
from onnxbind.conformance._audit._edits import EditedModel, EditFails, verify_edit
from onnxbind.conformance._audit._probe import Probe

__all__ = ["Audit", "EditFails", "EditedModel", "Probe", "Untruth", "audit", "calls_that_work", "verify_edit"]
