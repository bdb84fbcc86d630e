"""Writing the entries of a model's `metadata_props`."""

import json

from onnx import ModelProto

from onnxbind.graphs._edit import replace_all
from onnxbind.typeinfo import METADATA_KEY, Constraints


def remove_metadata(model: ModelProto, key: str) -> None:
    replace_all(model.metadata_props, [entry for entry in model.metadata_props if entry.key != key])


def state_constraints(model: ModelProto, constraints: Constraints) -> None:
    """Make `constraints` the ones that `model` states."""
    remove_metadata(model, METADATA_KEY)
    if constraints:
        model.metadata_props.add(key=METADATA_KEY, value=json.dumps(constraints.to_json()))
