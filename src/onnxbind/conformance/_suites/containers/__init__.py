"""The `containers` suite: every kind of value into and out of a model, where bindings tend to break.

Expected values come from how each model is built, never from a runtime, and must be met exactly.
"""

from collections.abc import Iterator

from onnxbind.conformance._suites.containers._elements import element_cases, mixed_cases
from onnxbind.conformance._suites.containers._maps import map_cases
from onnxbind.testdata_loader import Case


def container_cases() -> Iterator[Case]:
    """The cases, less those whose element type or operator the installed onnx lacks."""
    yield from element_cases()
    yield from map_cases()
    yield from mixed_cases()
