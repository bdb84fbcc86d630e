"""Reading a known-failures file of either kind: our TOML, or onnxruntime's JSONC."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from onnxbind._util import StrPath, naming, read_text
from onnxbind.conformance._known._jsonc import parse_jsonc
from onnxbind.conformance._known._rules import KnownFailures, Rules
from onnxbind.conformance._known._toml import parse_toml
from onnxbind.conformance._selection import texts
from onnxbind.errors import Problem, ValidationError

if TYPE_CHECKING:
    from onnxbind.conformance._known._update import KnownFailuresEditor


def open_known_failures(
    paths: StrPath | Iterable[StrPath], providers: Collection[str], *, update: bool
) -> tuple[KnownFailures, "KnownFailuresEditor | None"]:
    """The rules of the files. With `update`, also an editor of the first TOML file, which need not exist."""
    files = texts(paths)
    if not update:
        return KnownFailures(read_rules(file, providers) for file in files), None
    from onnxbind.conformance._known._update import KnownFailuresEditor

    target = next((file for file in files if not _is_jsonc(file)), None)
    if target is None:
        note = "--update-known-failures needs --known-failures with one"
        raise ValidationError(Problem("known failures", "a TOML file", "none", note))
    editor = KnownFailuresEditor(Path(target))
    rules = (editor.rules if file == target else read_rules(file, providers) for file in files)
    return KnownFailures(rules), editor


def _is_jsonc(path: StrPath) -> bool:
    return os.fspath(path).lower().endswith((".jsonc", ".json"))


def read_rules(path: StrPath, providers: Collection[str] = ()) -> Rules:
    text = read_text(path)
    with naming(path):
        if _is_jsonc(path):
            return parse_jsonc(text, providers)
        return parse_toml(text)
