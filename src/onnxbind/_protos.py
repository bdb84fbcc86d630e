"""ONNX's protobuf classes, without importing the `onnx` package.

That package loads ml_dtypes and a large extension, which together take several times as long as a runtime
does to start. Its generated modules need neither, so they are run on their own. protobuf keeps one class for
each message, so these are the very classes that `onnx` has, whether it is imported earlier or later.
"""

import builtins
import importlib
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

_GENERATED = ("onnx.onnx_ml_pb2", "onnx.onnx_data_pb2")


def _messages() -> object:
    package = None if sys.modules.get("onnx") else PathFinder.find_spec("onnx")
    folders = package.submodule_search_locations if package else None
    found = SimpleNamespace(onnx_ml_pb2=None)

    def import_but_onnx(name: str, *arguments: Any) -> object:
        """The second module imports the first only to have it loaded, which it is."""
        return found if name == "onnx" else builtins.__import__(name, *arguments)

    for name in _GENERATED:
        spec = PathFinder.find_spec(name, folders or [])
        if spec is None or spec.loader is None:  # onnx is loaded already, or an import hook provides it.
            return importlib.import_module("onnx")
        module = module_from_spec(spec)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_but_onnx}
        spec.loader.exec_module(module)
        vars(found).update(vars(module))
    return found


if TYPE_CHECKING:
    import onnx as _onnx
else:
    _onnx = _messages()

AttributeProto = _onnx.AttributeProto
FunctionProto = _onnx.FunctionProto
GraphProto = _onnx.GraphProto
MapProto = _onnx.MapProto
ModelProto = _onnx.ModelProto
NodeProto = _onnx.NodeProto
OptionalProto = _onnx.OptionalProto
SequenceProto = _onnx.SequenceProto
SparseTensorProto = _onnx.SparseTensorProto
StringStringEntryProto = _onnx.StringStringEntryProto
TensorProto = _onnx.TensorProto
TensorShapeProto = _onnx.TensorShapeProto
TypeProto = _onnx.TypeProto
ValueInfoProto = _onnx.ValueInfoProto
