"""The model behind a session, kept so that parts of it can be loaded later."""

import os
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, cast

from onnxbind import graphs
from onnxbind._util import (
    FileVersion,
    HeldFile,
    Source,
    StrPath,
    file_version,
    is_unicode,
    naming,
    public,
)
from onnxbind.errors import FormatError, UnsupportedError
from onnxbind.typeinfo import ModelMessage, may_have_external_data, read_boundary, signature_in, signature_of

if TYPE_CHECKING:
    from pathlib import Path

    from onnx import ModelProto

    from onnxbind.graphs import ModelSource
    from onnxbind.typeinfo import Constraints


@public
class StoredModel:
    """The model that an `Engine` is to load. It stays as it was when the session opened, or raises.

    An engine reads its `signature`, and takes it with `parse` or `as_file`.
    """

    def __init__(
        self, source: "ModelSource | HeldFile", folder: StrPath | None = None, *, data_supplied: bool = False
    ) -> None:
        self.path: str | None = None  # Set when the model is a file as it stands.
        self.folder: StrPath | None = None  # Set when it has external data.
        self.origin: StoredModel | None = None  # The model that this one is a part of.
        self.missing_data: FormatError | None = None  # Only with `data_supplied`.
        self.is_ort_format = False
        self._name: str | None = None  # The path as it was given, for messages.
        self._held: HeldFile | bytes
        self._versions: dict[Path, FileVersion | None] = {}
        self._data_supplied = data_supplied
        self._is_temporary = False
        if isinstance(source, str | os.PathLike):
            source = _held(source)
        if isinstance(source, HeldFile):
            self._open(source, folder)
        elif isinstance(source, bytes | bytearray | memoryview):
            self._held = bytes(source)
            self._read_boundary(Source(self._held))
            self._check_external_data(Source(self._held), folder)
        else:
            self._take(source, folder)

    @classmethod
    def with_data_from(cls, source: "ModelSource | HeldFile", supplied: "Path | bool") -> "StoredModel":
        """`supplied` is what `Engine.supplied_data` gives."""
        return cls(source, None if isinstance(supplied, bool) else supplied, data_supplied=bool(supplied))

    def parse(self, *, external_data: bool = False) -> "ModelProto":
        """A new `ModelProto`, which the caller may change; with `external_data`, it holds every weight."""
        if self.is_ort_format:
            raise UnsupportedError("a model in the .ort format can only be run whole, on onnxruntime")
        content = self.content()
        with self.named():
            model = graphs.load_model(content, external_data=False)
        if external_data and self.missing_data is not None:
            raise self.missing_data
        if external_data and self.folder is not None:
            graphs.read_external_data(model, self.folder)
            self._require_same_data()
        return model

    @contextmanager
    def as_file(self) -> Iterator["Path"]:
        """A file that holds the model for the length of the block, with any external data beside it."""
        import tempfile
        from pathlib import Path

        model = self.standalone()
        file = model._held
        if isinstance(file, HeldFile) and (model.folder is not None or _is_worth_lending(file)):
            file.require_in_place()
            model._require_same_data()
            yield Path(file.path)
            return
        with tempfile.TemporaryDirectory(prefix="onnxbind-", ignore_cleanup_errors=True) as folder:
            path = Path(folder, "model.onnx")
            path.write_bytes(model.content())
            yield path

    def content(self) -> bytes:
        """The serialized model, without its external data."""
        return self._held.read() if isinstance(self._held, HeldFile) else self._held

    def derived_constraints(self) -> "Constraints":
        """The stated constraints with those that the graph proves. The weights are not read."""
        opened = self._held.opened() if isinstance(self._held, HeldFile) else nullcontext(Source(self._held))
        with opened as source:
            return signature_in(source, derive=True).constraints

    def is_in_place(self) -> bool:
        """Whether the model is a file, and `path` still leads to it."""
        return isinstance(self._held, HeldFile) and self._held.is_in_place()

    def named(self) -> AbstractContextManager[None]:
        """Makes a `FormatError` name the file. Damage among the nodes shows only once they are parsed."""
        return nullcontext() if self._name is None else naming(self._name)

    def derive(self, model: "ModelProto") -> "StoredModel":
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
        if self.path is not None and self.is_in_place() and is_unicode(self.path):
            return self.path
        if self.path is None or self.folder is None:
            return self.content()
        # Given bytes, a runtime would look for external data in the working folder.
        data = graphs.serialize(self.parse(external_data=True))
        if data is None:
            raise FormatError(f"{self.path}: the file has changed, or its path is not Unicode")
        return data

    def __reduce__(self) -> tuple[Any, ...]:
        """The model travels whole, so that another machine needs no file. Past 2 GiB its path does."""
        if self.folder is None:
            return StoredModel, (self.content(),)
        size = sum(version.size for version in self._versions.values() if version)
        data = graphs.serialize(self.parse(external_data=True)) if size < 2**31 else None
        if data is not None:
            return StoredModel, (data,)
        if self.path is None or self._is_temporary:
            raise UnsupportedError("a model past 2 GiB can be pickled only if it was opened by its path")
        self._require_same_data()
        return _reopened, (self.path, self._marks())

    def _marks(self) -> list[tuple[int, int] | None]:
        assert isinstance(self._held, HeldFile)
        return [
            version and (version.size, version.modified)
            for version in (self._held.version, *self._versions.values())
        ]

    def _open(self, file: HeldFile, folder: StrPath | None) -> None:
        self._held = file
        self.path = file.path
        self._name = file.name
        with file.opened() as source:
            with self.named():
                self._read_boundary(source)
            self._check_external_data(source, folder)

    def _read_boundary(self, source: Source) -> None:
        self.is_ort_format = source.is_ort_format()
        self._note_boundary(read_boundary(source))

    def _note_boundary(self, model: ModelMessage) -> None:
        self.signature = signature_of(model)
        self.output_places = [value.name for value in model.graph.output]  # One may be listed twice.

    def _take(self, source: "ModelProto", folder: StrPath | None) -> None:
        model = graphs.load_model(source, external_data=False)
        self._note_boundary(model)
        data = graphs.serialize(model)
        if data is None:
            self._spill(model, folder)
        else:
            self._held = data
            self._check_external_data(Source(data), folder)

    def _spill(self, model: "ModelProto", folder: StrPath | None) -> None:
        """Keep a model that is too large for one message in a temporary folder."""
        import copy
        import shutil
        import tempfile
        from pathlib import Path

        if graphs.external_tensors(model):
            model = copy.deepcopy(model)
            graphs.read_external_data(model, folder)
        self.folder = temporary = Path(tempfile.mkdtemp(prefix="onnxbind-"))
        self._is_temporary = True
        weakref.finalize(self, shutil.rmtree, temporary, ignore_errors=True)
        graphs.save_model(model, temporary / "model.onnx")
        self._open(HeldFile(temporary / "model.onnx", copied=False), temporary)

    def _check_external_data(self, source: Source, folder: StrPath | None) -> None:
        """Runtimes differ in where they let a model's external data point, so it is checked here."""
        if not may_have_external_data(source):
            return
        from onnxbind._util import data_folder

        if folder is None and self.path is not None:
            folder = data_folder(self.path)
        missing: list[FormatError] = []
        on_missing = missing.append if self._data_supplied else None
        files = graphs.external_files(source, folder, on_missing, self._name)
        self._versions = {path: file_version(path) for path in files.values()}
        self.missing_data = next(iter(missing), None)
        if files or missing:
            self.folder = folder

    def _require_same_data(self) -> None:
        for path, version in self._versions.items():
            if file_version(path) != version:
                raise FormatError(f"{path}: the file has changed since the session was opened")


def _held(path: StrPath) -> HeldFile | bytes:
    if os.path.isfile(path):
        return HeldFile(path, copied=True)
    return cast(bytes, graphs.rereadable(path))  # A pipe can be read only once.


def _is_worth_lending(file: HeldFile) -> bool:
    """Whether a program should get the file itself. A copy cannot change under it, but takes time."""
    return file.is_large and file.is_in_place()


def _reopened(path: str, marks: list[tuple[int, int] | None]) -> StoredModel:
    model = StoredModel(path)
    if sorted(map(str, model._marks())) != sorted(map(str, marks)):
        raise FormatError(f"{path}: the model has changed since its session was pickled")
    return model
