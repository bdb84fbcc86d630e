"""Writing a model atomically. Past protobuf's 2 GiB its tensors go into a data file beside it."""

import copy
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import numpy as np
from google.protobuf.message import EncodeError

from onnxbind._protos import GraphProto, ModelProto, TensorProto
from onnxbind._util import MESSAGE_LIMIT, StrPath, field_head, naming
from onnxbind.errors import FormatError
from onnxbind.graphs._reading import ExternalData, external_tensors, is_external
from onnxbind.graphs._stubs import ALIGNMENT, Bytes, Weights, byte_size, header_of, is_stub, put_data, release
from onnxbind.graphs._walk import stored_tensors
from onnxbind.values import Spill, write_message, write_with_external_data

Places = dict[str, TensorProto]
"""For each stub, a tensor whose external data is the place where the stub's data was written."""


def serialize(model: ModelProto) -> bytes | None:
    """The model as one message, or None if it is too large for one."""
    try:
        data = model.SerializeToString()
    except (EncodeError, ValueError):
        return None
    return data if len(data) <= MESSAGE_LIMIT else None


def save_model(
    model: ModelProto, path: StrPath, folder: StrPath | None = None, *, keep: Collection[Path] = ()
) -> None:
    """External data in `folder` is copied, a tensor at a time, to a data file beside `path`.

    The data file of the model that was at `path` is removed, unless it is one to `keep`.
    """
    has_data = folder is not None and external_tensors(model)
    if not has_data and (data := serialize(model)) is not None:
        write_message(path, [data], keep)
        return
    files = ExternalData(folder)

    def data_of(tensor: TensorProto) -> Bytes | None:
        if not is_external(tensor):
            return np.frombuffer(tensor.raw_data, np.uint8)
        return None if folder is None else files.view(tensor)

    _write_apart(model, path, data_of, keep)


def write_model(model: ModelProto, weights: Weights, path: StrPath, *, aligned: bool = False) -> Places:
    """Write a model of stubs as an ordinary file, one piece of data at a time.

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
        stubs = {tensor.name for tensor in model.graph.initializer if is_stub(tensor)}
        written = _write_apart(model, path, lambda tensor: weights.data(tensor) if is_stub(tensor) else None)
        return {tensor.name: tensor for tensor in written.graph.initializer if tensor.name in stubs}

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
        while aligned and is_stub(tensor) and (position + len(prefix)) % ALIGNMENT:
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


def _write_apart(
    model: ModelProto,
    path: StrPath,
    data_of: Callable[[TensorProto], Bytes | None],
    keep: Collection[Path] = (),
) -> ModelProto:
    """Write a copy of `model`, and give that. A tensor for which `data_of` gives None stays as it is."""
    result = copy.deepcopy(model)

    def encode(spill: Spill) -> list[bytes | memoryview]:
        for tensor in stored_tensors(result):
            data = data_of(tensor)
            if data is None:
                continue
            whereabouts = spill(data.data)
            release(data)
            if whereabouts is not None:
                tensor.ClearField("raw_data")
                tensor.ClearField("external_data")
                tensor.MergeFromString(whereabouts)
            elif is_external(tensor):  # It is too small to lie outside.
                put_data(tensor, data)
        message = serialize(result)
        if message is None:
            raise FormatError("even without its raw tensor data, the model is past protobuf's 2 GiB")
        return [message]

    with naming(path):
        write_with_external_data(path, encode, keep)
    return result
