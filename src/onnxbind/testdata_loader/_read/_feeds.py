"""The INPUTS of `check` and `run`: a JSON, CSV or `.npz` file, or a data set's folder."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onnxbind._files import naming
from onnxbind.errors import FormatError
from onnxbind.testdata_loader._data_sets import read_inputs
from onnxbind.testdata_loader._layout import Listing
from onnxbind.testdata_loader._npz import read_npz
from onnxbind.testdata_loader._text_files import decode, parse_json
from onnxbind.typeinfo import Signature
from onnxbind.values._json import check_json_feeds
from onnxbind.values._tables import lone_input, record_type, split_table
from onnxbind.values._tables_csv import feeds_from_csv
from onnxbind.values._validate import CheckedFeeds, DimsMode, FeedChecker

_FORMATS = "give a .json, .csv or .npz file, or a data set's folder"


def read_feeds(
    path: Path,
    signature: Signature,
    note: Callable[[str], None],
    *,
    dims: DimsMode,
    strict: bool,
    encoding: str | None,
    decimal: str | None,
    header: bool | None,
) -> CheckedFeeds:
    """The call in `path`. A misfit is a `ValidationError`; what cannot be read is a `FormatError`."""
    checker = FeedChecker(signature, dims=dims, strict=strict)
    if path.is_dir():
        if not Listing.of(path).holds_values:
            raise FormatError(f"{path}: it has no input_N.pb files; name a data set, such as test_data_set_0")
        return checker.check(read_inputs(path, signature))
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return checker.check(_by_position(read_npz(path)))
    data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    with naming(path):
        if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
            raise FormatError(f"this is a workbook or an archive, not text; {_FORMATS}")
        text, notes = decode(data, encoding)
        if suffix in (".pb", ".npy", ".onnx") or _looks_binary(text[:4096]):
            raise FormatError(f"it is not text; {_FORMATS}")
        for each in notes:
            note(each)
        if suffix == ".json" or (suffix not in (".csv", ".tsv") and text.lstrip()[:1] in "{["):
            return _check_json(parse_json(text), signature, checker)
        table = feeds_from_csv(text, signature, decimal=decimal, header=header)
    for each in table.notes:
        note(each)
    return checker.check_table(table.feeds, table.problems)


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
        titles = dict.fromkeys(title for row in data for title in row)
        columns = [(title, [row.get(title) for row in data]) for title in titles]
        return checker.check_table(*split_table(columns, signature, strict=False))
    if isinstance(data, list) and lone is not None:
        data = {lone: data}
    return check_json_feeds(data, signature, checker)
