"""Reading a known-failures file of either kind: our TOML, or onnxruntime's JSONC."""

import os
from collections.abc import Collection

from onnxbind._util import StrPath, naming, read_text
from onnxbind.conformance._known._jsonc import parse_jsonc
from onnxbind.conformance._known._rules import Rules
from onnxbind.conformance._known._toml import parse_toml


def is_jsonc(path: StrPath) -> bool:
    return os.fspath(path).lower().endswith((".jsonc", ".json"))


def read_rules(path: StrPath, providers: Collection[str] = ()) -> Rules:
    text = read_text(path)
    with naming(path):
        if is_jsonc(path):
            return parse_jsonc(text, providers)
        return parse_toml(text)
