"""Typed source code that calls a model, generated from its signature."""

import os

from onnx import ModelProto

from onnxbind._util import StrPath, listed
from onnxbind.bindings import _python
from onnxbind.errors import Problem, ValidationError
from onnxbind.typeinfo import Signature, read_signature

__all__ = ["generate"]

_LANGUAGES = {"python": _python.module_source}


def generate(
    model: StrPath | bytes | ModelProto | Signature, *, language: str = "python", pydantic: bool = False
) -> str:
    """The source of a typed module that calls a model, as `onnxbind bind` writes it. Save it as UTF-8.

    The module has the classes `Inputs`, `Outputs` and `Model`, and checks that the file it loads still fits.

    Args:
        model: A model, its `Signature`, or the file of a signature that `onnxbind inspect --json` wrote.
        language: The language to write. There is one, "python".
        pydantic: Make `Inputs` and `Outputs` pydantic models, as FastAPI takes.
    """
    if language not in _LANGUAGES:
        raise ValidationError(Problem("language", f"one of {listed(_LANGUAGES)}", repr(language)))
    if isinstance(model, Signature):
        signature = model
    elif isinstance(model, str | os.PathLike):
        signature = read_signature(model)
    else:
        signature = Signature.from_model(model, derive=True)
    return _LANGUAGES[language](signature, pydantic=pydantic)
