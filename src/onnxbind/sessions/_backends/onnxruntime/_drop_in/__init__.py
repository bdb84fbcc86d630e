"""`onnxbind.InferenceSession`, which takes the place of onnxruntime's."""

from onnxbind.sessions._backends.onnxruntime._drop_in._session import InferenceSession

__all__ = ["InferenceSession"]
