"""Values in a data set's files, not yet read: which type they are read as depends on where they belong."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from onnxbind import values
from onnxbind._util import data_folder, naming
from onnxbind.errors import FormatError, ValidationError
from onnxbind.typeinfo import TensorInfo, TypeInfo
from onnxbind.values import coercer, stored_name


@attrs.frozen(eq=False)
class StoredValue(ABC):
    """`label` is what a mapping calls it, `number` its position if it has one, and `path` its file."""

    label: str
    number: int | None
    path: Path

    @abstractmethod
    def name(self, info: TypeInfo | None) -> str:
        """The name that it bears, if it is taken for the kind of `info`."""

    @abstractmethod
    def read(self, info: TypeInfo | None) -> Any:
        """The canonical value, or a `FormatError` that names the file if it is no value of `info`."""


@attrs.frozen(eq=False)
class ValueFile(StoredValue):
    """A `.pb` file that holds one value."""

    def name(self, info: TypeInfo | None) -> str:
        try:
            return stored_name(self.path, info)
        except FormatError:  # Of another kind, or broken, which reading it will tell.
            return ""

    def read(self, info: TypeInfo | None) -> Any:
        return values.load(self.path, info)


@attrs.frozen(eq=False)
class Member(StoredValue):
    """One of several values in a file: a Python object, or a protobuf message."""

    stored_name: str
    content: Any

    def name(self, info: TypeInfo | None) -> str:
        return self.stored_name

    def read(self, info: TypeInfo | None) -> Any:
        with naming(f"{self.path}, {self.label}"):
            try:
                if hasattr(self.content, "DESCRIPTOR"):
                    return values.from_proto(self.content, info, base_dir=data_folder(self.path))
                return coercer(info or values.infer(self.content))(_retyped(self.content, info))
            except ValidationError as error:
                raise FormatError(str(error)) from None


def _retyped(content: Any, info: TypeInfo | None) -> Any:
    """numpy saves bfloat16 and its like as bare bytes, so the declared type must say what they are."""
    if isinstance(content, np.ndarray) and isinstance(info, TensorInfo) and not info.element_type.is_native:
        dtype = info.element_type.dtype
        if content.dtype == np.dtype((np.void, dtype.itemsize)):
            return content.view(dtype)
    return content
