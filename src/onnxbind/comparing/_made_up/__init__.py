"""Made-up calls that exercise two models, and whether they showed anything."""

from onnxbind.comparing._made_up._maker import CallMaker
from onnxbind.comparing._made_up._maker import made_up_calls as made_up_calls
from onnxbind.comparing._made_up._unseen import ignored_inputs, is_edit, unseen_changes

__all__ = ["CallMaker", "ignored_inputs", "is_edit", "unseen_changes"]
