"""LoRA adapters in the files of Hugging Face's peft."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnxbind._util import listed, locked
from onnxbind.errors import FormatError, Problem, UnsupportedError, ValidationError
from onnxbind.training._convention import Adapters, GraphRoles
from onnxbind.training._exchange._tensor_files import read_object, read_tensors, write_object, write_tensors
from onnxbind.training._flat import Array

_CONFIG, _TENSORS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_OTHER_METHODS = ("use_dora", "lora_bias", "alpha_pattern", "rank_pattern", "alora_invocation_tokens")


def _adapters(roles: GraphRoles, call: str) -> Adapters:
    if roles.lora is None:
        raise UnsupportedError(f"{call} needs artifacts that were generated with lora=LoRA(...)")
    return roles.lora


def _keys(lora: Adapters) -> dict[str, str]:
    """peft's key for each of our parameters."""
    return {
        name: f"{_PREFIX}{module}.lora_{letter}.weight"
        for module, pair in lora.modules.items()
        for letter, name in zip("AB", pair, strict=True)
    }


def save_adapter(roles: GraphRoles, arrays: Mapping[str, Array], folder: Path) -> None:
    lora = _adapters(roles, "save_adapter")
    keys = _keys(lora)
    if others := [name for name in roles.gradients if name not in keys]:
        message = f"peft's files hold only adapters, and {listed(others)} are trained too"
        raise UnsupportedError(f"{message}; save the checkpoint, or use export_for_inference")
    config = {
        "peft_type": "LORA",
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": list(lora.modules),
        "bias": "none",
    }
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        write_tensors(folder / _TENSORS, {key: arrays[name] for name, key in keys.items()})
        write_object(folder / _CONFIG, config)


def read_adapter(roles: GraphRoles, arrays: Mapping[str, Array], folder: Path) -> dict[str, Array]:
    """New values for our parameters. Where the file has another scale, B makes up for it."""
    lora = _adapters(roles, "load_adapter")
    factor = _scale(read_object(folder / _CONFIG), folder / _CONFIG) / (lora.alpha / lora.rank)
    found = read_tensors(folder / _TENSORS)
    values, problems = {}, []
    for name, key in _keys(lora).items():
        array = found.pop(key if key in found else _by_ending(key, found), None)
        if array is None or array.shape != arrays[name].shape:
            actual = "nothing" if array is None else f"shape {list(array.shape)}"
            problems.append(Problem(repr(key), f"shape {list(arrays[name].shape)}", actual))
        else:
            values[name] = array.astype(np.float32) * np.float32(factor if ".lora_B." in key else 1)
    if found:
        problems.append(Problem("targets", "a layer for each adapter", f"none for {listed(list(found))}"))
    if problems:
        raise ValidationError(problems).under(f"{folder / _TENSORS}: ")
    return values


def _by_ending(key: str, found: Mapping[str, Array]) -> str:
    """A model is often exported inside a wrapper, or without one, which changes how its names begin."""
    own = "." + key.removeprefix(_PREFIX)
    alike = [each for each in found if each.endswith(own) or own.endswith("." + each.removeprefix(_PREFIX))]
    return alike[0] if len(alike) == 1 else key


def _scale(config: Mapping[str, Any], path: Path) -> float:
    for name in _OTHER_METHODS:
        if config.get(name):
            raise UnsupportedError(f"{path}: adapters with {name} are not supported")
    rank, alpha = config.get("r"), config.get("lora_alpha")
    if (
        config.get("peft_type") != "LORA"
        or type(rank) is not int
        or rank < 1
        or not isinstance(alpha, int | float)
    ):
        raise FormatError(f"{path}: expected peft_type 'LORA', a rank 'r' and a number 'lora_alpha'")
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
