"""A Parquet file, or a folder of them, as parts. What a file states about itself is checked."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from gzip import GzipFile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import attrs
import pyarrow as pa

from onnxbind import limits
from onnxbind._util import naming
from onnxbind.errors import FormatError, OnnxBindError
from onnxbind.tables._arrow._arrays import ARROW_ERRORS
from onnxbind.tables._arrow._frames import Frame, Frames
from onnxbind.tables._numbers import read_number
from onnxbind.tables._part import Part, numbered
from onnxbind.typeinfo import ElementType
from onnxbind.values import Refusal, cast_exact_numbers, is_row_index

_BUFFER = 1 << 20
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# Beside the parts of such a table lie those that it has replaced.
_CATALOGUES = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}


@attrs.define
class _Batch(Frame):
    """Rows of one file. The last columns are its partitions, which the names of its folders spell."""

    partitions: Mapping[str, str | None]

    def has_no_order(self, place: int) -> bool:
        return place >= len(self.titles) - len(self.partitions)

    def cells(self, place: int, element_type: ElementType | None) -> Any:
        text = self.partitions[self.titles[place]] if self.has_no_order(place) else None
        number = None if text is None else read_number(text, ".")
        if number is None or element_type in (None, ElementType.STRING):
            return self.column(place)
        try:
            return cast_exact_numbers([number], element_type).tolist() * self.rows
        except Refusal:
            return [number] * self.rows  # It is refused with its row and column.


@contextmanager
def parquet_frames(stream: Any, size: int, needs: Callable[[str], bool]) -> Iterator[Frames]:
    with _seekable(stream) as file:
        opened = _opened(file)
        yield Frames(_parts(opened, size, needs, {}, ""), opened.metadata.num_rows)


def folder_frames(folder: Path, size: int, needs: Callable[[str], bool]) -> Frames:
    """The parts of a table as Spark, Dask and pyarrow write it, in the order of their numbers."""
    paths = sorted(_files_in(folder), key=_by_numbers)
    if not paths:
        raise FormatError("the folder holds no Parquet file")
    counts = {}
    for path in paths:
        with open(folder / path, "rb") as file, naming(path):
            counts[path] = _opened(file).metadata.num_rows

    def parts() -> Iterator[Part]:
        for path in [path for path in paths if counts[path]] or paths[:1]:
            with open(folder / path, "rb") as file, naming(path):
                yield from _parts(_opened(file), size, needs, _partitions(path), f"{path}, ")

    return Frames(parts(), sum(counts.values()), [folder / path for path in paths])


def _files_in(folder: Path) -> Iterator[Path]:
    """Writers start the name of whatever is no part with a dot or an underscore."""

    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        for name in _CATALOGUES.keys() & set(folders):
            raise FormatError(f"this is a {_CATALOGUES[name]} table; open it with its library, as a Dataset")
        folders[:] = [name for name in folders if "=" in name or not name.startswith((".", "_"))]
        yield from (
            Path(parent, name).relative_to(folder) for name in files if not name.startswith((".", "_"))
        )


def _by_numbers(path: Path) -> list[tuple[str, int]]:
    return [(text, int(digits or -1)) for text, digits in re.findall("([^0-9]*)([0-9]*)", str(path))]


def _partitions(path: Path) -> dict[str, str | None]:
    pairs = [name.split("=", 1) for name in path.parent.parts if "=" in name]
    return {unquote(key): None if text == _NO_PARTITION else unquote(text) for key, text in pairs}


@contextmanager
def _seekable(stream: Any) -> Iterator[Any]:
    """Parquet is read back and forth. A pipe cannot do that, and gzip would start over each time."""
    if stream.seekable() and not isinstance(stream, GzipFile):
        yield stream
        return
    with tempfile.TemporaryFile() as copy:
        while chunk := stream.read(_BUFFER):
            limits.check("archive_bytes", copy.tell() + len(chunk), "the size of the unpacked file")
            copy.write(chunk)
        copy.seek(0)
        yield copy


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OnnxBindError:
        raise
    except (*ARROW_ERRORS, OSError) as error:
        raise FormatError(f"it cannot be read as Parquet: {error}") from None


def _opened(file: Any) -> Any:
    from pyarrow import parquet

    with _reading():
        return parquet.ParquetFile(
            file, pre_buffer=False, buffer_size=_BUFFER, page_checksum_verification=True
        )


def _parts(
    file: Any, size: int, needs: Callable[[str], bool], partitions: Mapping[str, str | None], prefix: str
) -> Iterator[Part]:
    """The first has no rows. Once it has been seen, `needs` tells which columns to read."""
    with _reading():
        schema = file.schema_arrow
        names = schema.names
        places = [place for place, name in enumerate(names) if not is_row_index(name)]
        partitions = {key: text for key, text in partitions.items() if key not in names}
        titles = [*(names[place] for place in places), *partitions]

        def part(columns: Sequence[Any], rows: int, start: int) -> Part:
            spelt = [pa.repeat(pa.scalar(text, pa.string()), rows) for text in partitions.values()]
            used = [*(columns[place] for place in places), *spelt]
            return _Batch(titles, rows, numbered(start, prefix), used, partitions)

        yield part([pa.chunked_array([], kind) for kind in schema.types], 0, 0)
        wanted = _projection(schema, needs)
        start = 0
        for batch in file.iter_batches(size, columns=wanted, use_threads=False):
            columns = batch.columns
            if wanted is not None:
                by_name = dict(zip(batch.schema.names, columns, strict=True))
                columns = [by_name.get(name) for name in names]
            yield part(columns, batch.num_rows, start)
            start += batch.num_rows
    if start != file.metadata.num_rows:
        raise FormatError(f"its footer states {file.metadata.num_rows:,} rows, but {start:,} are there")


def _projection(schema: Any, needs: Callable[[str], bool]) -> list[str] | None:
    """The columns to ask for, or None for all. pyarrow takes `a.b` for the field of a column `a` too."""
    names = schema.names
    wanted = list(filter(needs, names))
    is_doubtful = any("." in name for name in wanted) and any(map(pa.types.is_nested, schema.types))
    if is_doubtful or not wanted or len(set(names)) < len(names):
        return None
    return wanted
