"""Stubs: initializers that have a name, a type and a shape, and whose data is kept apart from the graph.

A model of stubs is small, so it can be copied and given to onnx's tools whatever its weights' size.
"""

import math
import mmap
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from onnxbind import values
from onnxbind._protos import ModelProto, TensorProto
from onnxbind.typeinfo import BY_CODE, ElementType, payload_size, unpack

Bytes: TypeAlias = NDArray[np.uint8]

_LARGEST_IN_GRAPH = 4096  # Bytes. Shapes, axes and other values that inference reads are smaller.
_LOCATION = "#weights"  # onnx's checker takes a location that starts with '#' to be in memory.
_PIECE = 1 << 22
ALIGNMENT = 64  # Bytes. Kernels can read data in place that starts at a multiple of this.


def has_size(tensor: TensorProto) -> bool:
    """Whether the tensor's type and dims tell the length of its raw data."""
    element_type = BY_CODE.get(tensor.data_type)
    return element_type is not None and element_type.bits is not None and min(tensor.dims, default=0) >= 0


def byte_size(tensor: TensorProto) -> int:
    """The length of the tensor's raw data; 0 if it can have none."""
    if not has_size(tensor):
        return 0
    return payload_size(BY_CODE[tensor.data_type], math.prod(tensor.dims))


def is_large(tensor: TensorProto) -> bool:
    return byte_size(tensor) > _LARGEST_IN_GRAPH


def is_packed(tensor: TensorProto) -> bool:
    """Whether elements share bytes, so that no array can be a view of the data."""
    return byte_size(tensor) < math.prod(tensor.dims)


def is_stub(tensor: TensorProto) -> bool:
    return bool(tensor.external_data) and tensor.external_data[0].value == _LOCATION


def header_of(tensor: TensorProto) -> TensorProto:
    """The tensor without its data."""
    header = TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
    header.metadata_props.extend(tensor.metadata_props)
    return header


def put_data(tensor: TensorProto, data: Bytes) -> None:
    """Make a stub or an external tensor hold its `data` itself."""
    tensor.raw_data = data.tobytes()
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    release(data)


def _raw_bytes(array: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def release(array: NDArray[Any]) -> None:
    """If `array` is a view of a mapped file, let go of the pages that were read. It stays usable."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)


def _number(stub: TensorProto) -> int:
    """The stub's place among those of its `Weights`."""
    return int(stub.external_data[1].value)


class Weights:
    """The data of stubs. A stub may be renamed, or copied to another graph, and still finds its data."""

    def __init__(self) -> None:
        self._loaders: list[Callable[[], Bytes]] = []

    def extended(self) -> "Weights":
        """One with the same stubs, to which others can be added for a while."""
        copy = Weights()
        copy._loaders = list(self._loaders)
        return copy

    def detached(self, stubs: Iterable[TensorProto]) -> "Weights":
        """One with a copy of only these stubs' data, which outlasts the files that it came from.

        A mapping shows what is later written to its file, and kills the process if the file gets shorter.
        """
        distinct = {_number(stub): stub for stub in stubs}
        try:
            copies = self._in_a_nameless_file(list(distinct.values()))
        except OSError:  # A device may have no room for temporary files.
            copies = [np.array(self.data(stub)) for stub in distinct.values()]
        result = Weights()
        result._loaders = [np.empty(0, np.uint8).view] * len(self._loaders)
        for number, data in zip(distinct, copies, strict=True):
            result._loaders[number] = data.view
        return result

    def _in_a_nameless_file(self, stubs: list[TensorProto]) -> list[Bytes]:
        """Copies that are mapped, and so need memory only while they are in use."""
        import tempfile

        if not stubs:
            return []
        spans = []
        with tempfile.TemporaryFile() as file:
            for stub in stubs:
                file.write(bytes(-file.tell() % ALIGNMENT))
                start = file.tell()
                file.writelines(self.pieces(stub))
                spans.append(slice(start, file.tell()))
            file.flush()
            whole = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        return [whole[span] for span in spans]

    def stub(self, like: TensorProto, load: Callable[[], Bytes]) -> TensorProto:
        """A stub of that name, type and shape. `load` is called each time that its data is needed."""
        stub = header_of(like)
        stub.data_location = TensorProto.EXTERNAL
        stub.external_data.add(key="location", value=_LOCATION)
        stub.external_data.add(key="offset", value=str(len(self._loaders)))
        self._loaders.append(load)
        return stub

    def tensor(self, name: str, array: NDArray[Any]) -> TensorProto:
        """An initializer that holds `array`: a stub, if it is large."""
        code = ElementType.from_dtype(array.dtype).code
        header = TensorProto(name=name, data_type=code, dims=array.shape)
        if is_large(header) and not is_packed(header):
            return self.stub(header, lambda: _raw_bytes(array))
        return cast("TensorProto", values.to_proto(array, name=name))

    def computed(self, like: TensorProto, compute: Callable[[], NDArray[Any]]) -> TensorProto:
        """An initializer whose array, if it is large, is made only while it is written."""
        if is_large(like):
            return self.stub(like, lambda: _raw_bytes(compute()))
        return self.tensor(like.name, compute())

    def data(self, stub: TensorProto) -> Bytes:
        return self._loaders[_number(stub)]()

    def pieces(self, stub: TensorProto) -> Iterator[memoryview]:
        """The data, in pieces of which only one is resident at a time."""
        data = self.data(stub)
        for start in range(0, len(data), _PIECE):
            yield data[start : start + _PIECE].data
            release(data)

    def array(self, tensor: TensorProto) -> NDArray[Any]:
        """The elements of a stub or of any other tensor. They may be read-only."""
        if not is_stub(tensor):
            return cast("NDArray[Any]", values.from_proto(tensor))
        element_type = BY_CODE[tensor.data_type]
        if is_packed(tensor):
            return unpack(self.data(tensor), element_type, tuple(tensor.dims))
        return self.data(tensor).view(element_type.dtype).reshape(tensor.dims)

    def fill(self, model: ModelProto) -> None:
        """Put the data of its stubs into `model`."""
        for tensor in filter(is_stub, model.graph.initializer):
            put_data(tensor, self.data(tensor))
