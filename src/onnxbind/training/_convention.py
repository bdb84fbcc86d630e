"""How a training artifact tells the session which of its inputs and outputs are not the caller's.

Each model carries one JSON object, with a format version and a role, in its metadata.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
from attrs import validators
from onnx import ModelProto

from onnxbind.errors import FormatError

FORMAT = 1
METADATA_KEY = "onnxbind.training"

TRAINING_FILE = "training_model.onnx"
EVAL_FILE = "eval_model.onnx"
OPTIMIZER_FILE = "optimizer_model.onnx"
CHECKPOINT_FILE = "checkpoint"


def write_stamp(model: ModelProto, role: str, fields: Mapping[str, Any]) -> None:
    remove_stamp(model)
    model.metadata_props.add(key=METADATA_KEY, value=json.dumps({"format": FORMAT, "role": role, **fields}))


def remove_stamp(model: ModelProto) -> None:
    for index in reversed(range(len(model.metadata_props))):
        if model.metadata_props[index].key == METADATA_KEY:
            del model.metadata_props[index]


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


_TEXT = validators.instance_of(str)
_NAME_MAP = validators.deep_mapping(_TEXT, _TEXT, validators.instance_of(dict))


def _names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(names)


@attrs.frozen
class Layout:
    """The inputs and outputs of a training graph that the session supplies and keeps.

    `parameters` are inputs, in buffer order. `gradients` maps each trainable one to the output that
    holds this step's gradient, and `statistics` maps each running statistic to the output that holds
    its next value. `random_key` is the input from which dropout masks are derived.
    """

    parameters: tuple[str, ...] = attrs.field(converter=_names, validator=validators.deep_iterable(_TEXT))
    gradients: Mapping[str, str] = attrs.field(factory=dict, validator=_NAME_MAP)
    statistics: Mapping[str, str] = attrs.field(factory=dict, validator=_NAME_MAP)
    random_key: str | None = attrs.field(default=None, validator=validators.optional(_TEXT))

    @property
    def inputs(self) -> list[str]:
        return [*self.parameters, *([self.random_key] if self.random_key else [])]

    @property
    def outputs(self) -> list[str]:
        return [*self.gradients.values(), *self.statistics.values()]

    def stamp(self, model: ModelProto) -> None:
        write_stamp(model, "training", attrs.asdict(self))

    @classmethod
    def of(cls, model: ModelProto) -> "Layout | None":
        """The layout that `model` was stamped with, checked against its graph."""
        fields = read_stamp(model, "training")
        if fields is None:
            return None
        try:
            layout = cls(**fields)
        except TypeError:
            raise FormatError(f"its metadata entry {METADATA_KEY!r} is damaged") from None
        for kind, named, present in (
            ("input", layout.inputs, {value.name for value in model.graph.input}),
            ("output", layout.outputs, {value.name for value in model.graph.output}),
            ("parameter", [*layout.gradients, *layout.statistics], set(layout.parameters)),
        ):
            for name in named:
                if name not in present:
                    raise FormatError(f"its metadata names the {kind} {name!r}, which the graph lacks")
                present.remove(name)
        return layout
