"""Finding the first node at fault, and the smallest case that shows it."""

from onnxbind.comparing._locate._finding import CLEAR_EXCESS, Progress
from onnxbind.comparing._locate._search import Evidence, find_cause

__all__ = ["CLEAR_EXCESS", "Evidence", "Progress", "find_cause"]
