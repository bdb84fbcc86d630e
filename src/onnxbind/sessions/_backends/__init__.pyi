from ._registry import is_built_in as is_built_in
from ._registry import resolve as resolve
from .onnxruntime import InferenceSession as InferenceSession
