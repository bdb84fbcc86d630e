"""Reading and writing model files, with their external data."""

import math
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError, EncodeError
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto

from onnxbind._util import MESSAGE_LIMIT, Source, StrPath, data_folder, naming, read_whole
from onnxbind.errors import FormatError
from onnxbind.graphs._text_fields import escape_bad_text, has_bad_text
from onnxbind.graphs._walk import stored_tensors
from onnxbind.typeinfo import BY_CODE
from onnxbind.values import (
    Payloads,
    Spill,
    is_packed,
    payload_size,
    unpack,
    write_message,
    write_with_external_data,
)

ModelSource: TypeAlias = StrPath | bytes | bytearray | memoryview | ModelProto


def load_model(source: ModelSource, *, external_data: bool) -> ModelProto:
    """The model in a file, in bytes, or in a message, which is returned itself and must not be changed.

    With `external_data`, tensors kept in other files are read into the model. Those files must be in
    the model's folder, so a model that has them must be given by its path.
    """
    if isinstance(source, str | os.PathLike):
        return read_whole(source, partial(_load_file, source, external_data))
    if isinstance(source, bytes | bytearray | memoryview):
        source = _parse(bytes(source))
    elif not isinstance(source, ModelProto):
        raise TypeError(f"a model is a path, bytes or a ModelProto, not {type(source).__name__}")
    elif not source.HasField("graph"):
        raise FormatError("not an ONNX model: it has no graph")
    elif has_bad_text(source):
        source = _parse(source.SerializeToString())
    if external_data:
        read_external_data(source, None)
    return source


def _load_file(path: StrPath, external_data: bool) -> ModelProto:
    with naming(path):
        model = _parse(Path(path).read_bytes())
        if external_data:
            read_external_data(model, data_folder(path))
    return model


def _parse(data: bytes) -> ModelProto:
    Source(data).refuse_other_formats()
    try:
        model = ModelProto.FromString(data)
    except DecodeError:
        raise FormatError("not an ONNX model: it is cut short, damaged or of another kind") from None
    if not model.HasField("graph"):
        raise FormatError(f"not an ONNX model: it {'has no graph' if data else 'is empty'}")
    escape_bad_text(model)
    return model


def external_tensors(model: ModelProto) -> list[TensorProto]:
    """The tensors of `model` whose data is in another file."""
    return [tensor for tensor in stored_tensors(model) if tensor.data_location == TensorProto.EXTERNAL]


def read_external_data(model: ModelProto, folder: StrPath | None) -> None:
    """Move the data of each external tensor from its file in `folder` into `model`."""
    read_into_tensors(external_tensors(model), folder)


def read_into_tensors(tensors: Iterable[TensorProto], folder: StrPath | None) -> None:
    """Move the data of each of these external tensors from its file in `folder` into the tensor."""
    for tensor in tensors:
        tensor.raw_data = external_bytes(tensor, folder).tobytes()
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def external_bytes(tensor: TensorProto, folder: StrPath | None) -> NDArray[np.uint8]:
    """A view of an external tensor's data, whose place and size are checked before any is read."""
    try:
        if folder is None:
            raise FormatError("its data is in a file beside the model's, so give the model by its path")
        element_type = BY_CODE.get(tensor.data_type)
        if element_type is None or element_type.bits is None or any(dim < 0 for dim in tensor.dims):
            raise FormatError("its element type and dims give no size for its external data")
        size = payload_size(element_type, math.prod(tensor.dims))
        return Payloads(base_dir=folder, views=True).external(tensor.external_data, size)
    except FormatError as error:
        raise type(error)(f"tensor {tensor.name!r}: {error}") from None


def external_array(tensor: TensorProto, folder: StrPath | None) -> NDArray[Any]:
    """An external tensor as a read-only array that is mapped from its file. Packed types are copied."""
    data = external_bytes(tensor, folder)
    element_type = BY_CODE[tensor.data_type]
    if is_packed(element_type):
        return unpack(data, element_type, tuple(tensor.dims))
    return data.view(element_type.dtype).reshape(tuple(tensor.dims))


def serialize(model: ModelProto) -> bytes | None:
    """The model as one message, or None if it is too large for one."""
    try:
        data = model.SerializeToString()
    except (EncodeError, ValueError):
        return None
    return data if len(data) <= MESSAGE_LIMIT else None


def save_model(model: ModelProto, path: StrPath, folder: StrPath | None = None) -> None:
    """Write `model` atomically. Past protobuf's 2 GiB its tensors go into a data file beside it.

    So they do if it has external data in `folder`, which is copied a tensor at a time.
    """
    has_data = folder is not None and external_tensors(model)
    if not has_data and (data := serialize(model)) is not None:
        write_message(path, [data])
    else:
        with naming(path):
            write_with_external_data(path, lambda spill: [_without_large_data(model, spill, folder)])


def _without_large_data(model: ModelProto, spill: Spill, folder: StrPath | None) -> bytes:
    result = ModelProto()
    result.CopyFrom(model)
    for tensor in stored_tensors(result):
        is_external = folder is not None and tensor.data_location == TensorProto.EXTERNAL
        whereabouts = spill(external_bytes(tensor, folder).data if is_external else tensor.raw_data)
        if whereabouts is not None:
            tensor.ClearField("raw_data")
            tensor.ClearField("external_data")
            tensor.MergeFromString(whereabouts)
        elif is_external:
            read_into_tensors([tensor], folder)
    if (data := serialize(result)) is None:
        raise FormatError("even without its raw tensor data, the model is past protobuf's 2 GiB")
    return data
