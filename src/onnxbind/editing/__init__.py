"""Mending what a model takes and returns: its names, types, sizes, outputs and constraints."""

from onnxbind.editing._edit import edit

# isort: split
# Not public: for the other packages of onnxbind.
from onnxbind.editing._changes import Changes as Changes
from onnxbind.editing._edit import edited_model as edited_model
from onnxbind.editing._verify import EditFails as EditFails

__all__ = ["edit"]
