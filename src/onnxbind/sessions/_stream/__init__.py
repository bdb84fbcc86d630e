"""A series of calls that carries state from each to the next."""

from onnxbind.sessions._stream._stream import Stream

__all__ = ["Stream"]
