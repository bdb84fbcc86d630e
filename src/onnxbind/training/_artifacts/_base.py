"""The base: the large frozen weights of a run, which its two graphs share and its checkpoints leave out."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper

from onnxbind.graphs import Weights, is_packed, is_stub, remove_named


def digest_of(model: ModelProto, weights: Weights) -> str:
    """A digest of the types, shapes and elements of the model's stubs."""
    digest = hashlib.sha256()
    for tensor in filter(is_stub, model.graph.initializer):
        digest.update(f"{tensor.data_type} {list(tensor.dims)}".encode())
        for piece in weights.pieces(tensor):
            digest.update(piece)
    return digest.hexdigest()


def share_base(model: ModelProto, base: Mapping[str, TensorProto]) -> None:
    """Put the tensors of `base` in the place of their namesakes, whose data is not in `model` itself."""
    for tensor in model.graph.initializer:
        found = base.get(tensor.name)
        if found is None or not tensor.external_data:
            continue
        if (found.data_type, found.dims) == (tensor.data_type, tensor.dims):
            tensor.CopyFrom(found)


def as_inputs(model: ModelProto, weights: Weights) -> dict[str, NDArray[Any]]:
    """Make inputs of the stubs, so that a runtime can neither copy nor fold them. Gives their arrays.

    Packed elements, such as int4, can be no array, so those stay in the graph.
    """
    graph = model.graph
    stubs = [tensor for tensor in graph.initializer if is_stub(tensor) and not is_packed(tensor)]
    arrays = {stub.name: np.require(weights.array(stub), requirements="A") for stub in stubs}
    graph.input.extend(helper.make_tensor_value_info(stub.name, stub.data_type, stub.dims) for stub in stubs)
    remove_named(graph.initializer, arrays)
    remove_named(graph.value_info, arrays)
    weights.fill(model)
    return arrays
