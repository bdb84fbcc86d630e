"""Generated suites, kept in the user's cache folder.

A suite is a folder with two files. `cases.bin` holds each case's model and values as protobuf messages,
end to end. `index.jsonl` has a line with the checksums of both files, then a line that lists the cases.
The folder is filled under a hidden name and renamed. That fails if another process was first, so a suite
that is being read is never replaced.
"""

import hashlib
import json
import os
import shutil
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from onnxbind import __version__
from onnxbind._util import warn
from onnxbind.conformance._entry import Entry, Facts
from onnxbind.conformance._versions import data_versions
from onnxbind.errors import FormatError

if TYPE_CHECKING:
    from onnxbind.testdata_loader import Case

_FORMAT = 1
_INDEX, _CASES = "index.jsonl", "cases.bin"
_ABANDONED_AFTER_SECONDS = 3600


@attrs.frozen
class EncodedCase:
    """A case as bytes. Each data set is a pair of lists: its inputs and its outputs, in graph order."""

    name: str
    facts: Facts
    rtol: float | None
    atol: float | None
    model: bytes
    data_sets: list[tuple[list[bytes], list[bytes]]]


def cache_folder() -> Path:
    if chosen := os.environ.get("ONNXBIND_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    elif sys.platform == "darwin":
        base = "~/Library/Caches"
    else:
        base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(base), "onnxbind").absolute()


def cached_suite(suite: str, sources: Iterable[Path], fill: Callable[[Path], None]) -> list[Entry]:
    """List a suite that the files `sources` generate. If it is not cached, `fill` writes it to a folder."""
    name = _folder_name(suite, sources)
    try:
        return _listed_or_filled(suite, cache_folder() / name, fill)
    except OSError as error:
        cause = f"cannot keep the {suite} suite in {cache_folder()} ({error.strerror or error})"
        remedy = "set ONNXBIND_CACHE_DIR to another folder"
        warn(RuntimeWarning(f"{cause}, so each run generates it again; {remedy}"))
    spare = Path(_spare_folder().name)
    try:
        return _listed_or_filled(suite, spare / name, fill)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(spare.parent)) from None


@cache
def _spare_folder() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="onnxbind-", ignore_cleanup_errors=True)


def _folder_name(suite: str, sources: Iterable[Path]) -> str:
    versions = data_versions()
    setup = [_FORMAT, Facts.VERSION, __version__, sys.byteorder, versions]
    digest = hashlib.sha256(json.dumps(setup).encode())
    for source in sorted(sources):  # In a checkout of onnx, cases change while its version stays.
        digest.update(source.read_bytes())
    return f"{suite}-onnx{versions.get('onnx', '')}-{digest.hexdigest()[:16]}"


def _listed_or_filled(suite: str, folder: Path, fill: Callable[[Path], None]) -> list[Entry]:
    if folder.exists():
        with suppress(FormatError):
            return _list(suite, folder)
        shutil.rmtree(folder, ignore_errors=True)
    folder.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(folder.parent, suite)
    unfinished = folder.with_name(f".{folder.name}.{os.urandom(6).hex()}.tmp")
    unfinished.mkdir()
    try:
        fill(unfinished)
        try:
            unfinished.rename(folder)
        except OSError:
            with suppress(FormatError):
                return _list(suite, folder)
            raise
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
    return _list(suite, folder)


def _remove_abandoned(parent: Path, suite: str) -> None:
    for leftover in parent.glob(f".{suite}-onnx*.tmp"):
        with suppress(OSError):
            if time.time() - leftover.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(leftover)


def write_suite(folder: Path, cases: Iterable[EncodedCase]) -> None:
    rows = []
    with open(folder / _CASES, "wb") as file:
        for case in cases:
            sizes = [[list(map(len, values)) for values in pair] for pair in case.data_sets]
            stored = [file.tell(), len(case.model), sizes, case.rtol, case.atol]
            rows.append([case.name, case.facts.to_row(), stored])
            file.write(case.model)
            file.writelines(value for pair in case.data_sets for values in pair for value in values)
    listing = json.dumps(rows, separators=(",", ":")).encode()
    (folder / _INDEX).write_bytes(_checksums(folder, listing) + b"\n" + listing)


def _checksums(folder: Path, listing: bytes) -> bytes:
    checksum = 0
    with open(folder / _CASES, "rb") as file:
        while block := file.read(1 << 18):
            checksum = zlib.crc32(block, checksum)
    return json.dumps({"format": _FORMAT, "listing": zlib.crc32(listing), "cases": checksum}).encode()


def _list(suite: str, folder: Path) -> list[Entry]:
    try:
        checksums, _, listing = (folder / _INDEX).read_bytes().partition(b"\n")
        whole = checksums == _checksums(folder, listing)
    except (FileNotFoundError, NotADirectoryError):
        whole = False
    if not whole:
        raise FormatError(f"{folder}: the cached suite is damaged")
    path = str(folder / _CASES)
    return [
        Entry(name, partial(_open, name, path, *stored), suite, facts=Facts.from_row(facts))
        for name, facts, stored in json.loads(listing)
    ]


def _open(*stored: Any) -> "Case":
    from onnxbind.conformance._suites._cached_case import CachedCase

    return CachedCase(*stored)
