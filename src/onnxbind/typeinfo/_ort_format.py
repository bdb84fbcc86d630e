"""The inputs, outputs and metadata of a model in onnxruntime's `.ort` format, which is a flatbuffer."""

import struct

from flatbuffers import number_types
from flatbuffers.table import Table

from onnxbind import limits
from onnxbind._protos import ModelProto, TypeProto
from onnxbind._util import Buffer
from onnxbind.errors import FormatError

# The numbers of the fields, from onnxruntime's `ort.fbs`.
_MODEL = 1
_IR_VERSION, _OPSETS, _PRODUCER, _PRODUCER_VERSION, _GRAPH, _PROPERTIES = 0, 1, 2, 3, 7, 9
_INITIALIZERS, _VALUES, _INPUTS, _OUTPUTS = 0, 1, 5, 6
_TENSOR, _SEQUENCE, _MAP = 1, 2, 3
_SIZE, _NAME = 1, 2


class _Record:
    """A flatbuffer table, read by field number."""

    def __init__(self, data: Buffer, position: int) -> None:
        self._table = Table(data, position)

    def _offset(self, field: int) -> int:
        return int(self._table.Offset(4 + 2 * field))

    def number(self, field: int, flags: object) -> int:
        offset = self._offset(field)
        return int(self._table.Get(flags, self._table.Pos + offset)) if offset else 0

    def text(self, field: int) -> str:
        offset = self._offset(field)
        return self._text_at(self._table.Pos + offset) if offset else ""

    def child(self, field: int) -> "_Record | None":
        offset = self._offset(field)
        return self._record_at(self._table.Pos + offset) if offset else None

    def children(self, field: int) -> list["_Record"]:
        return [self._record_at(place) for place in self._places(field)]

    def texts(self, field: int) -> list[str]:
        return [self._text_at(place) for place in self._places(field)]

    def _places(self, field: int) -> range:
        offset = self._offset(field)
        if not offset:
            return range(0)
        start = self._table.Vector(offset)
        return range(start, start + 4 * self._table.VectorLen(offset), 4)

    def _record_at(self, place: int) -> "_Record":
        return _Record(self._table.Bytes, self._table.Indirect(place))

    def _text_at(self, place: int) -> str:
        return bytes(self._table.String(place)).decode(errors="replace")


def read_ort_outline(data: Buffer) -> ModelProto:
    try:
        return _outline(_Record(data, struct.unpack_from("<I", data)[0]))
    except (struct.error, TypeError, IndexError, OverflowError, KeyError):
        raise FormatError("it starts as a model in the .ort format, but is cut short or damaged") from None


def _outline(root: _Record) -> ModelProto:
    stored = root.child(_MODEL)
    graph = stored.child(_GRAPH) if stored else None
    if stored is None or graph is None:
        raise FormatError("this .ort file has no graph")
    model = ModelProto(
        ir_version=stored.number(_IR_VERSION, number_types.Int64Flags),
        producer_name=stored.text(_PRODUCER),
        producer_version=stored.text(_PRODUCER_VERSION),
    )
    for opset in stored.children(_OPSETS):
        model.opset_import.add(domain=opset.text(0), version=opset.number(1, number_types.Int64Flags))
    for entry in stored.children(_PROPERTIES):
        model.metadata_props.add(key=entry.text(0), value=entry.text(1))
    for tensor in graph.children(_INITIALIZERS):
        model.graph.initializer.add(name=tensor.text(0))
    values = {value.text(0): value for value in graph.children(_VALUES)}
    for field, declared in ((_INPUTS, model.graph.input), (_OUTPUTS, model.graph.output)):
        for name in graph.texts(field):
            _read_type(values[name].child(2), declared.add(name=name).type, depth=0)
    return model


def _read_type(stored: _Record | None, result: TypeProto, depth: int) -> None:
    limits.check("depth", depth, "the nesting of a type")
    detail = stored.child(2) if stored else None
    if stored is None or detail is None:
        return
    result.denotation = stored.text(0)
    kind = stored.number(1, number_types.Uint8Flags)
    if kind == _SEQUENCE:
        _read_type(detail.child(0), result.sequence_type.elem_type, depth + 1)
    elif kind == _MAP:
        result.map_type.key_type = detail.number(0, number_types.Int32Flags)
        _read_type(detail.child(1), result.map_type.value_type, depth + 1)
    elif kind == _TENSOR:
        result.tensor_type.elem_type = detail.number(0, number_types.Int32Flags)
        _read_shape(detail.child(1), result.tensor_type)


def _read_shape(shape: _Record | None, tensor: TypeProto.Tensor) -> None:
    if shape is None:
        return
    tensor.shape.SetInParent()
    for stored in shape.children(0):
        dim, value = tensor.shape.dim.add(), stored.child(0)
        dim.denotation = stored.text(1)
        kind = value.number(0, number_types.Int8Flags) if value else 0
        if value and kind == _SIZE:
            dim.dim_value = value.number(1, number_types.Int64Flags)
        elif value and kind == _NAME:
            dim.dim_param = value.text(2)
