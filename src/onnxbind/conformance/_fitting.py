"""Fitting a case to a runtime: an older opset or IR version, or constants in place of inputs."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import attrs
import numpy as np
from onnx import ModelProto, TensorProto, checker, helper, numpy_helper, shape_inference

from onnxbind.conformance._entry import Entry, Facts
from onnxbind.errors import OnnxBindError
from onnxbind.graphs import (
    FIRST_IR_WITH_OVERRIDES,
    GraphIndex,
    attribute,
    is_op,
    model_nodes,
    replace_all,
    stored_tensors,
)
from onnxbind.graphs.opsets import default_opset, restated_at
from onnxbind.testdata_loader import Case, DataSet
from onnxbind.typeinfo import TensorInfo
from onnxbind.values import NamedValues, compare, to_proto

# The IR version that brought each of these, by the start of its name in a type's text.
_IR_VERSIONS = {
    "bfloat16": 4,
    "seq(": 6,
    "sparse_tensor(": 8,
    "optional(": 8,
    "float8": 9,
    "int4": 10,
    "float4": 11,
    "float8e8m0": 12,
    "int2": 13,
    "float6": 14,
}
_IR_WITH_FUNCTIONS = 8
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


class Fit(NamedTuple):
    max_opset: int | None
    max_ir_version: int | None
    constant_inputs: bool


def fitted_entry(entry: Entry, fit: Fit) -> Entry | None:
    """None for a case that cannot be fitted with its meaning kept."""
    try:
        case = _fitted(entry.open, fit)
    except (OnnxBindError, OSError):
        return entry  # The run will call it invalid, and say why.
    if case is None:
        return None
    return attrs.evolve(entry, open=partial(_fitted, entry.open, fit), facts=Facts.of_case(case))  # type: ignore[arg-type]


def _fitted(open_case: Callable[[], Case], fit: Fit) -> Case | None:
    case = open_case()
    metadata = case.signature.metadata
    is_too_new = (
        fit.max_opset is not None
        and (metadata.opsets.get("") or metadata.opsets.get("ai.onnx", 0)) > fit.max_opset
    )
    if not (
        is_too_new or fit.constant_inputs or metadata.ir_version > (fit.max_ir_version or metadata.ir_version)
    ):
        return case
    data_sets = list(case.data_sets)
    opset = fit.max_opset or default_opset(case.model) or 0
    model = restated_at(case.model, opset, partial(_constant, case.model, data_sets))
    if model is None or (is_too_new and _draws_numbers(model)):
        return None
    gone = GraphIndex(case.model.graph).uses.keys() - GraphIndex(model.graph).uses.keys()
    _remove(model, gone)
    if fit.constant_inputs and data_sets:
        constants = _make_constants(model, case, data_sets[0], gone)
        data_sets = [each for each in data_sets if _agree(each, data_sets[0], constants)]
        gone |= constants
    least = _least_ir_version(model, case)
    if is_too_new:
        model.ir_version = min(
            model.ir_version, helper.find_min_ir_version_for(list(model.opset_import), True)
        )
    model.ir_version = max(least, min(model.ir_version, fit.max_ir_version or model.ir_version))
    if model.ir_version > (fit.max_ir_version or model.ir_version):
        return None
    if not _is_valid(model) and (is_too_new or _is_valid(case.model)):
        return None
    kept = [attrs.evolve(each, inputs=_without(each.inputs, gone)) for each in data_sets]
    return Case.in_memory(
        case.name, model, kept, rtol=case.rtol if case.states_rtol else None, atol=case.atol
    )


def _constant(model: ModelProto, data_sets: Sequence[DataSet], name: str) -> Any:
    """A value that is stored in the model, or is the same in every data set."""
    if any(name in each.inputs for each in data_sets):
        return (
            data_sets[0].inputs[name]
            if all(_agree(each, data_sets[0], [name]) for each in data_sets)
            else None
        )
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    tensors |= {
        node.output[0]: attribute(node, "value") for node in model.graph.node if is_op(node, "Constant")
    }
    return None if tensors.get(name) is None else numpy_helper.to_array(tensors[name])


def _agree(one: DataSet, other: DataSet, names: Collection[str]) -> bool:
    return not any(compare(one.inputs.get(name), other.inputs.get(name), rtol=0, atol=0) for name in names)


def _draws_numbers(model: ModelProto) -> bool:
    """The expected values of such a case are one generator's, which no runtime has to share."""
    return any(node.op_type.startswith(("Random", "Bernoulli", "Multinomial")) for node in model_nodes(model))


def _is_valid(model: ModelProto) -> bool:
    try:
        checker.check_model(model)
        shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except (shape_inference.InferenceError, checker.ValidationError):
        return False
    return True


def _remove(model: ModelProto, names: Collection[str]) -> None:
    graph = model.graph
    replace_all(graph.input, [value for value in graph.input if value.name not in names])
    replace_all(graph.initializer, [tensor for tensor in graph.initializer if tensor.name not in names])


def _make_constants(model: ModelProto, case: Case, data_set: DataSet, gone: Collection[str]) -> set[str]:
    later = list(case.signature.inputs.items())[1:]
    types = {name: info for name, info in later if isinstance(info, TensorInfo) and name not in gone}
    types = {name: info for name, info in types.items() if isinstance(data_set.inputs.get(name), np.ndarray)}
    if types and model.ir_version < FIRST_IR_WITH_OVERRIDES:  # There, a listed initializer is a constant.
        stored = {tensor.name for tensor in model.graph.initializer}
        replace_all(model.graph.input, [value for value in model.graph.input if value.name not in stored])
    _remove(model, types)
    model.graph.initializer.extend(
        to_proto(data_set.inputs[name], info, name=name) for name, info in types.items()
    )
    return set(types)


def _without(inputs: NamedValues, names: Collection[str]) -> NamedValues:
    return NamedValues({name: value for name, value in inputs.items() if name not in names})


def _least_ir_version(model: ModelProto, case: Case) -> int:
    codes = {tensor.data_type for tensor in stored_tensors(model)}
    codes |= {
        each.i for node in model_nodes(model) for each in node.attribute if each.name in _TYPE_ATTRIBUTES
    }
    texts = [
        TensorProto.DataType.Name(code).lower() for code in codes if code in TensorProto.DataType.values()
    ]
    texts += [
        str(info).partition("[")[0] for info in (case.signature.inputs | case.signature.outputs).values()
    ]
    versions = [version for word, version in _IR_VERSIONS.items() if any(word in text for text in texts)]
    listed = {value.name for value in model.graph.input}
    if model.graph.initializer and (
        case.model.ir_version >= FIRST_IR_WITH_OVERRIDES
        or any(t.name not in listed for t in model.graph.initializer)
    ):
        versions.append(FIRST_IR_WITH_OVERRIDES)
    return max([3, *versions, *[_IR_WITH_FUNCTIONS] * bool(model.functions)])
