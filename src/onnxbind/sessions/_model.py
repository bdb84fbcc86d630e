"""The model behind a session, kept so that parts of it can be loaded later."""

import copy
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from onnx import ModelProto

from onnxbind._util import (
    FileVersion,
    Source,
    StrPath,
    data_folder,
    file_version,
    is_unicode,
    naming,
    open_source,
    public,
)
from onnxbind.errors import FormatError, UnsupportedError
from onnxbind.graphs import (
    ModelSource,
    external_files,
    external_tensors,
    load_model,
    read_external_data,
    rereadable,
    save_model,
    serialize,
)
from onnxbind.typeinfo import Signature, read_outline

_LARGEST_FILE_KEPT = 64 << 20


@public
class StoredModel:
    """The model that an `Engine` is to load. It stays as it was when the session opened, or raises.

    An engine reads its `signature`, and takes it with `parse` or `as_file`.
    """

    def __init__(
        self, source: ModelSource, folder: StrPath | None = None, *, data_supplied: bool = False
    ) -> None:
        self.path: Path | None = None  # Set when the model is a file as it stands.
        self.folder: StrPath | None = None  # Set when it has external data.
        self.origin: StoredModel | None = None  # The model that this one is a part of.
        self.missing_data: FormatError | None = None  # Only with `data_supplied`.
        self.is_ort_format = False
        self._name: Path | None = None  # The path as it was given, for messages.
        self._data: bytes | None = None
        self._versions: dict[Path, FileVersion | None] = {}
        self._data_supplied = data_supplied
        self._is_temporary = False
        source = rereadable(source)
        if isinstance(source, str | os.PathLike):
            self._open(Path(source))
            self._check_external_data(folder or data_folder(source))
        elif isinstance(source, bytes | bytearray | memoryview):
            self._data = bytes(source)
            self.signature = Signature.from_model(self._data)
            self.is_ort_format = Source(self._data).is_ort_format()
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
        """A new `ModelProto`, which the caller may change; with `external_data`, it holds every weight."""
        if self.is_ort_format:
            raise UnsupportedError("a model in the .ort format can only be run whole, on onnxruntime")
        content = self._content()
        with self.named():
            model = load_model(content, external_data=False)
        if external_data and self.missing_data is not None:
            raise self.missing_data
        if external_data and self.folder is not None:
            read_external_data(model, self.folder)
            self._require_same_data()
        return model

    @contextmanager
    def as_file(self) -> Iterator[Path]:
        """A file that holds the model for the length of the block, with any external data beside it."""
        model = self.standalone()
        if model.path is not None and (model.folder is not None or model._data is None):
            model._require_same_data()
            yield model.path
            return
        with tempfile.TemporaryDirectory(prefix="onnxbind-", ignore_cleanup_errors=True) as folder:
            path = Path(folder, "model.onnx")
            path.write_bytes(model._data or b"")
            yield path

    @cached_property
    def output_places(self) -> list[str]:
        """The graph's outputs in order. One may be listed twice."""
        stored = self._source()
        with nullcontext(Source(stored)) if isinstance(stored, bytes) else open_source(stored) as source:
            return [value.name for value in read_outline(source).graph.output]

    def named(self) -> AbstractContextManager[None]:
        """Makes a `FormatError` name the file. Damage among the nodes shows only once they are parsed."""
        return nullcontext() if self._name is None else naming(self._name)

    def derive(self, model: ModelProto) -> "StoredModel":
        """The snapshot of `model`, which was made from this one and shares its external data."""
        derived = StoredModel(model, self.folder, data_supplied=self._data_supplied)
        derived.origin = self  # Its data may be in a temporary folder that lives as long as this one.
        if derived.folder is not None:
            self._require_same_data()
        return derived

    def standalone(self) -> "StoredModel":
        """This model in a form that a runtime can load unaided: a file, or bytes without external data."""
        if self.path is not None or self.folder is None or self.missing_data is not None:
            return self
        return StoredModel(self.parse(external_data=True))

    def has_linked_data(self) -> bool:
        """Whether a data file really lies outside `folder`, where only the model's own path leads."""
        root = os.path.realpath(self.folder or "")
        return not all(path.resolve().is_relative_to(root) for path in self._versions)

    def for_runtime(self) -> str | bytes:
        """The path if a runtime can open it and will find the same model there, and else the bytes."""
        self._require_same_data()
        # Python spells a name that is not UTF-8 with surrogates, which runtimes' bindings refuse.
        if self.path is not None and is_unicode(str(self.path)) and file_version(self.path) == self._version:
            return str(self.path)
        if self.path is None or (self._data is not None and self.folder is None):
            return self._data or b""
        # Given bytes, a runtime would look for external data in the working folder.
        data = serialize(self.parse(external_data=True))
        if data is None:
            raise FormatError(f"{self.path}: the file has changed, or its path is not Unicode")
        return data

    def __reduce__(self) -> tuple[Any, ...]:
        """The model travels whole, so that another machine needs no file. Past 2 GiB its path does."""
        if self.folder is None:
            return StoredModel, (self._content(),)
        size = sum(version.size for version in self._versions.values() if version)
        data = serialize(self.parse(external_data=True)) if size < 2**31 else None
        if data is not None:
            return StoredModel, (data,)
        if self.path is None or self._is_temporary:
            raise UnsupportedError("a model past 2 GiB can be pickled only if it was opened by its path")
        self._require_same_data()
        return _reopened, (self.path, self._marks())

    def _marks(self) -> list[tuple[int, int] | None]:
        return [
            version and (version.size, version.modified)
            for version in (self._version, *self._versions.values())
        ]

    def _open(self, path: Path) -> None:
        self._version = file_version(path)
        self.signature = Signature.from_model(path)
        self._name = path
        self.path = path.absolute()
        with open(path, "rb") as file:
            self.is_ort_format = Source(file.read(8)).is_ort_format()
        if self._version is not None and self._version.size <= _LARGEST_FILE_KEPT:
            self._data = path.read_bytes()
        if file_version(path) != self._version:
            raise FormatError(f"{path}: the file changed while it was being opened")

    def _spill(self, model: ModelProto, folder: StrPath | None) -> None:
        """Keep a model that is too large for one message in a temporary folder."""
        if external_tensors(model):
            model = copy.deepcopy(model)
            read_external_data(model, folder)
        self.folder = temporary = Path(tempfile.mkdtemp(prefix="onnxbind-"))
        self._is_temporary = True
        weakref.finalize(self, shutil.rmtree, temporary, ignore_errors=True)
        save_model(model, temporary / "model.onnx")
        self._open(temporary / "model.onnx")

    def _source(self) -> Path | bytes:
        if self._data is not None:
            return self._data
        assert self.path is not None
        if file_version(self.path) != self._version:
            raise FormatError(f"{self.path}: the file has changed since the session was opened")
        return self.path

    def _content(self) -> bytes:
        source = self._source()
        return source if isinstance(source, bytes) else source.read_bytes()

    def _check_external_data(self, folder: StrPath | None) -> None:
        """Runtimes differ in where they let a model's external data point, so it is checked here."""
        missing: list[FormatError] = []
        on_missing = missing.append if self._data_supplied else None
        files = external_files(self._source(), folder, on_missing, self._name)
        self._versions = {path: file_version(path) for path in files.values()}
        self.missing_data = next(iter(missing), None)
        if files or missing:
            self.folder = folder

    def _require_same_data(self) -> None:
        for path, version in self._versions.items():
            if file_version(path) != version:
                raise FormatError(f"{path}: the file has changed since the session was opened")


def _reopened(path: Path, marks: list[tuple[int, int] | None]) -> StoredModel:
    model = StoredModel(path)
    if sorted(map(str, model._marks())) != sorted(map(str, marks)):
        raise FormatError(f"{path}: the model has changed since its session was pickled")
    return model
