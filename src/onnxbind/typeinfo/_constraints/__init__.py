"""What a model asks of its callers beyond types: stated in its metadata, or proved by its graph."""

from onnxbind.typeinfo._constraints._constraints import METADATA_KEY, Constraints, Range, stated_in
from onnxbind.typeinfo._constraints._derive import with_derived

__all__ = ["METADATA_KEY", "Constraints", "Range", "stated_in", "with_derived"]
