"""Writing a model of stubs as an ordinary file, one piece of data at a time."""

import copy
from collections.abc import Iterator
from pathlib import Path

from onnx import GraphProto, ModelProto, TensorProto

from onnxbind._util import MESSAGE_LIMIT, StrPath, field_head, naming
from onnxbind.graphs._stubs import Weights, byte_size, header_of, is_stub, release
from onnxbind.values import Spill, write_message, write_with_external_data

_ALIGNMENT = 64

Places = dict[str, TensorProto]
"""For each stub, a tensor whose external data is the place where the stub's data was written."""


def write_model(model: ModelProto, weights: Weights, path: StrPath, *, aligned: bool = False) -> Places:
    """Write atomically. Past protobuf's 2 GiB the stubs' data goes into a file beside the model's.

    With `aligned`, spaces in each tensor's doc string bring its data to where kernels can read it in place.
    """
    bare = copy.deepcopy(model)
    del bare.graph.initializer[:]
    graph = bare.graph.SerializeToString()
    bare.ClearField("graph")
    front = bare.SerializeToString()

    # The graph's length stands before it, and the padding depends on how many bytes that number takes.
    length = len(graph) + sum(map(byte_size, model.graph.initializer))
    head = b""
    while len(head) < len(field_head(ModelProto.GRAPH_FIELD_NUMBER, length)):
        head = field_head(ModelProto.GRAPH_FIELD_NUMBER, length)
        start = len(front) + len(head) + len(graph)
        layout = list(_lay_out(model, start, aligned))
        end = start + sum(len(prefix) + _stub_size(tensor) for tensor, prefix, _ in layout)
        length = end - len(front) - len(head)
    if end > MESSAGE_LIMIT:
        return _write_apart(model, weights, path)

    def chunks() -> Iterator[bytes | memoryview]:
        yield front + field_head(ModelProto.GRAPH_FIELD_NUMBER, length) + graph
        for tensor, prefix, _ in layout:
            yield prefix
            if is_stub(tensor):
                yield from weights.pieces(tensor)

    write_message(path, chunks())
    return {tensor.name: _place(tensor, Path(path).name, at) for tensor, _, at in layout if is_stub(tensor)}


def _stub_size(tensor: TensorProto) -> int:
    return byte_size(tensor) if is_stub(tensor) else 0


def _lay_out(model: ModelProto, position: int, aligned: bool) -> Iterator[tuple[TensorProto, bytes, int]]:
    """Each initializer, all its bytes but a stub's data, and the position at which that data starts."""
    for tensor in model.graph.initializer:
        prefix = _prefix(tensor, 0)
        padding = 0
        while aligned and is_stub(tensor) and (position + len(prefix)) % _ALIGNMENT:
            padding += 1
            prefix = _prefix(tensor, padding)
        position += len(prefix)
        yield tensor, prefix, position
        position += _stub_size(tensor)


def _prefix(tensor: TensorProto, padding: int) -> bytes:
    if is_stub(tensor):
        header = header_of(tensor)
        if padding:
            header.doc_string = " " * padding
        fields = header.SerializeToString() + field_head(TensorProto.RAW_DATA_FIELD_NUMBER, byte_size(tensor))
    else:
        fields = tensor.SerializeToString()
    return field_head(GraphProto.INITIALIZER_FIELD_NUMBER, len(fields) + _stub_size(tensor)) + fields


def _place(tensor: TensorProto, location: str, offset: int) -> TensorProto:
    place = header_of(tensor)
    place.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", byte_size(tensor))):
        place.external_data.add(key=key, value=str(value))
    return place


def _write_apart(model: ModelProto, weights: Weights, path: StrPath) -> Places:
    places = {}

    def encode(spill: Spill) -> list[bytes | memoryview]:
        result = copy.deepcopy(model)
        for tensor in filter(is_stub, result.graph.initializer):
            data = weights.data(tensor)
            tensor.CopyFrom(header_of(tensor))
            tensor.MergeFromString(spill(data.data) or b"")
            release(data)
            places[tensor.name] = tensor
        return [result.SerializeToString()]

    with naming(path):
        write_with_external_data(path, encode)
    return places
