"""Moving a model to another opset without changing what it computes."""

from onnxbind.graphs.opsets._convert import combined_opsets as combined_opsets
from onnxbind.graphs.opsets._convert import default_opset as default_opset
from onnxbind.graphs.opsets._convert import from_oldest_opsets as from_oldest_opsets
from onnxbind.graphs.opsets._convert import lower_opset as lower_opset
from onnxbind.graphs.opsets._convert import raise_opset as raise_opset
from onnxbind.graphs.opsets._convert import set_opsets as set_opsets
from onnxbind.graphs.opsets._convert import value_types as value_types
from onnxbind.graphs.opsets._restate import restated_at as restated_at
from onnxbind.graphs.opsets._upgrades import OLDEST as OLDEST
from onnxbind.graphs.opsets._upgrades import upgrade_node as upgrade_node
