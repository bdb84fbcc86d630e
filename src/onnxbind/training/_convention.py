"""How a training artifact tells the session which of its inputs and outputs are not the caller's.

Each model carries one JSON object, with a format version and a role, in its metadata.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from attrs import validators
from onnx import ModelProto

from onnxbind.errors import FormatError
from onnxbind.graphs import remove_metadata

FORMAT = 3  # The newest. A model is stamped with the oldest format that can describe it.
METADATA_KEY = "onnxbind.training"
ADAPTED_KEY = (
    "onnxbind.adapted"  # In an export: digests of the adapters that it contains, and of their bases.
)

TRAINING_FILE = "training_model.onnx"
EVAL_FILE = "eval_model.onnx"
OPTIMIZER_FILE = "optimizer_model.onnx"
CHECKPOINT_FILE = "checkpoint"
FILES = (TRAINING_FILE, EVAL_FILE, OPTIMIZER_FILE, CHECKPOINT_FILE)

CLASS_LOSSES = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")  # Their second input is the labels.

# A step's key for dropout is SplitMix64 of a seed and a count. This is what that adds,
# then each round's shift and factor.
INCREMENT = 0x9E3779B97F4A7C15
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


def write_stamp(model: ModelProto, role: str, fields: Mapping[str, Any], *, version: int = 1) -> None:
    remove_stamp(model)
    model.metadata_props.add(key=METADATA_KEY, value=json.dumps({"format": version, "role": role, **fields}))


def remove_stamp(model: ModelProto) -> None:
    remove_metadata(model, METADATA_KEY)


def read_stamp(model: ModelProto, role: str) -> dict[str, Any] | None:
    """The fields of the model's stamp, which must be that of `role`; None if it has no stamp."""
    text = next((entry.value for entry in model.metadata_props if entry.key == METADATA_KEY), None)
    if text is None:
        return None
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or type(version := fields.pop("format", None)) is not int or version < 1:
        raise FormatError(f"its metadata entry {METADATA_KEY!r} is damaged")
    if version > FORMAT:
        raise FormatError(
            f"it has artifact format {version}, and this onnxbind reads up to {FORMAT}; upgrade"
        )
    if (found := fields.pop("role", None)) != role:
        raise FormatError(f"expected the {role} model, but this is the {found!r} model")
    return fields


def adapted_marks(model: ModelProto) -> list[str]:
    return [
        mark for entry in model.metadata_props if entry.key == ADAPTED_KEY for mark in entry.value.split()
    ]


def adapter_mark(modules: Iterable[Iterable[Any]]) -> str:
    """Of each module's A and B. Their names, order and scale do not count, since a file may have others."""
    parts = (b"".join(np.asarray(half, np.float32).tobytes() for half in halves) for halves in modules)
    return hashlib.sha256(b"".join(sorted(hashlib.sha256(part).digest() for part in parts))).hexdigest()


def base_mark(name: str) -> str:
    """A digest, so that an export does not show a folder's path."""
    return hashlib.sha256(ascii(os.path.realpath(name) if os.path.isdir(name) else name).encode()).hexdigest()


_TEXT = validators.instance_of(str)
_NUMBER = validators.instance_of((int, float))
_OPTIONAL_TEXT = validators.optional(_TEXT)
_NAMES = validators.deep_iterable(_TEXT, validators.instance_of((list, tuple)))


def _mapping_to(value: Any) -> Any:
    return validators.deep_mapping(_TEXT, value, validators.instance_of(dict))


def _as_tuple(items: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(items)


def _check_size(_: object, __: object, size: object) -> None:
    if size not in ("batch", "sequence") and not (type(size) is int and size >= 0):
        raise ValueError(f"{size!r} is not a size")


@attrs.frozen
class Fill:
    """What the session feeds for an input that a step leaves out.

    `value` is "ones", "zeros" or "positions", which count from 0 along the last axis. In `shape`, "batch"
    and "sequence" stand for the sizes of the tokens.
    """

    value: str = attrs.field(validator=validators.in_(("ones", "zeros", "positions")))
    shape: tuple[int | str, ...] = attrs.field(
        converter=_as_tuple, validator=validators.deep_iterable(_check_size)
    )


@attrs.frozen
class SavedModule:
    """The parameters of a layer that is trained whole. A `transposed` weight is not laid out as PyTorch's."""

    weight: str = attrs.field(validator=_TEXT)
    bias: str | None = attrs.field(validator=_OPTIONAL_TEXT)
    transposed: bool = attrs.field(default=False, validator=validators.instance_of(bool))

    @property
    def names(self) -> list[str]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]


def _saved_modules(modules: Mapping[str, Any]) -> Mapping[str, SavedModule]:
    return {
        name: module if isinstance(module, SavedModule) else SavedModule(**module)
        for name, module in dict(modules).items()
    }


@attrs.frozen
class Adapters:
    """A model's LoRA adapters, and what peft's files need besides.

    Attributes:
        modules: Each PyTorch module's A and B, laid out as in peft. If the graph has a module in several
            parts, each has its own rows of B, and they follow A in their order.
        saved: The layers that peft calls `modules_to_save`.
        obstacles: For each module that peft would compute otherwise, the reason.
        base_model: The name or folder of the PyTorch model.
        model_class: The class of transformers that opens it.
    """

    rank: int = attrs.field(validator=validators.instance_of(int))
    alpha: float = attrs.field(validator=_NUMBER)
    dropout: float = attrs.field(validator=_NUMBER)
    modules: Mapping[str, Sequence[str]] = attrs.field(
        validator=_mapping_to(validators.and_(_NAMES, validators.min_len(2)))
    )
    saved: Mapping[str, SavedModule] = attrs.field(factory=dict, converter=_saved_modules)
    obstacles: Mapping[str, str] = attrs.field(factory=dict, validator=_mapping_to(_TEXT))
    base_model: str | None = attrs.field(default=None, validator=_OPTIONAL_TEXT)
    model_class: str | None = attrs.field(default=None, validator=_OPTIONAL_TEXT)

    @property
    def names(self) -> list[str]:
        """The parameters that peft's files hold."""
        groups = [*self.modules.values(), *(module.names for module in self.saved.values())]
        return [name for group in groups for name in group]


