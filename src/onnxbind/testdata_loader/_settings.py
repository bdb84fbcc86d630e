"""What a case states beside its model: its tolerances, and which file holds which input or output.

The tolerances are in ONNX's `data.json` or onnxruntime's `config.txt`. The mapping is a file of our own.
"""

import json
import math
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import attrs

from onnxbind._util import StrPath, naming, read_json, read_text, shortened
from onnxbind.errors import FormatError

DATA_JSON = "data.json"
CONFIG_TXT = "config.txt"

_CONFIG_KEYS = {
    "per_sample_tolerance": "atol",
    "relative_per_sample_tolerance": "rtol",
    "post_processing": "post_processing",
}
_OTHER_JSON_KEYS = ("model_name", "url")  # ONNX's, for the cases whose model is downloaded.
_CONFIG_LINE = re.compile(r"""["']?(\w+)["']?\s*[:=]?\s*(.*)""")
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}

MAPPING_FILE = "onnxbind-mapping.json"
_MAPPING_FORMAT = 1

# From a file's name to the name of an input or output, or to None for a file to leave out.
FileMapping: TypeAlias = Mapping[str, str | None]


def _tolerance(value: object, key: str) -> float:
    number = math.nan
    if not isinstance(value, bool):
        with suppress(TypeError, ValueError, OverflowError):
            number = float(value)  # type: ignore[arg-type]
    if 0 <= number < math.inf:
        return number
    remedy = "; write the decimal mark as a point" if isinstance(value, str) and "," in value else ""
    raise FormatError(f"{key} must be a finite number, 0 or more, not {shortened(repr(value))}{remedy}")


def _optional_tolerance(value: float | None) -> float | None:
    return None if value is None else _tolerance(value, "a tolerance")


@attrs.frozen(kw_only=True)
class CaseSettings:
    """How a case wants to be compared. None leaves a tolerance to the default."""

    rtol: float | None = attrs.field(default=None, converter=_optional_tolerance)
    atol: float | None = attrs.field(default=None, converter=_optional_tolerance)
    post_processing: bool = False
    notes: tuple[str, ...] = ()


def read_settings(folder: Path, files: Collection[str]) -> CaseSettings:
    """The settings in those of `files`, in `folder`, that hold any. `data.json` goes before `config.txt`."""
    stated: dict[str, Any] = {}
    notes: list[str] = []
    for wanted, read in ((DATA_JSON, _read_data_json), (CONFIG_TXT, _read_config)):
        for name in files:
            if name.lower() != wanted:
                continue
            for key, value in read(folder / name, notes).items():
                if stated.setdefault(key, value) != value:
                    notes.append(
                        f"{name}: its {key} of {value:g} gives way to {stated[key]:g} in {DATA_JSON}"
                    )
    return CaseSettings(**stated, notes=tuple(notes))


def _read_data_json(path: Path, notes: list[str]) -> dict[str, Any]:
    data = read_json(path)
    if not isinstance(data, dict):
        notes.append(f"{path.name}: ignored, as it is not an object with rtol and atol")
        return {}
    stated = {}
    unknown = []
    for written, value in data.items():
        key = written.strip().lower()
        if key in ("rtol", "atol"):
            if value is not None:
                with naming(path):
                    stated[key] = _tolerance(value, key)
        elif key not in _OTHER_JSON_KEYS:
            unknown.append(repr(written))
    if unknown:
        notes.append(f"{path.name}: ignored {shortened(', '.join(unknown))}; it may set rtol and atol")
    return stated


def _read_config(path: Path, notes: list[str]) -> dict[str, Any]:
    stated: dict[str, Any] = {}
    unknown = []
    for number, written in enumerate(read_text(path).split("\n"), 1):
        line = written.partition("#")[0].strip()
        match = _CONFIG_LINE.fullmatch(line)
        if match is None or (key := match[1].lower()) not in _CONFIG_KEYS:
            if line:
                unknown.append(f"line {number} ({shortened(line, 40)!r})")
            continue
        with naming(f"{path}, line {number}"):
            value = _config_value(key, match[2].strip("\"'"))
            if stated.setdefault(_CONFIG_KEYS[key], value) != value:
                raise FormatError(f"{key} is given twice, with different values")
    if unknown:
        notes.append(f"{path.name}: ignored {shortened(', '.join(unknown), 120)}")
    return stated


def _config_value(key: str, text: str) -> float | bool:
    if key != "post_processing":
        return _tolerance(text, key)
    if text.lower() not in _BOOLEANS:
        raise FormatError(f"{key} must be true or false, not {shortened(text)!r}")
    return _BOOLEANS[text.lower()]


def read_mapping(source: FileMapping | StrPath) -> FileMapping:
    """A checked copy of a mapping, or the one in a JSON file."""
    if not isinstance(source, str | os.PathLike):
        return _checked_mapping(source)
    data = read_json(source)
    with naming(source):
        return _checked_mapping(data)


def mapping_text(mapping: FileMapping) -> str:
    """The JSON that `read_mapping` reads."""
    return json.dumps({"format": _MAPPING_FORMAT, **mapping}, indent=2) + "\n"


def _checked_mapping(data: object) -> FileMapping:
    if not isinstance(data, Mapping):
        raise FormatError('a mapping is an object such as {"input_0.pb": "tokens", "output_3.pb": null}')
    mapping = dict(data)
    version = mapping.pop("format", _MAPPING_FORMAT)
    if version != _MAPPING_FORMAT:
        remedy = "; upgrade onnxbind" if isinstance(version, int) and version > _MAPPING_FORMAT else ""
        shown = shortened(repr(version))
        raise FormatError(f"the mapping has format {shown}, and only {_MAPPING_FORMAT} is known{remedy}")
    for file, name in mapping.items():
        if not isinstance(file, str) or not isinstance(name, str | None):
            raise FormatError(f"{file!r} must map to the name of an input or output, or to null")
    return mapping
