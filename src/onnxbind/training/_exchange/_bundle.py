"""Bundles: a whole step as one graph, and its state as safetensors. docs/devices.md has the format.

The graph holds the forward and backward passes, the clipping and the update.
"""

import errno
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from onnxbind.errors import FormatError, Problem, ValidationError
from onnxbind.graphs import NodeBuilder, Weights, prune, remove_named, rename_values, replace_all, save_model
from onnxbind.graphs.opsets import lower_opset
from onnxbind.training._artifacts import as_inputs
from onnxbind.training._artifacts.passes import rewrite_for_cpu
from onnxbind.training._checkpoint import SignalsHeld, TrainingState
from onnxbind.training._convention import (
    INCREMENT,
    ROUNDS,
    Fill,
    GraphRoles,
    mixed,
    read_stamp,
    remove_stamp,
    unmixed,
)
from onnxbind.training._exchange import _bundle_folder as files
from onnxbind.training._exchange._bundle_labels import guard_labels
from onnxbind.training._exchange._tensor_files import read_object, read_tensors, write_object, write_tensors
from onnxbind.training._flat import Array, Specs, is_narrow, working_dtype
from onnxbind.training._optim import Optimizer, UpdateGraph, describe_settings

FORMAT = 1
_NEWEST_OPSET = 21  # Web and mobile builds have read it since onnxruntime 1.20.

LOSS, RATE = "loss", "learning_rate"
STEP, RANDOM = files.STEP, "optimizer/random"
_TAKEN = "bundle"  # Among a checkpoint's texts: the digest of the last bundle's state that it has taken in.
_WRITTEN = "bundle_written"  # And that of the last one that it was written as.

# What every reader of safetensors knows. A constant of another type, such as float8, stays in the graphs.
_STATE_TYPES = frozenset(
    {"bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"}
    | {"bfloat16", "float16", "float32", "float64"}
)


class Training(NamedTuple):
    """What a bundle is made from, or read into. The caller holds the state's lock."""

    model: ModelProto
    evaluation: ModelProto | None
    weights: Weights
    roles: GraphRoles
    specs: Specs
    optimizer: Optimizer
    state: TrainingState


def export_bundle(training: Training, rate: float, folder: Path) -> None:
    roles, arrays = training.roles, _state_arrays(training)
    step, state = step_graph(training.model, roles, training.specs, training.optimizer)
    graphs = {files.STEP_FILE: step}
    if training.evaluation is not None:
        own = (read_stamp(training.evaluation, "eval") or {}).get("forward_outputs", [])
        outputs = list(dict.fromkeys([training.evaluation.graph.output[0].name, *own]))
        graphs[files.EVAL_FILE] = with_plain_inputs(training.evaluation, roles, outputs)
        guard_labels(graphs[files.EVAL_FILE])
    for name, model in graphs.items():
        constants = as_inputs(model, training.weights)
        arrays |= _for_state_file(constants)
        _build_in_the_rest(model, {**training.state.arrays, **constants})
        model = lower_opset(model, _NEWEST_OPSET)
        rewrite_for_cpu(model)
        graphs[name] = prune(model, [value.name for value in model.graph.output])
    inputs = [value.name for value in graphs[files.STEP_FILE].graph.input]
    _keep_inputs(graphs[files.STEP_FILE], step, [RATE, *arrays])
    manifest = {
        "format": FORMAT,
        "state": state,
        "batch": [name for name in inputs if name not in arrays and name != RATE],
        "loss": LOSS,
        "learning_rate": rate,
        "base": roles.base,
        "digest": files.state_digest(arrays, state.values()),
        **describe_settings(training.optimizer),
    }
    with files.BUNDLE.replacing(folder) as new:
        for name, model in graphs.items():
            save_model(model, new / name)
        write_tensors(new / files.STATE_FILE, arrays)
        write_object(new / files.MANIFEST_FILE, manifest)
        protect_progress(training, folder)  # As late as can be, since a device takes no lock.
    training.state.texts[_WRITTEN] = str(manifest["digest"])


def protect_progress(training: Training, folder: Path) -> None:
    """Raise if the bundle in `folder` is trained, and `training` does not come from that state."""
    progress = files.progress_in(folder)
    if progress is None or progress.digest in map(training.state.texts.get, (_TAKEN, _WRITTEN)):
        return
    arrays = _state_arrays(training)
    if progress.is_as_written and progress.steps < arrays[STEP]:
        return  # A checkpoint that was saved before its bundle cannot name it.
    if progress.digest != files.state_digest(arrays, progress.names):
        reason = "it holds training that would be lost; take it with load_bundle, or choose another folder"
        raise FileExistsError(errno.EEXIST, reason, os.fspath(folder / files.STATE_FILE))
    training.state.texts[_TAKEN] = progress.digest


