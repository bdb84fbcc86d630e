"""Finding the cases in a tree of folders and archives, without loading numpy, onnx or a model.

A case that was found is read piece by piece, as it is asked for.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, overload

import attrs

from onnxbind._util import StrPath
from onnxbind.errors import FormatError, UnsupportedError
from onnxbind.testdata_loader._archives import archive_stem, is_archive, unpacked
from onnxbind.testdata_loader._case import Case, DataSet
from onnxbind.testdata_loader._layout import MODEL_FILE, UNFINISHED_MARK, Listing
from onnxbind.testdata_loader._settings import CaseSettings, FileMapping, read_mapping, read_settings

if TYPE_CHECKING:
    from onnx import ModelProto

    from onnxbind.testdata_loader._read import CaseFolder
    from onnxbind.typeinfo import Signature


def discover(path: StrPath, *, mapping: FileMapping | StrPath | None = None) -> Iterator[Case]:
    """Yield the cases at `path`, a folder tree, an archive or a model file, in the order of their names.

    A broken case is yielded like any other, and raises `FormatError` when it is read.
    `mapping`, a dict or a JSON file, says which file holds which input or output where names and
    positions do not: `{"input_1.pb": "segment_ids", "output_3.pb": None}`.
    """
    root = Path(path)
    root.stat()  # A missing path is an error now, not at the first case.
    origin = CaseOrigin(mapping=None if mapping is None else read_mapping(mapping))
    if root.is_dir():
        return _walk(_Place(root.absolute(), PurePosixPath()), origin)
    if root.suffix.lower() in (".onnx", ".ort"):
        listing = Listing.of(root.absolute().parent)
        return iter([_case(listing, root.name, PurePosixPath(), origin)])
    if root.is_file() and is_archive(root):
        return _walk_archive(root, PurePosixPath(), origin)
    raise FormatError(f"{root}: not a folder, an .onnx model, or a zip or tar archive")


def load_case(path: StrPath, *, mapping: FileMapping | StrPath | None = None) -> Case:
    """The one case at `path`: its folder, its model file, or an archive or tree that holds no other."""
    cases = discover(path, mapping=mapping)
    found = list(islice(cases, 2))
    if not found:
        raise FormatError(f"{os.fspath(path)}: no test case here, as no folder holds an .onnx file")
    first, last = found[0], found[-1]
    if first is not last and not (first.location == "" and last.location != ""):
        raise FormatError(
            f"{os.fspath(path)}: holds more than one case, such as {first.name!r} and {last.name!r}; "
            "give one's folder or model file, or use discover"
        )
    return first


@attrs.frozen
class _Place:
    path: Path
    location: PurePosixPath
    ancestors: tuple[str, ...] = ()  # As real paths: a link back to one of them would never end.


def _walk(root: _Place, origin: CaseOrigin) -> Iterator[Case]:
    # A stack of iterators: no recursion, and only the names in the open folders are held.
    stack = [iter([root])]
    while stack:
        place = next(stack[-1], None)
        if place is None:
            stack.pop()
            continue
        real_path = os.path.realpath(place.path)
        if real_path in place.ancestors:
            continue
        try:
            listing = Listing.of(place.path)
        except OSError as error:
            if place is root:
                raise
            yield _broken(place.path.name, place.location, f"{place.path}: {error.strerror}")
            continue
        models = listing.models or ([MODEL_FILE] if listing.unfinished else [])
        archives = {} if origin.archive else _archives_to_search(listing)
        for model in models:
            if Path(model).stem not in archives.values():
                yield _case(listing, model, place.location, origin)
        yield from _archived_cases(listing.path, archives, place.location, origin)
        stack.append(_children(listing, place.location, (*place.ancestors, real_path)))


def _children(listing: Listing, location: PurePosixPath, ancestors: tuple[str, ...]) -> Iterator[_Place]:
    for name in listing.folders:
        yield _Place(listing.path / name, location / name, ancestors)


def _archives_to_search(listing: Listing) -> dict[str, str]:
    """Each with its stem. One is stray in a case or data set, or beside the folder that it unpacks to."""
    stems = {name: stem for name in listing.files if (stem := archive_stem(name)) is not None}
    if not stems or listing.holds_values or listing.npz_sets:
        return {}
    if not listing.models:
        return {name: stem for name, stem in stems.items() if stem not in listing.folders}
    # The model zoo has `X.onnx` without any data, and beside it `X.tar.gz` with the whole case.
    bare = [] if listing.folders else [Path(model).stem for model in listing.models]
    return {name: stem for name, stem in stems.items() if stem in bare}


def _archived_cases(
    folder: Path, archives: dict[str, str], location: PurePosixPath, origin: CaseOrigin
) -> Iterator[Case]:
    for name, stem in archives.items():
        try:
            cases = _walk_archive(folder / name, location / name, origin)
        except (FormatError, OSError) as error:
            yield _broken(stem, location / name, str(error))
        else:
            yield from cases


def _walk_archive(archive: Path, location: PurePosixPath, origin: CaseOrigin) -> Iterator[Case]:
    folder = unpacked(archive)
    return _walk(_Place(folder, location), attrs.evolve(origin, archive=(folder, archive)))


def _case(listing: Listing, model: str, location: PurePosixPath, origin: CaseOrigin) -> Case:
    name = Path(os.path.normpath(listing.path)).name
    if listing.outputs_beside(model):
        name = Path(model).stem
    elif len(listing.models) > 1:
        name = f"{name}.{Path(model).stem}"
    return StoredCase(name, "/".join(location.parts), listing.path / model, origin)


def _broken(name: str, location: PurePosixPath, fault: str) -> Case:
    return StoredCase(name, "/".join(location.parts), None, CaseOrigin(fault=fault))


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
        from onnxbind.testdata_loader._read import CaseFolder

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
