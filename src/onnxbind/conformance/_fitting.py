"""Fitting a case to a runtime: an older opset or IR version, or constants in place of inputs."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import attrs
import numpy as np
from onnx import ModelProto, checker, helper, numpy_helper, shape_inference

from onnxbind.conformance._entry import Entry, Facts, type_names
from onnxbind.errors import OnnxBindError
from onnxbind.graphs import (
    FIRST_IR_WITH_OVERRIDES,
    GraphIndex,
    attribute,
    is_op,
    model_nodes,
    remove_named,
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
    own_opset = metadata.opsets.get("") or metadata.opsets.get("ai.onnx", 0)
    is_too_new = own_opset > (fit.max_opset or math.inf)
    newest_ir = fit.max_ir_version or math.inf
    if not is_too_new and not fit.constant_inputs and metadata.ir_version <= newest_ir:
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
        oldest = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
        model.ir_version = min(model.ir_version, oldest)
    model.ir_version = max(least, min(model.ir_version, fit.max_ir_version or model.ir_version))
    if model.ir_version > newest_ir:
        return None
    if not _is_valid(model) and (is_too_new or _is_valid(case.model)):
        return None
    kept = [attrs.evolve(each, inputs=_without(each.inputs, gone)) for each in data_sets]
    rtol = case.rtol if case.states_rtol else None
    return Case.in_memory(case.name, model, kept, rtol=rtol, atol=case.atol)


def _constant(model: ModelProto, data_sets: Sequence[DataSet], name: str) -> Any:
    """A value that is stored in the model, or is the same in every data set."""
    if any(name in each.inputs for each in data_sets):
        is_same = all(_agree(each, data_sets[0], [name]) for each in data_sets)
        return data_sets[0].inputs[name] if is_same else None
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    constants = [node for node in model.graph.node if is_op(node, "Constant")]
    tensors |= {node.output[0]: attribute(node, "value") for node in constants}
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
    remove_named(model.graph.input, names)
    remove_named(model.graph.initializer, names)


def _make_constants(model: ModelProto, case: Case, data_set: DataSet, gone: Collection[str]) -> set[str]:
    later = list(case.signature.inputs.items())[1:]
    types = {name: info for name, info in later if isinstance(info, TensorInfo) and name not in gone}
    types = {name: info for name, info in types.items() if isinstance(data_set.inputs.get(name), np.ndarray)}
    if types and model.ir_version < FIRST_IR_WITH_OVERRIDES:  # There, a listed initializer is a constant.
        remove_named(model.graph.input, [tensor.name for tensor in model.graph.initializer])
    _remove(model, types)
    for name, info in types.items():
        model.graph.initializer.append(to_proto(data_set.inputs[name], info, name=name))
    return set(types)


def _without(inputs: NamedValues, names: Collection[str]) -> NamedValues:
    return NamedValues({name: value for name, value in inputs.items() if name not in names})


def _least_ir_version(model: ModelProto, case: Case) -> int:
    codes = {tensor.data_type for tensor in stored_tensors(model)}
    for node in model_nodes(model):
        codes.update(each.i for each in node.attribute if each.name in _TYPE_ATTRIBUTES)
    texts = list(type_names(codes))
    boundary = case.signature.inputs | case.signature.outputs
    texts += [str(info).partition("[")[0] for info in boundary.values()]
    versions = [version for word, version in _IR_VERSIONS.items() if any(word in text for text in texts)]
    stored = {tensor.name for tensor in model.graph.initializer}
    is_unlisted = not stored <= {value.name for value in model.graph.input}
    if is_unlisted or (stored and case.model.ir_version >= FIRST_IR_WITH_OVERRIDES):
        versions.append(FIRST_IR_WITH_OVERRIDES)
    if model.functions:
        versions.append(_IR_WITH_FUNCTIONS)
    return max(versions, default=3)
