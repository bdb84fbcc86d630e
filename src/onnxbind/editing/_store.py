"""Where the weights of a model stay while it is edited.

An edit copies its model many times, and sends the copies to workers. So large weights stay in their files.
"""

import os
import tempfile
from functools import cached_property
from pathlib import Path

from onnx import ModelProto, TensorProto

from onnxbind._util import StrPath, data_folder
from onnxbind.graphs import (
    ModelSource,
    Weights,
    byte_size,
    external_files,
    is_stub,
    load_model,
    map_model,
    read_external_data,
    save_model,
    write_model,
)

_MOST_BYTES_COPIED = 16 << 20


class Store:
    """`model` is that of `source`. It refers to its external data, or has stubs if it is one large file."""

    def __init__(self, source: ModelSource) -> None:
        self._folder: StrPath | None = None
        self._files: list[Path] = []
        self._weights = Weights()
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        if isinstance(source, str | os.PathLike):
            self._files = list(external_files(source).values())
            self._folder = data_folder(source) if self._files else None
        self.model = ModelProto() if self._files else map_model(source, self._weights)
        if sum(map(byte_size, _stubs(self.model))) <= _MOST_BYTES_COPIED:
            self.model = load_model(source, external_data=not self._files)

    def close(self) -> None:
        if self._scratch is not None:
            self._scratch.cleanup()

    def for_workers(self, model: ModelProto) -> tuple[ModelProto, StrPath | None]:
        """A changed copy of the model as a worker can load it, and the folder of its external data."""
        if not _stubs(model):
            return model, self._folder
        folder, places = self._written_stubs
        loadable = ModelProto()
        loadable.CopyFrom(model)
        for stub in _stubs(loadable):
            place = places[_key(stub)]
            del stub.external_data[:]
            stub.external_data.extend(place.external_data)
        return loadable, folder

    def fill(self, model: ModelProto) -> None:
        """Put every weight into a changed copy."""
        self._weights.fill(model)
        read_external_data(model, self._folder)

    def save(self, model: ModelProto, path: StrPath) -> None:
        """Write a changed copy, with a data file of its own if the source had one."""
        if _stubs(model):
            write_model(model, self._weights, path)
        else:
            save_model(model, path, self._folder, keep=self._files)

    @cached_property
    def _written_stubs(self) -> tuple[str, dict[str, TensorProto]]:
        """A runtime maps a weight only where it is aligned, which it need not be in the source."""
        self._scratch = tempfile.TemporaryDirectory(prefix="onnxbind-", ignore_cleanup_errors=True)
        holder = ModelProto()
        holder.graph.initializer.extend(_stubs(self.model))
        places = write_model(holder, self._weights, Path(self._scratch.name, "weights"), aligned=True)
        return self._scratch.name, {_key(stub): places[stub.name] for stub in _stubs(holder)}


def _stubs(model: ModelProto) -> list[TensorProto]:
    return list(filter(is_stub, model.graph.initializer))


def _key(stub: TensorProto) -> str:
    """It stays the same when the stub is renamed."""
    return stub.external_data[-1].value
