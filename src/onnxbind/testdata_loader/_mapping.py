"""The user's word on which file holds which input or output."""

import json
import os
from collections.abc import Mapping
from typing import TypeAlias

from onnxbind._util import StrPath, naming, read_json, shortened
from onnxbind.errors import FormatError

MAPPING_FILE = "onnxbind-mapping.json"
_FORMAT = 1

# From a file's name to the name of an input or output, or to None for a file to leave out.
FileMapping: TypeAlias = Mapping[str, str | None]


def read_mapping(source: FileMapping | StrPath) -> FileMapping:
    """A checked copy of a mapping, or the one in a JSON file."""
    if not isinstance(source, str | os.PathLike):
        return _checked(source)
    data = read_json(source)
    with naming(source):
        return _checked(data)


def mapping_text(mapping: FileMapping) -> str:
    """The JSON that `read_mapping` reads."""
    return json.dumps({"format": _FORMAT, **mapping}, indent=2) + "\n"


def _checked(data: object) -> FileMapping:
    if not isinstance(data, Mapping):
        raise FormatError('a mapping is an object such as {"input_0.pb": "tokens", "output_3.pb": null}')
    mapping = dict(data)
    version = mapping.pop("format", _FORMAT)
    if version != _FORMAT:
        remedy = "; upgrade onnxbind" if isinstance(version, int) and version > _FORMAT else ""
        shown = shortened(repr(version))
        raise FormatError(f"the mapping has format {shown}, and only {_FORMAT} is known{remedy}")
    for file, name in mapping.items():
        if not isinstance(file, str) or not isinstance(name, str | None):
            raise FormatError(f"{file!r} must map to the name of an input or output, or to null")
    return mapping
