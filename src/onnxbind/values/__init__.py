"""Values, and their ways between Python, protobuf, JSON and the runtime.

Names are loaded on first use, so a program pays only for the codecs that it calls.
"""

from typing import TYPE_CHECKING

from onnxbind._lazy import lazy_exports

if TYPE_CHECKING:
    from onnxbind.values._clone import clone
    from onnxbind.values._coerce import coerce
    from onnxbind.values._compare import Mismatch, compare
    from onnxbind.values._decode import from_proto
    from onnxbind.values._infer import infer
    from onnxbind.values._io import dumps, load, loads, save, to_proto
    from onnxbind.values._json import from_json, to_json
    from onnxbind.values._json_schema import json_schema
    from onnxbind.values._named import NamedValues
    from onnxbind.values._ort import from_ort, to_ort
    from onnxbind.values._sample import sample
    from onnxbind.values._sparse import SparseTensor
    from onnxbind.values._tables import feeds_from_table
    from onnxbind.values._validate import validate

__all__ = [
    "Mismatch",
    "NamedValues",
    "SparseTensor",
    "clone",
    "coerce",
    "compare",
    "dumps",
    "feeds_from_table",
    "from_json",
    "from_ort",
    "from_proto",
    "infer",
    "json_schema",
    "load",
    "loads",
    "sample",
    "save",
    "to_json",
    "to_ort",
    "to_proto",
    "validate",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        globals(),
        {
            "_clone": ["clone"],
            "_coerce": ["coerce"],
            "_compare": ["Mismatch", "compare"],
            "_decode": ["from_proto"],
            "_infer": ["infer"],
            "_io": ["dumps", "load", "loads", "save", "to_proto"],
            "_json": ["from_json", "to_json"],
            "_json_schema": ["json_schema"],
            "_named": ["NamedValues"],
            "_ort": ["from_ort", "to_ort"],
            "_sample": ["sample"],
            "_sparse": ["SparseTensor"],
            "_tables": ["feeds_from_table"],
            "_validate": ["validate"],
        },
        submodules=["open_inference"],
    )
