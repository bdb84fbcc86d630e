"""Reading a node's attributes."""

from typing import Any

from onnx import NodeProto, helper


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(item) for item in node.attribute if item.name == name), default)
