"""Bundles: a whole step as one graph, and its state as safetensors. docs/devices.md has the format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto

from onnxbind._util import locked
from onnxbind.errors import FormatError, Problem, ValidationError
from onnxbind.graphs import Weights, prune, save_model
from onnxbind.graphs.opsets import lower_opset
from onnxbind.training._artifacts import as_inputs
from onnxbind.training._artifacts.passes import rewrite_for_cpu
from onnxbind.training._checkpoint import SignalsHeld, TrainingState
from onnxbind.training._convention import GraphRoles, mixed, read_stamp, unmixed
from onnxbind.training._exchange._step_graph import (
    LOSS,
    RANDOM,
    RATE,
    STEP,
    moment_name,
    step_graph,
    with_plain_inputs,
)
from onnxbind.training._exchange._tensor_files import read_object, read_tensors, write_object, write_tensors
from onnxbind.training._flat import Array, Specs, is_narrow
from onnxbind.training._optim import Optimizer, describe_settings

FORMAT = 1
_STEP_FILE, _EVAL_FILE = "step.onnx", "eval.onnx"
_STATE_FILE, _MANIFEST_FILE = "state.safetensors", "manifest.json"
_NEWEST_OPSET = 21  # Web and mobile builds have read it since onnxruntime 1.20.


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
    graphs = {_STEP_FILE: step}
    if training.evaluation is not None:
        own = (read_stamp(training.evaluation, "eval") or {}).get("forward_outputs", [])
        outputs = list(dict.fromkeys([training.evaluation.graph.output[0].name, *own]))
        graphs[_EVAL_FILE] = with_plain_inputs(training.evaluation, roles, outputs)
    for name, model in graphs.items():
        arrays |= as_inputs(model, training.weights)
        model = lower_opset(model, _NEWEST_OPSET)
        rewrite_for_cpu(model)
        graphs[name] = prune(model, [value.name for value in model.graph.output])
    inputs = [value.name for value in graphs[_STEP_FILE].graph.input]
    _keep_inputs(graphs[_STEP_FILE], step, [RATE, *arrays])
    manifest = {
        "format": FORMAT,
        "state": state,
        "batch": [name for name in inputs if name not in arrays and name != RATE],
        "loss": LOSS,
        "learning_rate": rate,
        "base": roles.base,
        **describe_settings(training.optimizer),
    }
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        # A bundle that is left half old and half new does not open.
        for name in (_MANIFEST_FILE, _EVAL_FILE):
            (folder / name).unlink(missing_ok=True)
        for name, model in graphs.items():
            save_model(model, folder / name)
        write_tensors(folder / _STATE_FILE, arrays)
        write_object(folder / _MANIFEST_FILE, manifest)


def _keep_inputs(model: ModelProto, whole: ModelProto, names: list[str]) -> None:
    """Declare the inputs that no node reads, so that a program can feed all of the state as it is."""
    missing = set(names) - {value.name for value in model.graph.input}
    model.graph.input.extend(value for value in whole.graph.input if value.name in missing)


def _state_arrays(training: Training) -> dict[str, Array]:
    """By input name. The parameters and moments are the live arrays."""
    state, roles = training.state, training.roles
    assert state.optimizer is not None
    state.refresh_masters()
    arrays = {name: state.arrays[name] for name in roles.parameters}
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
    _check_manifest(read_object(folder / _MANIFEST_FILE), training, folder / _MANIFEST_FILE)
    state, own = training.state, _state_arrays(training)
    found = read_tensors(folder / _STATE_FILE, own)
    if problems := [problem for name in own if (problem := _misfit(name, own[name], found.get(name)))]:
        raise ValidationError(problems).under(f"{folder / _STATE_FILE}: ")
    assert state.optimizer is not None
    with SignalsHeld():
        state.assign({name: found.pop(name) for name in training.roles.parameters})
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
