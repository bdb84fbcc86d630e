"""Values as protobuf messages, bytes and files."""

from onnxbind.values._proto._decode import from_proto
from onnxbind.values._proto._encode import (
    Spill,
    checked_array,
    checked_keys,
    encoded_strings,
    raw_data,
    refuse,
)
from onnxbind.values._proto._io import (
    dumps,
    load,
    load_guessing,
    loads,
    save,
    stored_name,
    to_proto,
    write_message,
    write_with_external_data,
)
from onnxbind.values._proto._packing import is_packed, pack, payload_size, unpack
from onnxbind.values._proto._payloads import MissingExternalData, Payloads
from onnxbind.values._proto._tensor_reader import array_from_bytes, string_array, text_or_bytes

__all__ = [
    "MissingExternalData",
    "Payloads",
    "Spill",
    "array_from_bytes",
    "checked_array",
    "checked_keys",
    "dumps",
    "encoded_strings",
    "from_proto",
    "is_packed",
    "load",
    "load_guessing",
    "loads",
    "pack",
    "payload_size",
    "raw_data",
    "refuse",
    "save",
    "stored_name",
    "string_array",
    "text_or_bytes",
    "to_proto",
    "unpack",
    "write_message",
    "write_with_external_data",
]
