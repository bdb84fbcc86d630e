"""A series of calls that carries state from each to the next."""

from onnxbind.sessions._stream._recipe import FirstSize, StateRecipe, StreamRecipe
from onnxbind.sessions._stream._steps import Steps
from onnxbind.sessions._stream._stream import Stream

__all__ = ["FirstSize", "StateRecipe", "Steps", "Stream", "StreamRecipe"]
