"""The one reader of models: from a path, from bytes, or from a `ModelProto`.

A model's weights can be had in three ways. `load_model` reads those of other files into the model, or leaves
them there. `map_model` reads no large weight at all, and gives stubs that know where their data lies.

External data must lie in the model's folder, so a model that has any must be given by its path. An error
names the model's file, if there is one, and is worded alike however the model is read.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from onnxbind import values
from onnxbind._protos import GraphProto, ModelProto, TensorProto
from onnxbind._util import (
    DELIMITED,
    Source,
    StrPath,
    data_folder,
    field_head,
    naming,
    open_source,
    parse_message,
    read_whole,
)
from onnxbind.errors import FormatError
from onnxbind.graphs._extract import without_graph
from onnxbind.graphs._stubs import Bytes, Weights, byte_size, has_size, is_large, is_stub, put_data
from onnxbind.graphs._walk import stored_tensors
from onnxbind.typeinfo import (
    MissingExternalData,
    Payloads,
    may_have_external_data,
    parse_model,
    read_without_weights,
)

ModelSource: TypeAlias = StrPath | bytes | bytearray | memoryview | ModelProto

_MessageT = TypeVar("_MessageT", bound=Message)


def load_model(source: ModelSource, *, external_data: bool) -> ModelProto:
    """The model in `source`. A `ModelProto` is returned itself, and must not be changed.

    With `external_data`, the tensors that are kept in other files are read into the model.
    """

    def read() -> ModelProto:
        with naming_file(source):
            model = _parsed(source)
            if external_data:
                read_external_data(model, _folder_of(source))
        return model

    if isinstance(source, str | os.PathLike):
        return read_whole(source, read)
    return read()


def map_model(source: ModelSource, weights: Weights) -> ModelProto:
    """A new model whose large initializers are stubs in `weights`. All other tensors hold their data.

    A file is mapped, not read. A `ModelProto` is not changed, and must outlast the use of its weights.
    """
    source = rereadable(source)
    files = ExternalData(_folder_of(source))

    def data_of(tensor: TensorProto) -> Bytes:
        with naming_file(source):
            return files.view(tensor) if is_external(tensor) else _inline_data(tensor)

    with naming_file(source):
        parsed = _parsed_with_stubs(source, weights)
    model = without_graph(parsed)
    model.functions.extend(parsed.functions)
    fields = {field.name: value for field, value in parsed.graph.ListFields() if field.name != "initializer"}
    model.graph.CopyFrom(GraphProto(**fields))
    for tensor in parsed.graph.initializer:
        if is_large(tensor) and not is_stub(tensor):
            tensor = weights.stub(tensor, partial(data_of, tensor))
        model.graph.initializer.append(tensor)
    for tensor in external_tensors(model):
        if not is_stub(tensor):
            put_data(tensor, data_of(tensor))
    return model


def rereadable(source: ModelSource) -> ModelSource:
    """`source`, or its content if it is a pipe, which can be read only once."""
    if not isinstance(source, str | os.PathLike) or Path(source).is_file():
        return source
    content = Path(source).read_bytes()
    if not Source(content).is_ort_format():
        with naming(source):  # Later errors could not name it.
            _parsed(content)
    return content


def checked_source(source: ModelSource) -> ModelSource:
    """`rereadable(source)`, for a job that would meet faulty external data only late, or in a worker."""
    source = rereadable(source)
    if isinstance(source, str | os.PathLike):
        external_files(source)
    return source


def naming_file(source: ModelSource) -> AbstractContextManager[None]:
    return naming(source) if isinstance(source, str | os.PathLike) else nullcontext()


def _folder_of(source: ModelSource) -> StrPath | None:
    return data_folder(source) if isinstance(source, str | os.PathLike) else None


def _parsed(source: ModelSource) -> ModelProto:
    if isinstance(source, ModelProto):
        if source.HasField("graph") and not _has_bad_text(source):
            return source
        content = source.SerializeToString()
    elif isinstance(source, str | os.PathLike):
        content = Path(source).read_bytes()
    elif isinstance(source, bytes | bytearray | memoryview):
        content = bytes(source)
    else:
        raise TypeError(f"a model is a path, bytes or a ModelProto, not {type(source).__name__}")
    return escape_bad_text(parse_model(Source(content), lambda: content))


def _parsed_with_stubs(source: ModelSource, weights: Weights) -> ModelProto:
    """A file is scanned by reading, which leaves the pages of its mapping untouched."""

    def parse(scanned: Source, content: memoryview) -> ModelProto:
        return escape_bad_text(
            parse_model(scanned, lambda: b"".join(_model_pieces(scanned, content, weights)))
        )

    if isinstance(source, bytes):
        return parse(Source(source), memoryview(source))
    if isinstance(source, str | os.PathLike) and Path(source).stat().st_size:
        with open_source(source) as file:
            return parse(file, np.memmap(source, np.uint8, "r").view(np.ndarray).data)
    return _parsed(source)


def _model_pieces(source: Source, content: memoryview, weights: Weights) -> Iterator[bytes]:
    """The serialized model, with a stub in the place of each initializer that holds large raw data."""
    for field in source.fields(0, source.size):
        if (field.number, field.wire_type) == (ModelProto.GRAPH_FIELD_NUMBER, DELIMITED):
            graph = b"".join(_graph_pieces(source, content, weights, field.payload, field.end))
            yield field_head(field.number, len(graph)) + graph
        else:
            yield bytes(source.read(field.start, field.end))


def _graph_pieces(
    source: Source, content: memoryview, weights: Weights, start: int, end: int
) -> Iterator[bytes]:
    for field in source.fields(start, end, skip=frozenset({GraphProto.NODE_FIELD_NUMBER})):
        if (field.number, field.wire_type) != (GraphProto.INITIALIZER_FIELD_NUMBER, DELIMITED):
            continue
        inner = source.fields(field.payload, field.end)
        raw = [item for item in inner if item.number == TensorProto.RAW_DATA_FIELD_NUMBER]
        if len(raw) != 1:
            continue
        around = [source.read(field.payload, raw[0].start), source.read(raw[0].end, field.end)]
        header = escape_bad_text(parse_message(TensorProto, b"".join(around)))
        data = np.frombuffer(content[raw[0].payload : raw[0].end], np.uint8)
        if is_large(header) and len(data) == byte_size(header) and not header.external_data:
            stub = weights.stub(header, data.view).SerializeToString()
            yield bytes(source.read(start, field.start))
            yield field_head(field.number, len(stub)) + stub
            start = field.end
    yield bytes(source.read(start, end))


def _inline_data(tensor: TensorProto) -> Bytes:
    data = tensor.raw_data
    if len(data) != byte_size(tensor):  # It is in a typed field, or damaged.
        with naming(f"tensor {tensor.name!r}"):
            data = values.to_proto(values.from_proto(tensor)).raw_data
    return np.frombuffer(data, np.uint8)


class ExternalData:
    """The files in `folder` that hold the data of a model's external tensors. Each is mapped once."""

    def __init__(self, folder: StrPath | None) -> None:
        self._folder = folder
        self._files = Payloads(base_dir=folder, views=True)

    def view(self, tensor: TensorProto) -> Bytes:
        """The tensor's data, whose place and size are checked before any is read."""
        with naming(f"tensor {tensor.name!r}"):
            if self._folder is None:
                raise FormatError("its data is in a file beside the model's, so give the model by its path")
            if not has_size(tensor):
                raise FormatError("its element type and dims give no size for its external data")
            return self._files.external(tensor.external_data, byte_size(tensor))


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def external_tensors(model: ModelProto) -> list[TensorProto]:
    """The tensors of `model` whose data is in another file."""
    return list(filter(is_external, stored_tensors(model)))


