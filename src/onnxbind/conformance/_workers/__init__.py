"""Worker processes, so that a crash or a hang costs one case."""

from onnxbind.conformance._workers._pool import Call, Ending, Pool

__all__ = ["Call", "Ending", "Pool"]
