"""Short ways to edit a small model, and to read and run the result without onnxbind."""

import onnx
import onnxruntime

from onnxbind import Signature
from onnxbind.editing import edit
from tests.paths import EXPORTED_MODELS
from tests.sessions.models import model

IRIS = EXPORTED_MODELS / "sklearn_zipmap_string_labels" / "model.onnx"


def edited(graph, **changes):
    """`edit` for a graph in ONNX's text syntax."""
    return edit(model(graph), **changes)


def types(result):
    signature = Signature.from_model(result)
    return {name: str(info) for name, info in (signature.inputs | signature.outputs).items()}


def checked_types(result):
    """The declared types, of a model that passes ONNX's strictest check."""
    onnx.checker.check_model(result, full_check=True)
    return types(result)


def bare(subject, feeds):
    """The outputs by name, from onnxruntime alone."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(subject.SerializeToString(), options)
    names = [value.name for value in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))
