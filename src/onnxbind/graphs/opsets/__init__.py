"""Moving a model to another opset without changing what it computes."""

from onnxbind.graphs.opsets._convert import (
    combined_opsets,
    default_opset,
    from_oldest_opsets,
    lower_opset,
    raise_opset,
    set_opsets,
)
from onnxbind.graphs.opsets._restate import restated_at
from onnxbind.graphs.opsets._upgrades import upgrade_node

__all__ = [
    "combined_opsets",
    "default_opset",
    "from_oldest_opsets",
    "lower_opset",
    "raise_opset",
    "restated_at",
    "set_opsets",
    "upgrade_node",
]
