"""Reading a model's graph, and leaving its large initializers where they are."""

import functools
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto

from onnxbind._util import DELIMITED, Source, data_folder, field_head, naming, open_source, parse_message
from onnxbind.errors import FormatError
from onnxbind.graphs._extract import without_graph
from onnxbind.graphs._files import ModelSource, external_bytes, external_tensors, load_model
from onnxbind.graphs._stubs import (
    Bytes,
    Weights,
    byte_size,
    header_of,
    is_large,
    is_stub,
)
from onnxbind.values import Payloads, from_proto, to_proto

_GRAPH, _NODE = ModelProto.GRAPH_FIELD_NUMBER, GraphProto.NODE_FIELD_NUMBER
_INITIALIZER, _RAW_DATA = GraphProto.INITIALIZER_FIELD_NUMBER, TensorProto.RAW_DATA_FIELD_NUMBER


def read_model(source: ModelSource, weights: Weights) -> ModelProto:
    """A new model whose large initializers are stubs in `weights`. All other tensors hold their data.

    A file is mapped, not read. A `ModelProto` is not changed, and must outlast the use of its weights.
    """
    return _ModelReader(source, weights).read()


class _ModelReader:
    def __init__(self, source: ModelSource, weights: Weights) -> None:
        self._source, self._weights = source, weights
        self._path = Path(source) if isinstance(source, str | os.PathLike) else None
        self._folder = None if self._path is None else data_folder(self._path)
        self._files = Payloads(base_dir=self._folder, views=True)

    def read(self) -> ModelProto:
        parsed = self._parse()
        model = without_graph(parsed)
        model.functions.extend(parsed.functions)
        fields = {field.name: value for field, value in parsed.graph.ListFields()}
        fields.pop("initializer", None)
        model.graph.CopyFrom(GraphProto(**fields))
        model.graph.initializer.extend(map(self._as_stub, parsed.graph.initializer))
        for tensor in external_tensors(model):
            if not is_stub(tensor):
                data = self._external(tensor)
                tensor.CopyFrom(header_of(tensor))
                tensor.raw_data = data.tobytes()
        return model

    def _parse(self) -> ModelProto:
        if isinstance(self._source, bytes):
            return load_model(self._without_large_data(memoryview(self._source)), external_data=False)
        if self._path is None or not self._path.is_file() or not self._path.stat().st_size:
            return load_model(self._source, external_data=False)
        content = np.memmap(self._path, np.uint8, "r").view(np.ndarray).data
        with naming(self._path), open_source(self._path) as file:
            return load_model(self._without_large_data(content, file), external_data=False)

    def _without_large_data(self, content: memoryview, file: Source | None = None) -> bytes:
        """Scanning a `file` leaves the pages of its mapping, `content`, untouched."""
        source = file or Source(content)
        source.refuse_lfs_pointer()
        pieces = []
        try:
            for field in source.fields(0, source.size):
                if (field.number, field.wire_type) == (_GRAPH, DELIMITED):
                    graph = b"".join(self._graph_pieces(source, content, field.payload, field.end))
                    pieces += [field_head(_GRAPH, len(graph)), graph]
                else:
                    pieces.append(bytes(source.read(field.start, field.end)))
        except FormatError:
            raise FormatError("not an ONNX model: it is cut short, damaged or of another kind") from None
        return b"".join(pieces)

    def _graph_pieces(self, source: Source, content: memoryview, start: int, end: int) -> Iterator[bytes]:
        for field in source.fields(start, end, skip=frozenset({_NODE})):
            if (field.number, field.wire_type) != (_INITIALIZER, DELIMITED):
                continue
            raw = [item for item in source.fields(field.payload, field.end) if item.number == _RAW_DATA]
            if len(raw) != 1:
                continue
            before, after = source.read(field.payload, raw[0].start), source.read(raw[0].end, field.end)
            header = parse_message(TensorProto, b"".join([before, after]))
            data = np.frombuffer(content[raw[0].payload : raw[0].end], np.uint8)
            if is_large(header) and len(data) == byte_size(header) and not header.external_data:
                stub = self._weights.stub(header, data.view).SerializeToString()
                yield bytes(source.read(start, field.start))
                yield field_head(_INITIALIZER, len(stub)) + stub
                start = field.end
        yield bytes(source.read(start, end))

    def _as_stub(self, tensor: TensorProto) -> TensorProto:
        if is_stub(tensor) or not is_large(tensor):
            return tensor
        load = self._external if tensor.data_location == TensorProto.EXTERNAL else self._inline
        return self._weights.stub(tensor, functools.partial(load, tensor))

    def _inline(self, tensor: TensorProto) -> Bytes:
        with self._blaming(tensor):
            data = tensor.raw_data
            if len(data) != byte_size(tensor):  # It is in a typed field, or damaged.
                data = to_proto(from_proto(tensor)).raw_data
            return np.frombuffer(data, np.uint8)

    def _external(self, tensor: TensorProto) -> Bytes:
        if self._folder is None or not is_large(tensor):
            with self._naming_file():
                return external_bytes(tensor, self._folder)
        with self._blaming(tensor):  # One mapping for each file, not for each tensor.
            return self._files.external(tensor.external_data, byte_size(tensor))

    def _naming_file(self) -> AbstractContextManager[None]:
        return nullcontext() if self._path is None else naming(self._path)

    @contextmanager
    def _blaming(self, tensor: TensorProto) -> Iterator[None]:
        with self._naming_file(), naming(f"tensor {tensor.name!r}"):
            yield
