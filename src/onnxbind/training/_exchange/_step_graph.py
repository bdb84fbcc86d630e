"""One graph for a whole step: forward, backward, clipping and the update."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto, helper

from onnxbind.graphs import NodeBuilder, prune, remove_named, rename_values, replace_all
from onnxbind.training._convention import INCREMENT, ROUNDS, Fill, GraphRoles, remove_stamp
from onnxbind.training._flat import Specs, is_narrow, working_dtype
from onnxbind.training._optim import Optimizer, UpdateGraph

LOSS, RATE = "loss", "learning_rate"
STEP, RANDOM = "optimizer/step", "optimizer/random"


def moment_name(parameter: str, moment: str) -> str:
    return f"optimizer/{moment}/{parameter}"


class StepGraph(NamedTuple):
    """`state` maps each output to the input that it feeds in the next step."""

    model: ModelProto
    state: dict[str, str]


def step_graph(training: ModelProto, roles: GraphRoles, specs: Specs, optimizer: Optimizer) -> StepGraph:
    model = with_plain_inputs(training, roles, [value.name for value in training.graph.output])
    step = _StepBuilder(model)
    step.add_input(RATE, np.dtype(np.float32), ())
    if roles.random_key:
        step.derive_key(roles.random_key)
    count = step.op("Add", step.add_input(STEP, np.dtype(np.int64), ()), step.op.constant(1))
    step.carry(STEP, count)
    step.update(roles, specs, optimizer, count)
    for name, value in roles.statistics.items():
        step.carry(name, value)
    return step.finish()


def with_plain_inputs(source: ModelProto, roles: GraphRoles, outputs: list[str]) -> ModelProto:
    """A copy whose first output is named `loss`, and which itself makes the inputs that may be left out."""
    model = prune(source, outputs)
    remove_stamp(model)
    graph, op = model.graph, NodeBuilder(model, "fill")
    taken = {name: op.fresh(name) for name in (LOSS, RATE) if op.is_taken(name) and name != outputs[0]}
    rename_values(graph, taken | {outputs[0]: LOSS})
    for value in graph.input:
        if value.name in roles.fills:
            filled = _filled(op, roles.fills[value.name], roles.tokens)
            op("Cast", filled, to=value.type.tensor_type.elem_type, out=value.name)
    remove_named(graph.input, roles.fills)
    replace_all(graph.node, [*op.take(), *graph.node])
    return model


def _filled(op: NodeBuilder, fill: Fill, tokens: str) -> str:
    sizes = {"batch": op("Shape", tokens, end=1), "sequence": op("Shape", tokens, start=-1)}
    parts = [sizes[size] if isinstance(size, str) else op.constant([size]) for size in fill.shape]
    shape = op("Concat", *parts, axis=0) if parts else op.constant([])
    if fill.value != "positions":
        return op("Expand", op.constant(int(fill.value == "ones")), shape)
    return op("Expand", op("Range", op.constant(0), op("Squeeze", sizes["sequence"]), op.constant(1)), shape)


class _StepBuilder:
    def __init__(self, model: ModelProto) -> None:
        self._model, self.op = model, NodeBuilder(model, "step")
        self._state: dict[str, str] = {}

    def add_input(self, name: str, dtype: np.dtype[np.generic], shape: tuple[int, ...]) -> str:
        code = helper.np_dtype_to_tensor_dtype(dtype)
        self._model.graph.input.append(helper.make_tensor_value_info(name, code, shape))
        return name

    def carry(self, name: str, value: str) -> None:
        self._state[self.op("Identity", value, out=self.op.fresh(f"next/{name}"))] = name

    def derive_key(self, key: str) -> None:
        """As a session does: SplitMix64 of the mixed seed plus the count of train steps."""
        op, graph = self.op, self._model.graph
        remove_named(graph.input, [key])
        self.carry(RANDOM, op("Add", self.add_input(RANDOM, np.dtype(np.int64), (2,)), op.constant([0, 1])))
        seed, count = (op("Slice", RANDOM, op.constant([at]), op.constant([at + 1])) for at in (0, 1))
        bits = op("Add", op("Add", seed, count), self._wrapped(INCREMENT))
        for shift, factor in ROUNDS:
            bits = op("Mul", op("BitwiseXor", bits, self._shifted(bits, shift)), self._wrapped(factor))
        op("Concat", self._shifted(bits, 33), op("BitwiseAnd", bits, op.constant(2**31 - 1)), axis=0, out=key)
        replace_all(graph.node, [*op.take(), *graph.node])

    def _wrapped(self, number: int) -> str:
        return self.op.constant(np.uint64(number).astype(np.int64))

    def _shifted(self, bits: str, shift: int) -> str:
        op = self.op
        unsigned = op("Cast", bits, to=TensorProto.UINT64)
        shifted = op("BitShift", unsigned, op.constant(shift, np.uint64), direction="RIGHT")
        return op("Cast", shifted, to=TensorProto.INT64)

    def update(self, roles: GraphRoles, specs: Specs, optimizer: Optimizer, count: str) -> None:
        graphs = {dtype: UpdateGraph(self.op, dtype) for dtype in map(np.dtype, (np.float32, np.float64))}
        shapes = {name: specs[name][1] for name in roles.gradients}
        groups = UpdateGraph.groups(optimizer, shapes, roles.aliases)
        factor = _clipping_factor(graphs[np.dtype(np.float32)], roles.gradients, optimizer)
        for name, gradient in roles.gradients.items():
            dtype, shape = specs[name]
            wide = working_dtype(dtype)
            op = graphs[wide]
            weights = self.add_input(moment_name(name, "master"), wide, shape) if is_narrow(dtype) else name
            moments = [self.add_input(moment_name(name, each), wide, shape) for each in optimizer.moments]
            # onnxruntime is 70 times slower to apply a scalar along a last axis of 1, as 1x1 kernels have.
            is_flat = optimizer.elementwise and shape[-1:] == (1,)
            current, slope, *state = (
                _reshaped(op, value, (-1,)) if is_flat else value for value in (weights, gradient, *moments)
            )
            clipped = slope if factor is None else op("Mul", slope, op.typed(factor))
            results = op.update(groups[name], current, clipped, state, RATE, count)
            if is_flat:
                results = [_reshaped(op, result, shape) for result in results]
            for old, new in zip([weights, *moments], results, strict=True):
                self.carry(old, new)
            if is_narrow(dtype):
                self.carry(name, op("Cast", results[0], to=helper.np_dtype_to_tensor_dtype(dtype)))

    def finish(self) -> StepGraph:
        graph = self._model.graph
        graph.node.extend(self.op.take())
        types = {value.name: value.type for value in graph.input}
        del graph.output[1:]
        graph.output.extend(helper.make_value_info(new, types[old]) for new, old in self._state.items())
        return StepGraph(self._model, self._state)


def _reshaped(op: UpdateGraph, value: str, shape: tuple[int, ...]) -> str:
    return op("Reshape", value, np.array(shape, np.int64), allowzero=1)


def _clipping_factor(op: UpdateGraph, gradients: Mapping[str, str], optimizer: Optimizer) -> str | None:
    limit = optimizer.max_grad_norm
    return None if limit is None else op.clipping_factor(list(gradients.values()), limit)