def read_external_data(model: ModelProto, folder: StrPath | None) -> None:
    """Move the data of each external tensor from its file in `folder` into `model`."""
    files = ExternalData(folder)
    for tensor in external_tensors(model):
        put_data(tensor, files.view(tensor))


def external_files(
    source: StrPath | bytes | Source,
    folder: StrPath | None = None,
    on_missing: Callable[[FormatError], None] | None = None,
    name: StrPath | None = None,
) -> dict[str, Path]:
    """The files of a model's external data, by their locations. Each tensor's data must be in its file.

    `folder` is by default the model's own. `on_missing` is given the error of a file that is not there, or
    that cannot be looked for, in place of raising it. `name` is the file that bytes were read from.
    """
    if isinstance(source, str | os.PathLike):
        with open_source(source) as opened:
            return external_files(opened, folder or data_folder(source), on_missing, name or source)
    if isinstance(source, bytes):
        source = Source(source)
    if not may_have_external_data(source):
        return {}
    named = nullcontext if name is None else partial(naming, name)
    files = ExternalData(folder)
    found = {}
    with named():
        model = escape_bad_text(read_without_weights(source))
    for tensor in external_tensors(model):
        try:
            with named():
                files.view(tensor)
        except FormatError as error:
            if on_missing is None or not (folder is None or isinstance(error, MissingExternalData)):
                raise
            on_missing(error)
            continue
        location = {entry.key: entry.value for entry in tensor.external_data}["location"]
        found[os.path.normpath(location)] = Path(folder or "", location)
    return found


def files_of(model: Path) -> list[Path]:
    """A model's file and its data files, none of which a command may overwrite."""
    if not model.is_file():
        return [model]
    try:
        return [model, *external_files(model).values()]
    except FormatError:  # It is a signature, or its damage is reported where it is read.
        return [model]


def _has_bad_text(model: ModelProto) -> bool:
    """Whether any name or other text in `model` is not UTF-8."""
    return next(_bad_fields(model), None) is not None


def escape_bad_text(whole: _MessageT) -> _MessageT:
    r"""Spell each byte that is not UTF-8 as `\xNN`, in place. A name is spelt alike wherever it stands."""
    for message, name in list(_bad_fields(whole)):
        value = getattr(message, name)
        if isinstance(value, bytes):
            setattr(message, name, _escaped(value))
        else:
            value[:] = [_escaped(item) for item in value]
    return whole


def _escaped(text: str | bytes) -> str:
    return text.decode(errors="backslashreplace") if isinstance(text, bytes) else text


def _bad_fields(whole: Message) -> Iterator[tuple[Message, str]]:
    # `ListFields` would copy every tensor's bytes.
    pending = [whole]
    while pending:
        message = pending.pop()
        texts, text_lists, children, child_lists = _fields(message.DESCRIPTOR)
        for name in texts:
            if type(getattr(message, name)) is bytes:
                yield message, name
        for name in text_lists:
            if bytes in map(type, getattr(message, name)[:]):
                yield message, name
        for name in children:
            if message.HasField(name):
                pending.append(getattr(message, name))
        for name in child_lists:
            pending += getattr(message, name)[:]


@cache
def _fields(descriptor: Any) -> tuple[list[str], ...]:
    """The names of a message's single and repeated strings, then of its single and repeated messages."""
    fields = descriptor.fields
    return tuple(
        [field.name for field in fields if field.type == kind and field.has_presence == is_single]
        for kind in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_MESSAGE)
        for is_single in (True, False)
    )
