"""A file or a table in memory, as blocks of rows. Every table is read through here, whole or in batches."""

import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import IO, Any

from onnxbind._util import StrPath, naming, parse_json, text_pieces, unzipped
from onnxbind.errors import FormatError
from onnxbind.tables._block import Block
from onnxbind.tables._csv import csv_blocks
from onnxbind.tables._part import Part
from onnxbind.tables._records import json_lines_parts, record_parts
from onnxbind.tables._typed import PartReader
from onnxbind.tables._uses import CsvChoices, TableRequest

_CHUNK = 256 << 10
_MOST_READ = 1 << 20  # Rows that are asked of a reader, which may make room for all of them.
_NO_TABLES = (b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x93NUMPY", b"ARROW1")
_RECORD = re.compile(r'\s*\{\s*["}]')
_RECORDS = re.compile(r"\s*\[\s*(\{|\]\s*\Z)")


class TableSource:
    """The rows of a table. `content` is that of a file which has been read already.

    Attributes:
        progress: The share of the table that has been read, where that can be told.
        files: Those that are read.
    """

    def __init__(
        self,
        table: object,
        request: TableRequest,
        choices: CsvChoices,
        rows_at_a_time: int,
        note: Callable[[str], None],
        content: bytes | None = None,
    ) -> None:
        self._table = table
        self._request = request
        self._choices = choices
        self._size = min(rows_at_a_time, _MOST_READ)
        self._note = note
        self._content = content
        self._reader = PartReader(request, rows_at_a_time, note)
        self.progress = 0.0
        self.files: list[StrPath] = []

    def blocks(self) -> Iterator[Block]:
        """At least one block, which may be empty."""
        table = self._table
        if isinstance(table, str | os.PathLike):
            with naming(table):
                yield from self._stored(Path(table))
        elif _are_records(table):
            yield from self._counted(record_parts(table, self._request, False), len(table))  # type: ignore[arg-type]
        else:
            from onnxbind.tables._arrow import frames_of

            frames = frames_of(table, self._size)
            self.files += frames.files
            yield from self._counted(frames.parts, frames.rows)

    def _stored(self, path: Path) -> Iterator[Block]:
        self.files.append(path)
        if self._content is None and path.is_dir():
            from onnxbind.tables._arrow import folder_frames

            frames = folder_frames(path, self._size, self._reader.needs)
            self.files += frames.files
            yield from self._counted(frames.parts, frames.rows)
            return
        with self._opened(path) as file, unzipped(file) as stream:
            head = stream.peek(8)[:8]
            suffix = Path(path.name.lower().removesuffix(".gz")).suffix
            if head.startswith(_NO_TABLES) or suffix == ".onnx":
                raise FormatError(
                    "this is no table that can be read in parts; give a .csv, .parquet or .jsonl file"
                )
            if not head.startswith(b"PAR1") and suffix != ".parquet":
                yield from self._text(text_pieces(self._chunks(stream, file), self._choices.encoding), suffix)
                return
            from onnxbind.tables._arrow import parquet_frames

            with parquet_frames(stream, self._size, self._reader.needs) as frames:
                yield from self._counted(frames.parts, frames.rows)

    def _opened(self, path: Path) -> io.BufferedReader:
        if self._content is None:
            return open(path, "rb")
        return io.BufferedReader(io.BytesIO(self._content))

    def _chunks(self, stream: IO[bytes] | io.BufferedIOBase, file: IO[bytes]) -> Iterator[bytes]:
        size = os.fstat(file.fileno()).st_size if self._content is None and file.seekable() else 0
        while chunk := stream.read(_CHUNK):
            self.progress = file.tell() / size if size else 0.0
            yield chunk

    def _text(self, pieces: Iterator[str], suffix: str) -> Iterator[Block]:
        head = next(pieces)
        pieces = chain([head], pieces)
        is_csv = suffix in (".csv", ".tsv")
        is_lines = suffix in (".jsonl", ".ndjson")
        if not is_csv and not is_lines and _RECORDS.match(head):
            records = parse_json("".join(pieces))
            if not _are_records(records):
                raise FormatError("its list holds something other than records")
            yield from self._counted(record_parts(records, self._request, True), len(records))
        elif not is_csv and (is_lines or suffix == ".json" or _RECORD.match(head)):
            yield from self._counted(json_lines_parts(pieces, self._request), 0)
        else:
            yield from csv_blocks(pieces, self._request, self._choices, self._note)

    def _counted(self, parts: Iterable[Part], total: int) -> Iterator[Block]:
        done = 0
        for block in chain.from_iterable(map(self._reader.blocks, parts)):
            done += block.rows
            if total:
                self.progress = done / total
            yield block


def _are_records(table: Any) -> bool:
    return isinstance(table, list | tuple) and all(isinstance(row, Mapping) for row in table)
