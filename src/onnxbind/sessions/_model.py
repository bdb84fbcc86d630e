"""The model behind a session, kept so that parts of it can be loaded later."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from onnx import ModelProto

from onnxbind._files import naming
from onnxbind._text import is_unicode
from onnxbind.errors import FormatError
from onnxbind.graphs._models import (
    ModelSource,
    external_bytes,
    external_tensors,
    load_model,
    read_external_data,
    save_model,
    serialize,
)
from onnxbind.typeinfo import Signature

_LARGEST_FILE_KEPT = 64 << 20
_EXTERNAL_KEY = b"location"  # Every external tensor has this key, so most models need no parsing.
_CHUNK = 16 << 20


class StoredModel:
    """A snapshot of a model: its bytes, or for a large file its path.

    `path` is set when the model is a file as it stands, and `folder` when it has external data.
    `origin` is the model that this one is a part of.
    """

    def __init__(self, source: ModelSource, folder: Path | None = None) -> None:
        self.path: Path | None = None
        self.folder: Path | None = None
        self._data: bytes | None = None
        self.origin: StoredModel | None = None
        if isinstance(source, str | os.PathLike) and not Path(source).is_file():
            source = Path(source).read_bytes()  # A pipe can be read only once.
        if isinstance(source, str | os.PathLike):
            self._open(Path(source))
            self._check_external_data(Path(source).absolute().parent)
        elif isinstance(source, bytes | bytearray | memoryview):
            self._data = bytes(source)
            self.signature = Signature.from_model(self._data)
            self._check_external_data(folder)
        else:
            model = load_model(source, external_data=False)
            self.signature = Signature.from_model(model)
            self._data = serialize(model)
            if self._data is None:
                self._spill(model, folder)
            else:
                self._check_external_data(folder)

    def parse(self, *, external_data: bool = False) -> ModelProto:
        """A new message, which the caller may change."""
        source = self._source()
        with self.named() if isinstance(source, bytes) else nullcontext():
            model = load_model(source, external_data=False)
        if external_data and self.folder is not None:
            read_external_data(model, self.folder)
        return model

    def named(self) -> AbstractContextManager[None]:
        """Makes a `FormatError` name the file. Damage among the nodes shows only once they are parsed."""
        return nullcontext() if self.path is None else naming(self.path)

    def derive(self, model: ModelProto) -> "StoredModel":
        """The snapshot of `model`, which was made from this one and shares its external data."""
        derived = StoredModel(model, self.folder)
        derived.origin = self  # Its data may be in a temporary folder that lives as long as this one.
        return derived

    def standalone(self) -> "StoredModel":
        """This model in a form that a runtime can load unaided: a file, or bytes without external data."""
        if self.path is not None or self.folder is None:
            return self
        return StoredModel(self.parse(external_data=True))

    def for_runtime(self) -> str | bytes:
        """The path if a runtime can open it and will find the same model there, and else the bytes."""
        # Python spells a name that is not UTF-8 with surrogates, which runtimes' bindings refuse.
        if self.path is not None and is_unicode(str(self.path)) and _is_at(self.path, self._version):
            return str(self.path)
        if self.path is None or (self._data is not None and self.folder is None):
            return self._data or b""
        # Given bytes, a runtime would look for external data in the working folder.
        if (data := serialize(self.parse(external_data=True))) is None:
            raise FormatError(f"{self.path}: the file has changed, or its path is not Unicode")
        return data

    @contextmanager
    def as_file(self) -> Iterator[Path]:
        """A temporary copy of the model, or for a large one and one with external data the file itself."""
        model = self.standalone()
        if model.path is not None and (model.folder is not None or model._data is None):
            yield model.path
            return
        with tempfile.TemporaryDirectory(prefix="onnxbind-", ignore_cleanup_errors=True) as folder:
            path = Path(folder, "model.onnx")
            path.write_bytes(model._data or b"")
            yield path

    def _open(self, path: Path) -> None:
        self.signature = Signature.from_model(path)
        self.path = path.absolute()
        self._version = _version(path)
        if self._version[0] <= _LARGEST_FILE_KEPT:
            self._data = path.read_bytes()

    def _spill(self, model: ModelProto, folder: Path | None) -> None:
        """Keep a model that is too large for one message in a temporary folder."""
        if external_tensors(model):
            source, model = model, ModelProto()
            model.CopyFrom(source)
            read_external_data(model, folder)
        self.folder = Path(tempfile.mkdtemp(prefix="onnxbind-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        save_model(model, self.folder / "model.onnx")
        self._open(self.folder / "model.onnx")

    def _source(self) -> Path | bytes:
        if self._data is not None:
            return self._data
        assert self.path is not None
        if _version(self.path) != self._version:
            raise FormatError(f"{self.path}: the file has changed since the session was opened")
        return self.path

    def _check_external_data(self, folder: Path | None) -> None:
        """Runtimes differ in where they let a model's external data point, so it is checked here."""
        source = self._source()
        if _EXTERNAL_KEY in source if isinstance(source, bytes) else _file_contains(source, _EXTERNAL_KEY):
            for tensor in external_tensors(self.parse()):
                with self.named():
                    external_bytes(tensor, folder)
                self.folder = folder


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _is_at(path: Path, version: tuple[int, int]) -> bool:
    return path.exists() and _version(path) == version


def _file_contains(path: Path, needle: bytes) -> bool:
    with open(path, "rb") as file:
        while len(chunk := file.read(_CHUNK)) >= len(needle):
            if needle in chunk:
                return True
            file.seek(1 - len(needle), os.SEEK_CUR)
    return False
