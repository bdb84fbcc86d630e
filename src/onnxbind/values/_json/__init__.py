"""Values as JSON, and the JSON Schemas of that form."""

from onnxbind.values._json._codec import (
    Types,
    check_json_feeds,
    check_read_feeds,
    from_json,
    read_shape,
    shaped,
    to_json,
)
from onnxbind.values._json._items import from_items, to_items
from onnxbind.values._json._schema import json_schema, schema_within

__all__ = [
    "Types",
    "check_json_feeds",
    "check_read_feeds",
    "from_items",
    "from_json",
    "json_schema",
    "read_shape",
    "schema_within",
    "shaped",
    "to_items",
    "to_json",
]
