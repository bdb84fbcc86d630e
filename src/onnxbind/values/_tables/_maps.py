"""The rows of a table as maps. A map has only the keys for which its row has a value."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnxbind.errors import Problem, ValidationError
from onnxbind.typeinfo import ElementType, Signature
from onnxbind.values._coerce import is_missing, map_entries
from onnxbind.values._infer import shown
from onnxbind.values._tables._plan import lone_input, match_columns, record_type

_NUMERAL = re.compile("-?[0-9]{1,20}")


def input_of_whole_rows(
    header: Sequence[str], signature: Signature, holds_lists: Callable[[int], bool]
) -> str | None:
    """The input that takes each row as a map, if there is one, and no column holds its maps."""
    lone = lone_input(signature)
    if lone is None or record_type(signature.inputs[lone]) is None or lone in signature.constraints.columns:
        return None
    own = match_columns(header, [lone])[0].get(lone)
    return lone if own is None or not holds_lists(own) else None


def as_map(cell: Any, key_type: ElementType) -> Any:
    """The dict that a cell stands for. What is no map is left for the coercer to refuse."""
    if is_missing(cell):
        return None
    entries = map_entries(cell)
    if entries is None:
        entries = _listed_entries(cell)
    if entries is None:
        return cell
    found = {}
    for key, item in entries:
        # A title, and a key in JSON, is always text.
        if key_type is not ElementType.STRING and isinstance(key, str) and _NUMERAL.fullmatch(key):
            key = int(key)
        if key in found:
            raise ValidationError(Problem("", "each key once", f"the key {shown(key)} again"))
        found[key] = item
    return {key: item for key, item in found.items() if not is_missing(item)}


def _listed_entries(cell: Any) -> list[tuple[Any, Any]] | None:
    """The entries of an Arrow map as pandas gives them, in pairs, or as polars does, in structs."""
    if not isinstance(cell, list):
        return None
    entries = []
    for entry in cell:
        if isinstance(entry, Mapping) and entry.keys() == {"key", "value"}:
            entry = entry["key"], entry["value"]
        if not isinstance(entry, tuple | list) or len(entry) != 2 or not isinstance(entry[0], str | int):
            return None
        entries.append((entry[0], entry[1]))
    return entries
