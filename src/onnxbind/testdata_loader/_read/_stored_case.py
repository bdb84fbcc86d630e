"""A case in a folder, read piece by piece as it is asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import attrs

from onnxbind.errors import FormatError, UnsupportedError
from onnxbind.testdata_loader._case import Case, DataSet
from onnxbind.testdata_loader._layout import UNFINISHED_MARK, Listing
from onnxbind.testdata_loader._settings import CaseSettings, FileMapping, read_settings

if TYPE_CHECKING:
    from onnx import ModelProto

    from onnxbind.testdata_loader._read._data_sets import CaseFolder
    from onnxbind.typeinfo import Signature


@attrs.frozen(kw_only=True)
class CaseOrigin:
    """What discovery knows of a case beyond its folder.

    `archive` is the folder that an archive was unpacked to, and that archive. `fault` says why the
    place could not be searched.
    """

    mapping: FileMapping | None = None
    archive: tuple[Path, Path] | None = None
    fault: str = ""


class StoredCase(Case):
    def __init__(self, name: str, location: str, model_path: Path | None, origin: CaseOrigin) -> None:
        super().__init__(name, location, model_path)
        self._origin = origin

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredCase, (self.name, self.location, self.model_path, self._origin)

    @cached_property
    def model(self) -> ModelProto:
        from onnxbind.graphs import load_model

        with self._reading():
            return load_model(self._onnx_file, external_data=True)

    @cached_property
    def signature(self) -> Signature:
        from onnxbind.typeinfo import Signature

        with self._reading():
            return Signature.from_model(self._onnx_file)

    @property
    def data_sets(self) -> Sequence[DataSet]:
        return _OnDemand(self._read_data_set, len(self._folder.data_sets))

    @cached_property
    def notes(self) -> tuple[str, ...]:
        with self._reading():
            return (*self._settings.notes, *self._folder.notes())

    @cached_property
    def _settings(self) -> CaseSettings:
        with self._reading():
            return read_settings(self._listing.path, self._listing.files)

    @cached_property
    def _listing(self) -> Listing:
        if self.model_path is None:
            raise FormatError(self._origin.fault)
        listing = Listing.of(self.model_path.parent)
        if listing.unfinished:
            raise FormatError(
                f"{listing.path}: a save was stopped halfway; save the case again "
                f"(the files that it replaced are in {UNFINISHED_MARK})"
            )
        return listing

    @property
    def _onnx_file(self) -> Path:
        path = self._listing.path / (self.model_path.name if self.model_path else "")
        if path.suffix.lower() == ".ort":
            raise UnsupportedError(
                "the model is in onnxruntime's own .ort format; only .onnx models are read"
            )
        return path

    @cached_property
    def _folder(self) -> CaseFolder:
        from onnxbind.testdata_loader._read._data_sets import CaseFolder

        with self._reading():
            return CaseFolder(self._listing, self._onnx_file.name, self._origin.mapping)

    def _read_data_set(self, index: int) -> DataSet:
        with self._reading():
            return self._folder.data_sets[index](self.signature)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Turn every fault of the case's files into a FormatError that names them as the user knows them."""
        try:
            yield
        except (FormatError, OSError) as error:
            message = str(error)
            if isinstance(error, OSError) and error.filename is not None:
                message = f"{error.filename}: {error.strerror}"
            if self._origin.archive:
                message = message.replace(*map(str, self._origin.archive))  # type: ignore[arg-type]
            raise FormatError(message) from None


class _OnDemand(Sequence[DataSet]):
    def __init__(self, read: Callable[[int], DataSet], count: int) -> None:
        self._read = read
        self._indices = range(count)

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> DataSet: ...
    @overload
    def __getitem__(self, index: slice) -> list[DataSet]: ...
    def __getitem__(self, index: int | slice) -> DataSet | list[DataSet]:
        if isinstance(index, slice):
            return [self._read(each) for each in self._indices[index]]
        return self._read(self._indices[index])

    def __iter__(self) -> Iterator[DataSet]:
        return map(self._read, self._indices)

    def __repr__(self) -> str:
        return f"<{len(self)} data set{'' if len(self) == 1 else 's'}>"
