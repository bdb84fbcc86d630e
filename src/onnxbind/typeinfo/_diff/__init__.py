"""What changed between two signatures."""

from onnxbind.typeinfo._diff._rules import RULES, Change, diff

__all__ = ["RULES", "Change", "diff"]
