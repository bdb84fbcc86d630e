"""Checking a whole call: its names, types, shapes and constraints."""

from onnxbind.values._checks._compiled import CompiledShapes
from onnxbind.values._checks._ranges import constraint_notes, range_text
from onnxbind.values._checks._validate import CheckedFeeds, DimsMode, FeedChecker, validate

__all__ = [
    "CheckedFeeds",
    "CompiledShapes",
    "DimsMode",
    "FeedChecker",
    "constraint_notes",
    "range_text",
    "validate",
]