def _for_state_file(arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {name: array for name, array in arrays.items() if array.dtype.name in _STATE_TYPES}


def _build_in_the_rest(model: ModelProto, arrays: Mapping[str, Array]) -> None:
    """Make initializers of the inputs whose arrays are not for the state file."""
    others = arrays.keys() - _for_state_file(arrays).keys()
    names = [value.name for value in model.graph.input if value.name in others]
    model.graph.initializer.extend(numpy_helper.from_array(arrays[name], name) for name in names)
    remove_named(model.graph.input, names)


def _keep_inputs(model: ModelProto, whole: ModelProto, names: list[str]) -> None:
    """Declare the inputs that no node reads, so that a program can feed all of the state as it is."""
    missing = set(names) - {value.name for value in model.graph.input}
    model.graph.input.extend(value for value in whole.graph.input if value.name in missing)


def _state_arrays(training: Training) -> dict[str, Array]:
    """By input name. The parameters and moments are the live arrays."""
    state, roles = training.state, training.roles
    assert state.optimizer is not None
    state.refresh_masters()
    arrays = _for_state_file({name: state.arrays[name] for name in roles.parameters})
    for name in roles.gradients:
        kinds = [*training.optimizer.moments, *["master"] * is_narrow(arrays[name].dtype)]
        arrays |= {moment_name(name, k): v for k, v in zip(kinds, state.optimizer.moments[name], strict=True)}
    arrays[STEP] = np.array(state.optimizer.step, np.int64)
    if roles.random_key:
        place = [mixed(state.counters["random_seed"]), state.counters["random_step"]]
        arrays[RANDOM] = np.array(place, np.uint64).astype(np.int64)
    return arrays


def load_bundle(training: Training, folder: Path) -> None:
    """Nothing is changed unless all of the state fits."""
    files.BUNDLE.settle(folder)
    manifest = read_object(folder / files.MANIFEST_FILE)
    _check_manifest(manifest, training, folder / files.MANIFEST_FILE)
    state, own = training.state, _state_arrays(training)
    found = read_tensors(folder / files.STATE_FILE, own)
    if problems := [problem for name in own if (problem := _misfit(name, own[name], found.get(name)))]:
        raise ValidationError(problems).under(f"{folder / files.STATE_FILE}: ")
    assert state.optimizer is not None
    digest = files.state_digest(found, files.carried(manifest))
    with SignalsHeld():
        state.texts[_TAKEN] = digest
        state.assign({name: found.pop(name) for name in training.roles.parameters if name in own})
        state.optimizer.step = int(found.pop(STEP))
        if RANDOM in found:
            seed, count = found.pop(RANDOM).astype(np.uint64).tolist()
            state.counters.update(
                random_seed=int(np.uint64(unmixed(seed)).astype(np.int64)), random_step=count
            )
        for name, array in found.items():
            np.copyto(own[name], array)


def _check_manifest(manifest: Mapping[str, Any], training: Training, path: Path) -> None:
    version = manifest.get("format")
    if type(version) is not int or not isinstance(manifest.get("state"), dict):
        raise FormatError(f"{path}: not the manifest of a bundle, which has 'format' and 'state'")
    if version != FORMAT:
        raise FormatError(
            f"{path}: it has bundle format {version}, and this onnxbind reads {FORMAT}; upgrade"
        )
    if manifest.get("base") != training.roles.base:
        raise ValidationError(Problem(str(path), "a bundle of this model", "one with other frozen weights"))
    expected = describe_settings(training.optimizer)["optimizer"]
    if manifest.get("optimizer") != expected:
        raise ValidationError(
            Problem(str(path), f"the state of {expected!r}", f"that of {manifest.get('optimizer')!r}")
        )


def _misfit(name: str, own: Array, found: Array | None) -> Problem | None:
    if found is None or (found.dtype, found.shape) != (own.dtype, own.shape):
        actual = "nothing" if found is None else f"{found.dtype}{list(found.shape)}"
        return Problem(repr(name), f"{own.dtype}{list(own.shape)}", actual)
    if own.dtype.kind not in "iub" and (np.isnan(found).any() or (np.isinf(found) & ~np.isinf(own)).any()):
        return Problem(repr(name), "finite numbers", "others", "the training has diverged")
    if name == STEP and found < 0:
        return Problem(repr(name), "a count of steps", str(found))
    return None


def moment_name(parameter: str, moment: str) -> str:
    return f"optimizer/{moment}/{parameter}"


class StepGraph(NamedTuple):
    """`state` maps each output to the input that it feeds in the next step."""

    model: ModelProto
    state: dict[str, str]


def step_graph(training: ModelProto, roles: GraphRoles, specs: Specs, optimizer: Optimizer) -> StepGraph:
    model = with_plain_inputs(training, roles, [value.name for value in training.graph.output])
    guard_labels(model, roles.counts.get("labels"))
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
