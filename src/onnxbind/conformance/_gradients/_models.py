"""The models that a gradient check makes from a case's model.

One has a loss, and is trained. The other is the oracle, whose finite differences are taken: the case's model
in the widest type that runs.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, defs, helper, numpy_helper

from onnxbind.conformance._gradients._differences import Array, Point
from onnxbind.errors import OnnxBindError
from onnxbind.graphs import (
    every_name,
    find_schema,
    fresh_name,
    model_nodes,
    nested_graphs,
    opset_versions,
    remove_named,
    standard_domain,
    stored_tensors,
)
from onnxbind.graphs.opsets import lower_opset
from onnxbind.sessions import Session, checked_settings, open_for_judging, resolve
from onnxbind.typeinfo import TensorInfo

_TRAINABLE = frozenset({TensorProto.BFLOAT16, TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE})
"""Narrower floats are too coarse to hold a gradient."""

_TYPE_ATTRIBUTES = ("to", "dtype", "stash_type", "softmax_precision")

_MOST_FOR_REFERENCE = 2000  # Elements. Several of its operators loop over them in Python.
_SAME_FUNCTION = 1e-3


def trainable_names(values: Sequence[ValueInfoProto]) -> list[str]:
    names = [value.name for value in values if value.type.tensor_type.elem_type in _TRAINABLE]
    return list(dict.fromkeys(names))


def settings(model: ModelProto) -> set[str]:
    """The values that some operator takes as an input which its schema marks as not differentiable."""
    versions, names = opset_versions(model), set()
    for node in model_nodes(model):
        schema = find_schema(node.op_type, node.domain, versions.get(standard_domain(node.domain)))
        for name, formal in zip(node.input, schema.inputs if schema else (), strict=False):
            if formal.differentiation_category == defs.OpSchema.DifferentiationCategory.NonDifferentiable:
                names.add(name)
    return names


def with_loss(
    model: ModelProto, parameters: Mapping[str, Array], ranks: Mapping[str, int]
) -> tuple[ModelProto, dict[str, str]]:
    """A copy whose `parameters` are initializers, and whose first output is a weighted sum of others.

    `ranks` has the outputs to sum. Also gives the name of the input that weighs each of them.
    """
    result = _copy(model)
    graph, taken = result.graph, every_name(model.graph)
    remove_named(graph.input, parameters)
    remove_named(graph.initializer, parameters)
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in parameters.items())

    def add(op_type: str, *inputs: str, **attributes: Any) -> str:
        output = fresh_name(f"check/{op_type}", taken)
        graph.node.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    weights, terms = {name: fresh_name(f"{name}_weights", taken) for name in ranks}, []
    code = TensorProto.DOUBLE if TensorProto.DOUBLE in _types(graph.output) else TensorProto.FLOAT
    for name, rank in ranks.items():
        graph.input.append(helper.make_tensor_value_info(weights[name], code, [None] * rank))
        terms.append(add("ReduceSum", add("Mul", add("Cast", name, to=code), weights[name]), keepdims=0))
    graph.output.insert(0, helper.make_tensor_value_info(add("Sum", *terms), code, []))
    return result, weights


def _types(values: Sequence[ValueInfoProto]) -> set[int]:
    return {value.type.tensor_type.elem_type for value in values}


def widened(model: ModelProto, code: int) -> ModelProto:
    """A copy that computes in the floating type `code` wherever it did in a narrower one."""
    result = _copy(model)
    narrower = _TRAINABLE - {TensorProto.DOUBLE, code}
    for graph in nested_graphs(result.graph):
        del graph.value_info[:]
        for value in [*graph.input, *graph.output]:
            if value.type.tensor_type.elem_type in narrower:
                value.type.tensor_type.elem_type = code
    for tensor in stored_tensors(result):
        if tensor.data_type in narrower:
            array = numpy_helper.to_array(tensor).astype(helper.tensor_dtype_to_np_dtype(code))
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    for node in model_nodes(result):
        for attribute in node.attribute:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i in narrower:
                attribute.i = code
    return result


def coarsest_epsilon(model: ModelProto) -> float:
    """The spacing at 1 of the coarsest floating type that the model's signature or casts name."""
    codes = _types([*model.graph.input, *model.graph.output])
    for node in model_nodes(model):
        codes.update(item.i for item in node.attribute if item.name in _TYPE_ATTRIBUTES)
    if TensorProto.BFLOAT16 in codes:
        return 2.0**-7
    return float(np.finfo(np.float16 if TensorProto.FLOAT16 in codes else np.float32).eps)


