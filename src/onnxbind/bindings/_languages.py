"""The languages that a binding can be written in."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from onnxbind._util import listed
from onnxbind.bindings import _cpp, _python, _typescript
from onnxbind.bindings._description import Bindable, Description
from onnxbind.errors import Problem, ValidationError


class SourceOptions(NamedTuple):
    name: str
    pydantic: bool


class Language(NamedTuple):
    """With `carries_only_tensors`, a binding loads the tensors-only form of a model that has containers."""

    suffixes: tuple[str, ...]
    source: Callable[[Description, SourceOptions], str]
    carries_only_tensors: bool = False


LANGUAGES = {
    "python": Language((".py",), lambda model, options: _python.module_source(model, options.pydantic)),
    "typescript": Language((".ts", ".mts", ".cts"), lambda model, _: _typescript.module_source(model), True),
    "cpp": Language(
        (".hpp", ".h", ".hh", ".hxx"), lambda model, options: _cpp.header_source(model, options.name)
    ),
}


def described(model: Bindable, language: str, *, pydantic: bool) -> Description:
    if language not in LANGUAGES:
        raise ValidationError(Problem("language", f"one of {listed(LANGUAGES)}", repr(language)))
    if pydantic and language != "python":
        raise ValidationError(Problem("language", "'python', since pydantic is asked for", repr(language)))
    return Description(model, as_tensors=LANGUAGES[language].carries_only_tensors)


def generate(
    model: Bindable, *, language: str = "python", pydantic: bool = False, name: str | None = None
) -> str:
    """The source of typed code that calls a model, as `onnxbind bind` prints it. Save it as UTF-8.

    It has `Inputs`, `Outputs` and `Model`, and checks that the file it loads still fits. A type that the
    language's runtime cannot carry is an `UnsupportedError`. TypeScript loads the tensors-only form of a
    model that has containers, which `write_binding` writes too.

    Args:
        model: A model, its `Signature`, or the file of a signature that `onnxbind inspect --json` wrote.
        language: "python", "typescript" or "cpp".
        pydantic: In Python, make `Inputs` and `Outputs` pydantic models, as FastAPI takes.
        name: In C++, the namespace. By default it is the name of the model's file, or else `model`.
    """
    description = described(model, language, pydantic=pydantic)
    if name is None:
        name = Path(model).stem if isinstance(model, str | os.PathLike) else "model"
    return LANGUAGES[language].source(description, SourceOptions(name, pydantic))
