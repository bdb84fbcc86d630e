"""The `variants` suite: small, seeded, single-operator cases for every version and element type.

ONNX's schemas say which versions, types and attributes an operator has. A recipe in `_families` says what its
inputs look like and what it gives. Nothing is generated that the specification leaves open.
"""

from onnxbind.conformance._suites.variants._build import operators, variant_cases

__all__ = ["operators", "variant_cases"]
