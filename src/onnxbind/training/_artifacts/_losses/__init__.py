"""Appending a loss, and the inputs for its labels, to a forward model."""

from onnxbind.training._artifacts._losses._formulas import masked_mean
from onnxbind.training._artifacts._losses._objective import Objective, append_loss, fills_of, free_label_names
from onnxbind.training._artifacts._losses._terms import LOSSES, Term, terms_of

__all__ = [
    "LOSSES",
    "Objective",
    "Term",
    "append_loss",
    "fills_of",
    "free_label_names",
    "masked_mean",
    "terms_of",
]
