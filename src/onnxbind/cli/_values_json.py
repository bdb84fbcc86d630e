"""Values as the JSON that commands print."""

from typing import Any

from onnxbind.typeinfo import TypeInfo
from onnxbind.values import to_json


def printed_json(value: Any, info: TypeInfo | None) -> Any:
    """As `to_json`, also for empty containers of no declared type: they have a JSON form all the same."""
    if info is None and isinstance(value, list):
        return [printed_json(item, None) for item in value]
    if info is None and isinstance(value, dict):
        return {str(key): printed_json(item, None) for key, item in value.items()}
    return to_json(value, info)
