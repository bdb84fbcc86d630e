"""The INPUTS of `check` and `run`: a JSON or `.npz` file, a table, or a data set's folder."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from onnxbind._util import decode_text, naming, parse_json
from onnxbind.errors import FormatError
from onnxbind.tables import CsvChoices, TableRequest, column_uses, feeds_from_csv
from onnxbind.testdata_loader._layout import Listing
from onnxbind.testdata_loader._read._data_sets import read_inputs
from onnxbind.testdata_loader._read._npz import read_npz
from onnxbind.typeinfo import Signature
from onnxbind.values import (
    CheckedFeeds,
    DimsMode,
    FeedChecker,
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
    path: Path,
    signature: Signature,
    note: Callable[[str], None],
    *,
    dims: DimsMode = "error",
    strict: bool = False,
    choices: CsvChoices = CsvChoices(),  # noqa: B008
) -> CheckedFeeds:
    """The call in `path`.

    What does not fit is a `ValidationError`, and what cannot be read a `FormatError`.
    """
    checker = FeedChecker(signature, dims=dims, strict=strict)
    if path.is_dir():
        if not Listing.of(path).holds_values:
            raise FormatError(f"{path}: it has no input_N.pb files; name a data set, such as test_data_set_0")
        return checker.check(read_inputs(path, signature))
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return checker.check(_by_position(read_npz(path)))
    if suffix in (".parquet", ".jsonl", ".ndjson", ".gz"):
        return _whole_table(path, signature, checker, choices, note)
    data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    with naming(path):
        if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
            raise FormatError(f"this is a workbook or an archive, not text; {_FORMATS}")
        if suffix in (".pb", ".npy", ".onnx"):
            raise FormatError(f"it is not text; {_FORMATS}")
        text, notes = decode_text(data, choices.encoding)
        if _looks_binary(text[:4096]):
            raise FormatError(f"it is not text; {_FORMATS}")
        for each in notes:
            note(each)
        if suffix == ".json" or (suffix not in (".csv", ".tsv") and text.lstrip()[:1] in "{["):
            return _check_json(parse_json(text), signature, checker)
        return checker.check_table(*feeds_from_csv(text, TableRequest(signature), choices, note))


def _whole_table(
    path: Path, signature: Signature, checker: FeedChecker, choices: CsvChoices, note: Callable[[str], None]
) -> CheckedFeeds:
    from onnxbind.tables import TableSource

    blocks = list(TableSource(path, TableRequest(signature), choices, _MOST_ROWS, note, from_items).blocks())
    blocks = [block for block in blocks if block.rows] or blocks[:1]
    parts = [block.feeds(0, block.rows, signature, False, dict) for block in blocks]
    return checker.check({name: _joined([part[name] for part in parts]) for name in parts[0]})


def _joined(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    return (
        np.concatenate(parts)
        if isinstance(parts[0], np.ndarray)
        else [item for part in parts for item in part]
    )


def _looks_binary(head: str) -> bool:
    return len(re.findall("[\0-\b]", head)) > len(head) // 50 + 1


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
