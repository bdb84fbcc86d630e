"""Values, and their ways between Python, protobuf, JSON and the runtime.

Names are loaded on first use, so a program pays only for the codecs that it calls.
"""

import lazy_loader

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
    "pack_inputs",
    "sample",
    "save",
    "to_json",
    "to_ort",
    "to_proto",
    "unpack_outputs",
    "validate",
]

__getattr__, _, _ = lazy_loader.attach_stub(__name__, __file__)
__dir__ = __all__.copy
