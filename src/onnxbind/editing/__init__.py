"""Mending what a model takes and returns: its names, types, sizes, outputs and constraints."""

from onnxbind.editing._edit import edit

# isort: split
# Not public: for the other packages of onnxbind.
from onnxbind.editing._bench import EditFails as EditFails
from onnxbind.editing._changes import Changes as Changes
from onnxbind.editing._mend import Correction as Correction
from onnxbind.editing._steps import Edit as Edit

__all__ = ["edit"]
