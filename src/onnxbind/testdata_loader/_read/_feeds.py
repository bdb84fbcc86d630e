"""The INPUTS of `check` and `run`: a JSON or `.npz` file, a table, or a data set's folder."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from onnxbind._util import StrPath, decode_text, naming, parse_json, warn
from onnxbind.errors import FormatError, SignatureWarning, ValidationError
from onnxbind.tables import CsvChoices, TableRequest
from onnxbind.typeinfo import Signature, signature_for_calls
from onnxbind.values import (
    CheckedFeeds,
    DimsMode,
    FeedChecker,
    NamedValues,
    TableFeeds,
    check_json_feeds,
    lone_input,
)

_FORMATS = "give a .json, .csv or .npz file, a Parquet or JSON Lines table, or a data set's folder"
_TABLES = (".csv", ".tsv", ".parquet", ".jsonl", ".ndjson", ".gz")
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
    return call.values if isinstance(call.values, TableFeeds) else NamedValues(call.values)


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

    def table(content: bytes | None = None) -> CheckedFeeds:
        from onnxbind.tables import TableSource, one_block

        source = TableSource(path, TableRequest(signature), choices, _MOST_ROWS, note, content)
        block = one_block(list(source.blocks()))
        call = checker.check(block.feeds(0, block.rows, signature, False, dict))
        return call._replace(values=TableFeeds(call.values))

    if path.is_dir():
        from onnxbind.testdata_loader._layout import Listing
        from onnxbind.testdata_loader._read._data_sets import read_inputs

        if Listing.of(path).holds_values:
            return checker.check(read_inputs(path, signature))
        if not any(path.rglob("*.parquet")):
            raise FormatError(f"{path}: it has no input_N.pb files; name a data set, such as test_data_set_0")
        return table()
    suffix = path.suffix.lower()
    if suffix == ".npz":
        from onnxbind.testdata_loader._read._npz import read_npz

        return checker.check(_by_position(read_npz(path)))
    if suffix in _TABLES:
        return table()
    content = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    with naming(path):
        if content.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
            raise FormatError(f"this is a workbook or an archive, not text; {_FORMATS}")
        if suffix in (".pb", ".npy", ".onnx"):
            raise FormatError(f"it is not text; {_FORMATS}")
        text = "" if content.startswith((b"PAR1", b"\x1f\x8b")) else decode_text(content, choices.encoding)
        is_json = suffix == ".json" or text.lstrip().startswith(("{", "["))
        data = parse_json(text) if is_json else None
    if not is_json or (isinstance(data, list) and data and all(isinstance(row, dict) for row in data)):
        return table(content)
    lone = lone_input(signature)
    if isinstance(data, list) and lone is not None:
        data = {lone: data}
    with naming(path):
        return check_json_feeds(data, signature, checker)


def _by_position(arrays: dict[str, Any]) -> dict[str, Any] | list[Any]:
    """`numpy.savez` calls the arrays that it is given without names `arr_0`, `arr_1` and so on."""
    is_unnamed = arrays and list(arrays) == [f"arr_{index}" for index in range(len(arrays))]
    return list(arrays.values()) if is_unnamed else arrays
