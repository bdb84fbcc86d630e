"""ONNX's Backend API on top of `Session`, so that `onnx.backend.test.BackendTest` and its kin can drive it.

>>> import onnxbind.backend
>>> outputs = onnxbind.backend.run_model(model, [x])  # doctest: +SKIP

Keyword arguments go to `Session`: `prepare(model, backend="reference")`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, defs, helper
from onnx.backend import base

from onnxbind.errors import Problem, UnsupportedError, ValidationError
from onnxbind.graphs import ModelSource
from onnxbind.graphs.opsets import lower_opset
from onnxbind.sessions import Session, engines_of, resolve
from onnxbind.typeinfo import ElementType, TensorInfo
from onnxbind.values import infer

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

# ONNX's runner hands a case's tolerances to the backend along with its options.
_RUNNER_KEYWORDS = ("rtol", "atol")


class BackendRep(base.BackendRep):
    """A prepared model; `session` is the `Session` behind it."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run on a list, a mapping or a lone array. The outputs can be indexed by position and by name."""
        outputs = self.session.run([inputs] if isinstance(inputs, np.ndarray) else inputs, **kwargs)
        # The graph may list an output twice.
        names = list(outputs) if kwargs.get("outputs") else engines_of(self.session).loaded()[0].output_places
        return base.namedtupledict("Outputs", names)(*(outputs[name] for name in names))


class Backend(base.Backend):
    """The Backend API as a class, for subclassing. The module offers the same methods as functions."""

    @classmethod
    def prepare(cls, model: ModelSource, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Load `model` on `device`, such as `"CPU"` or `"CUDA:1"`. Raises `UnsupportedError` if it cannot."""
        kind, _, index = device.partition(":")
        keywords = {key: value for key, value in kwargs.items() if key not in _RUNNER_KEYWORDS}
        keywords.setdefault("providers", [(kind, {"device_id": index} if index and kind != "CPU" else {})])
        return BackendRep(Session(model, **keywords))

    @classmethod
    def is_compatible(cls, model: ModelSource, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether the runtime has the opsets, kernels and types that `model` needs. This loads the model."""
        try:
            cls.prepare(model, device, **kwargs).session.close()
        except UnsupportedError:
            return False
        return True

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether a model can be loaded on `device`."""
        return device == "CPU" or cls.is_compatible(_smallest_model(), device)

    @classmethod
    def run_model(
        cls, model: ModelSource, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        """Load `model` and run it once."""
        prepared = cls.prepare(model, device, **kwargs)
        with prepared.session:
            return prepared.run(inputs)

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node on `inputs`, whose types are inferred.

        Without `opset_version`, the node means what the installed onnx's newest definition says. It is
        lowered to an opset that the runtime has.
        """
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                expected = f"{len(names)} inputs for {node.op_type}"
                raise ValidationError(Problem("", expected, str(len(inputs))))
            inputs = dict(zip(names, inputs, strict=True))
        declared = [helper.make_value_info(name, infer(value).to_proto()) for name, value in inputs.items()]
        outputs = [ValueInfoProto(name=name) for name in node.output if name]
        for output, (dtype, shape) in zip(outputs, outputs_info or (), strict=False):
            output.type.CopyFrom(TensorInfo(ElementType.from_dtype(dtype), tuple(shape)).to_proto())
        is_stated = bool(kwargs.get("opset_version"))
        version = kwargs.pop("opset_version", None) or _newest_version(node)
        model = _model_of(node, version, declared, outputs)
        newest = resolve(kwargs.get("backend")).engine.newest_opset()
        if newest is not None and not is_stated and node.domain in ("", "ai.onnx") and version > newest:
            model = lower_opset(model, newest)
            model.ir_version = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
        return cls.run_model(model, inputs, device, **kwargs)


def _newest_version(node: NodeProto) -> int:
    known = defs.has(node.op_type, node.domain)
    return defs.get_schema(node.op_type, domain=node.domain).since_version if known else 1


def _model_of(
    node: NodeProto, version: int, inputs: list[ValueInfoProto], outputs: list[ValueInfoProto]
) -> ModelProto:
    opsets = [helper.make_opsetid(node.domain, version)]
    ir_version = helper.find_min_ir_version_for(opsets, ignore_unknown=True)
    graph = helper.make_graph([node], node.op_type, inputs, outputs)
    return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)


def _smallest_model() -> ModelProto:
    x, y = (helper.make_tensor_value_info(name, ElementType.FLOAT.code, [1]) for name in "xy")
    return _model_of(helper.make_node("Relu", ["x"], ["y"]), 14, [x], [y])


prepare = Backend.prepare
is_compatible = Backend.is_compatible
supports_device = Backend.supports_device
run_model = Backend.run_model
run_node = Backend.run_node