def _fills(fills: Mapping[str, Any]) -> Mapping[str, Fill]:
    return {name: fill if isinstance(fill, Fill) else Fill(**fill) for name, fill in dict(fills).items()}


def _adapters(adapters: Any) -> Adapters | None:
    if adapters is None or isinstance(adapters, Adapters):
        return adapters
    return Adapters(**adapters)


_FIELDS_OF_FORMAT_1 = ("parameters", "gradients", "statistics", "random_key")
_LORA_FIELDS_OF_FORMAT_2 = ("rank", "alpha", "dropout", "modules")


@attrs.frozen
class GraphRoles:
    """The inputs and outputs of a training graph that the session supplies and keeps.

    Attributes:
        parameters: The inputs that a checkpoint holds, in buffer order.
        gradients: For each trainable parameter, the output that holds this step's gradient.
        statistics: For each running statistic, the output that holds its next value.
        random_key: The input from which dropout masks are derived.
        counts: Scalar outputs. The mean loss divides by "labels", or by "weight" if classes have weights.
            The eval model has its own `counts`, where "correct" counts the labels that it got right.
        fills: The inputs that a step may leave out.
        tokens: The input whose sizes the `fills` take.
        aliases: Each parameter's names in PyTorch.
        lora: The adapters, if there are any.
        paired: Whether rows 0 and 1 of a batch are one sample, and so on.
        base: A digest of the weights that the checkpoint does not hold.
    """

    parameters: tuple[str, ...] = attrs.field(converter=_as_tuple, validator=_NAMES)
    gradients: Mapping[str, str] = attrs.field(factory=dict, validator=_mapping_to(_TEXT))
    statistics: Mapping[str, str] = attrs.field(factory=dict, validator=_mapping_to(_TEXT))
    random_key: str | None = attrs.field(default=None, validator=_OPTIONAL_TEXT)
    counts: Mapping[str, str] = attrs.field(factory=dict, validator=_mapping_to(_TEXT))
    fills: Mapping[str, Fill] = attrs.field(factory=dict, converter=_fills)
    tokens: str = attrs.field(default="input_ids", validator=_TEXT)
    aliases: Mapping[str, Sequence[str]] = attrs.field(factory=dict, validator=_mapping_to(_NAMES))
    lora: Adapters | None = attrs.field(default=None, converter=_adapters)
    paired: bool = False
    base: str | None = attrs.field(default=None, validator=_OPTIONAL_TEXT)

    @property
    def inputs(self) -> list[str]:
        return [*self.parameters, *filter(None, [self.random_key])]

    @property
    def outputs(self) -> list[str]:
        return [*self.gradients.values(), *self.statistics.values(), *self.counts.values()]

    def stamp(self, model: ModelProto) -> None:
        defaults = attrs.asdict(GraphRoles(()))
        fields = {
            name: value
            for name, value in attrs.asdict(self).items()
            if name in _FIELDS_OF_FORMAT_1 or value != defaults[name]
        }
        version = 1 if len(fields) == len(_FIELDS_OF_FORMAT_1) else 2
        if self.lora is not None:
            lora = fields["lora"].items()
            fields["lora"] = {
                name: value for name, value in lora if value or name in _LORA_FIELDS_OF_FORMAT_2
            }
            has_parts = any(len(names) > 2 for names in self.lora.modules.values())
            if has_parts or len(fields["lora"]) > len(_LORA_FIELDS_OF_FORMAT_2):
                version = 3
        if "weight" in self.counts:
            version = 3
        write_stamp(model, "training", fields, version=version)

    @classmethod
    def of(cls, model: ModelProto) -> "GraphRoles | None":
        """The roles that `model` was stamped with, checked against its graph."""
        fields = read_stamp(model, "training")
        if fields is None:
            return None
        try:
            roles = cls(**fields)
        except (TypeError, ValueError):
            raise FormatError(f"its metadata entry {METADATA_KEY!r} is damaged") from None
        inputs = [*roles.inputs, *roles.fills]
        if roles.fills:
            inputs.append(roles.tokens)
        _require("input", inputs, [value.name for value in model.graph.input])
        _require("output", roles.outputs, [value.name for value in model.graph.output])
        _require("parameter", [*roles.gradients, *roles.statistics], roles.parameters)
        if roles.lora is not None:
            _require("adapter", roles.lora.names, roles.parameters)
        return roles


def _require(kind: str, names: Iterable[str], present: Iterable[str]) -> None:
    """Each of `names` must be present, and named only once."""
    unclaimed = set(present)
    for name in names:
        if name not in unclaimed:
            raise FormatError(f"its metadata names the {kind} {name!r}, which the graph lacks")
        unclaimed.remove(name)


def mixed(number: int) -> int:
    """SplitMix64's output for the state `number`: each bit depends on all of the state's."""
    number = (number + INCREMENT) % 2**64
    for shift, factor in ROUNDS:
        number = (number ^ number >> shift) * factor % 2**64
    return number


def unmixed(number: int) -> int:
    """The inverse of `mixed`."""
    for shift, factor in reversed(ROUNDS):
        number = number * pow(factor, -1, 2**64) % 2**64
        number ^= number >> shift ^ number >> 2 * shift
    return (number - INCREMENT) % 2**64
