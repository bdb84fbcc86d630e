"""A binding's files: its source, and the tensors-only model that TypeScript loads."""

import os
from pathlib import Path

from onnxbind._util import StrPath, decode_text, refuse_overwriting, write_atomically
from onnxbind.bindings._description import Bindable
from onnxbind.bindings._languages import LANGUAGES, SourceOptions, described
from onnxbind.errors import FormatError, Problem, ValidationError
from onnxbind.graphs import files_of, load_model, save_model, stored_tensors

_OTHER_SOURCES = (".c", ".cc", ".cjs", ".cpp", ".cs", ".cxx", ".java", ".js", ".jsx", ".mjs", ".rs", ".tsx")


def _language_of(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix in _OTHER_SOURCES:
        note = "name the file .py, .ts or .hpp, or give the language"
        raise ValidationError(Problem(str(path), "the suffix of a binding", repr(path.suffix), note))
    return next((name for name, each in LANGUAGES.items() if suffix in each.suffixes), "python")


class _Files:
    """Everything is generated first, so that a refusal leaves the folder as it was."""

    def __init__(self, model: Bindable, path: StrPath, language: str | None, pydantic: bool) -> None:
        self.path = Path(path)
        self.tensors_path = self.path.parent / f"{self.path.stem}.tensors.onnx"
        if language is None:
            language = _language_of(self.path)
        description = described(model, language, pydantic=pydantic)
        self.source = LANGUAGES[language].source(description, SourceOptions(self.path.stem, pydantic))
        self.tensors = description.tensors_file.model if LANGUAGES[language].carries_only_tensors else None

    def is_source_current(self) -> bool:
        """Git and editors may have changed its line ends, or added a byte order mark."""
        try:
            return decode_text(self.path.read_bytes()) == self.source
        except (FileNotFoundError, FormatError):
            return False

    def is_model_current(self) -> bool:
        """Past 2 GiB the weights are in a file whose name differs each time, so no bytes are compared."""
        if self.tensors is None:
            return True
        try:
            stored = load_model(self.tensors_path, external_data=True)
        except (FileNotFoundError, FormatError):
            return False
        # A tensor may spell out that its data is inside. `self.tensors` is still to be written as it is.
        for tensor, wanted in zip(stored_tensors(stored), stored_tensors(self.tensors), strict=False):
            tensor.ClearField("data_location")
            if wanted.HasField("data_location"):
                tensor.data_location = wanted.data_location
        return stored == self.tensors


def write_binding(
    model: Bindable, path: StrPath, *, language: str | None = None, pydantic: bool = False
) -> list[Path]:
    """Write what `generate` gives to `path`, as `onnxbind bind -o` does. It returns the binding's files.

    Without `language`, the suffix of `path` tells it, or else it is Python. The file's name is the namespace
    in C++. For TypeScript, a model that has containers is also written as `NAME.tensors.onnx`, beside `path`.
    """
    files = _Files(model, path, language, pydantic)
    paths = [files.path] if files.tensors is None else [files.path, files.tensors_path]
    sources = files_of(Path(model)) if isinstance(model, str | os.PathLike) else []
    refuse_overwriting(paths, sources)
    if files.tensors is not None and not files.is_model_current():
        save_model(files.tensors, files.tensors_path, keep=sources)
    write_atomically(files.path, files.source.encode())
    return paths


def stale_files(
    model: Bindable, path: StrPath, *, language: str | None = None, pydantic: bool = False
) -> list[Path]:
    """The files of `write_binding` that are missing or out of date, as `onnxbind bind --check` lists them."""
    files = _Files(model, path, language, pydantic)
    is_current = {files.path: files.is_source_current(), files.tensors_path: files.is_model_current()}
    return [each for each, current in is_current.items() if not current]
