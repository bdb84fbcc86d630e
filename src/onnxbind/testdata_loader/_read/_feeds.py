"""The INPUTS of `check` and `run`: a JSON or `.npz` file, a table, or a data set's folder."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from onnxbind._util import StrPath, decode_text, naming, parse_json, warn
from onnxbind.errors import FormatError, SignatureWarning, ValidationError
from onnxbind.tables import CsvChoices, TableRequest, column_uses, feeds_from_csv
from onnxbind.testdata_loader._layout import Listing
from onnxbind.testdata_loader._read._data_sets import read_inputs
from onnxbind.testdata_loader._read._npz import read_npz
from onnxbind.typeinfo import Signature, signature_for_calls
from onnxbind.values import (
    CheckedFeeds,
    DimsMode,
    FeedChecker,
    NamedValues,
    check_json_feeds,
    from_items,
    holds_lists,
    lone_input,
    record_type,
    split_table,
)

_FORMATS = "give a .json, .csv or .npz file, a Parquet or JSON Lines table, or a data set's folder"
_MOST_ROWS = 1 << 20  # In one block.


def read_feeds(
    path: StrPath,
    signature: Signature | StrPath,
    *,
    encoding: str | None = None,
    decimal: Literal[".", ","] | None = None,
    header: bool | None = None,
    blank_rows: Literal["keep", "skip"] | None = None,
    dims: DimsMode = "warn",
    strict: bool = False,
) -> NamedValues:
    """Read and check an input file as `onnxbind run` does, for `Session.run`.

    What does not fit is a `ValidationError`, and what cannot be read a `FormatError`. Each assumption about
    a table, such as a title above its header, is a warning.

    Args:
        path: A JSON or `.npz` file, a CSV, Parquet or JSON Lines table, a data set's folder, or `"-"` for
            standard input.
        signature: A `Signature`, or the path of a model or of its signature as JSON.
        encoding: The encoding of a text file that is not UTF-8, UTF-16 or UTF-32.
        decimal, header, blank_rows: Settle what a CSV file leaves open.
        dims, strict: As for a `Session`. `onnxbind check` has `dims="error"`.
    """

    def note(text: str) -> None:
        warn(UserWarning(f"{os.fspath(path)}: {text}"))

    if not isinstance(signature, Signature):
        signature = signature_for_calls(signature)
    choices = CsvChoices(encoding, decimal, header, blank_rows)
    call = read_call(Path(path), signature, note, dims=dims, strict=strict, choices=choices)
    if call.findings:
        warn(SignatureWarning(str(ValidationError(call.findings))))
    return NamedValues(call.values)


def read_call(
    path: Path,
    signature: Signature,
    note: Callable[[str], None],
    *,
    dims: DimsMode = "error",
    strict: bool = False,
    choices: CsvChoices = CsvChoices(),  # noqa: B008
) -> CheckedFeeds:
    """`read_feeds` for a caller that reports the notes, sizes and findings itself."""
    checker = FeedChecker(signature, dims=dims, strict=strict)
    if path.is_dir():
        if not Listing.of(path).holds_values:
            raise FormatError(f"{path}: it has no input_N.pb files; name a data set, such as test_data_set_0")
        return checker.check(read_inputs(path, signature))
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return checker.check(_by_position(read_npz(path)))
    if suffix in (".parquet", ".jsonl", ".ndjson", ".gz"):
        return checker.check(_whole_table(path, signature, choices, note))
    data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    with naming(path):
        if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
            raise FormatError(f"this is a workbook or an archive, not text; {_FORMATS}")
        if suffix in (".pb", ".npy", ".onnx"):
            raise FormatError(f"it is not text; {_FORMATS}")
        text = decode_text(data, choices.encoding)
        if suffix == ".json" or (suffix not in (".csv", ".tsv") and text.lstrip().startswith(("{", "["))):
            return _check_json(parse_json(text), signature, checker)
        return checker.check_table(*feeds_from_csv(text, TableRequest(signature), choices, note))


def _whole_table(
    path: Path, signature: Signature, choices: CsvChoices, note: Callable[[str], None]
) -> dict[str, Any]:
    from onnxbind.tables import TableSource

    blocks = list(TableSource(path, TableRequest(signature), choices, _MOST_ROWS, note).blocks())
    blocks = [block for block in blocks if block.rows] or blocks[:1]
    parts = [block.feeds(0, block.rows, signature, False, dict) for block in blocks]
    return {name: _joined([part[name] for part in parts]) for name in parts[0]}


def _joined(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    return [item for part in parts for item in part]


def _by_position(arrays: dict[str, Any]) -> dict[str, Any] | list[Any]:
    """`numpy.savez` calls the arrays that it is given without names `arr_0`, `arr_1` and so on."""
    is_unnamed = arrays and list(arrays) == [f"arr_{index}" for index in range(len(arrays))]
    return list(arrays.values()) if is_unnamed else arrays


def _check_json(data: Any, signature: Signature, checker: FeedChecker) -> CheckedFeeds:
    """An object of inputs by name; else a table's records, or the value of the only input."""
    lone = lone_input(signature)
    takes_records = lone is not None and record_type(signature.inputs[lone])
    if isinstance(data, list) and data and all(isinstance(row, dict) for row in data) and not takes_records:
        titles = list(dict.fromkeys(title for row in data for title in row))
        cells = [[row.get(title) for row in data] for title in titles]
        uses = column_uses(titles, TableRequest(signature), lambda column: holds_lists(cells[column]))
        for column, element_type in uses.types.items():
            if element_type is not None:
                cells[column] = from_items(cells[column], element_type)
        return checker.check_table(
            *split_table(list(zip(titles, cells, strict=True)), signature, strict=False)
        )
    if isinstance(data, list) and lone is not None:
        data = {lone: data}
    return check_json_feeds(data, signature, checker)