def _copy(model: ModelProto) -> ModelProto:
    result = ModelProto()
    result.CopyFrom(model)
    return result


@attrs.frozen
class BackendUnderTest:
    """The backend under test, and its settings."""

    backend: str | None
    providers: Sequence[Any] | None = None
    threads: int | None = None

    def open(self, model: ModelProto) -> Session:
        """An inference session, at the opset that a training session would use."""
        newest = resolve(self.backend).engine.newest_opset()
        if newest is not None:
            model = lower_opset(model, newest)
        options = checked_settings(providers=self.providers, threads=self.threads)
        return open_for_judging(model, self.backend, options)


@attrs.frozen
class Oracle:
    session: Session
    feeds: Mapping[str, Any]
    outputs: Sequence[str]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The narrowest type that it gives an output in."""
        infos = [self.session.signature.outputs[name] for name in self.outputs]
        width = min(info.element_type.dtype.itemsize for info in infos if isinstance(info, TensorInfo))
        return np.dtype(f"f{width}")

    def arrays(self, point: Point) -> list[Array]:
        feeds = {**self.feeds, **point}
        signature = self.session.signature
        for name, info in {**signature.inputs, **signature.overridable}.items():
            if isinstance(info, TensorInfo) and info.element_type.is_floating and name in feeds:
                feeds[name] = np.asarray(feeds[name]).astype(info.element_type.dtype)
        results = self.session.run(feeds)
        return [results[name] for name in self.outputs]

    def __call__(self, point: Point) -> Array:
        return flattened(self.arrays(point))


def flattened(arrays: Sequence[Array]) -> Array:
    return np.concatenate([array.astype(np.float64).reshape(-1) for array in arrays])


def find_oracle(
    model: ModelProto, feeds: Mapping[str, Any], answers: Mapping[str, Array], runtime: BackendUnderTest
) -> Oracle | None:
    """The most precise way to run `model` that gives the `answers` that the backend gave."""
    wanted = flattened(list(answers.values()))
    size = wanted.size + sum(np.size(value) for value in feeds.values() if isinstance(value, np.ndarray))
    finite = np.isfinite(wanted)
    tolerance = max(_SAME_FUNCTION, 8 * coarsest_epsilon(model)) * abs(wanted[finite]).max(initial=1)
    for candidate, where in _candidates(model, runtime, size):
        session = None
        try:
            session = where.open(candidate)
            oracle = Oracle(session, feeds, list(answers))
            found = oracle({})
            if found.shape == wanted.shape and (abs(found - wanted)[finite] <= tolerance).all():
                return oracle
        except OnnxBindError:
            pass  # No kernel for that type; the next candidate is narrower or runs elsewhere.
        if session is not None:
            session.close()
    return None


def _candidates(
    model: ModelProto, runtime: BackendUnderTest, size: int
) -> Iterator[tuple[ModelProto, BackendUnderTest]]:
    name = resolve(runtime.backend).name
    double = widened(model, TensorProto.DOUBLE)
    if name == "reference" and size > _MOST_FOR_REFERENCE:
        yield double, BackendUnderTest("onnxruntime", threads=1)
        yield widened(model, TensorProto.FLOAT), BackendUnderTest("onnxruntime", threads=1)
    if resolve(runtime.backend).engine.computes_double:  # Others may take float64 and compute in float32.
        yield double, runtime
    if name != "reference" and size <= _MOST_FOR_REFERENCE:
        yield double, BackendUnderTest("reference")
    yield widened(model, TensorProto.FLOAT), runtime
    yield model, runtime
    yield double, BackendUnderTest("reference")
