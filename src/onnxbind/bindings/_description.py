"""All that a binding needs to know about a model, worked out once for every language.

A language only spells this. Each part is worked out when it is first asked for, so the graph is read only for
a model that needs it.
"""

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeAlias

import attrs
from onnx import ModelProto

from onnxbind._util import StrPath, data_folder, naming, printable
from onnxbind.bindings._checks import Check, checks_of
from onnxbind.errors import FormatError, UnsupportedError
from onnxbind.graphs import (
    MAP_OPERATORS,
    inferred_outputs,
    load_model,
    lower_containers,
    model_nodes,
    naming_file,
    read_external_data,
)
from onnxbind.sessions import StateRecipe, StreamRecipe
from onnxbind.typeinfo import (
    METADATA_KEY,
    Choices,
    MapInfo,
    OptionalInfo,
    Signature,
    TensorInfo,
    TypeInfo,
    levels,
    read_signature,
    signature_in_bytes,
    signature_of,
    stated_constraints,
    without_optional,
)
from onnxbind.values import (
    TensorForm,
    boxes_scalars,
    constraint_notes,
    is_container,
    original_signature,
    record_of,
)

Bindable: TypeAlias = StrPath | bytes | ModelProto | Signature


class BoundField(NamedTuple):
    """An input or an output. `notes` are its constraints in words, the derived ones too."""

    side: str
    name: str
    info: TypeInfo | None
    notes: list[str]
    checks: list[Check]
    has_default: bool = False

    @property
    def may_be_absent(self) -> bool:
        return self.has_default or isinstance(self.info, OptionalInfo)

    @property
    def summary(self) -> str:
        return "; ".join([f"{self.name}: {self.info or 'any type'}", *self.notes])

    def refusal(self, cause: str) -> UnsupportedError:
        what = f"the {self.side} {self.name!r} of type {self.info or 'unknown'}"
        return UnsupportedError(printable(f"{what} cannot be bound: {cause}"))


class StatePair(NamedTuple):
    """An input that a stream feeds from an output. `tensor` is None for a container, which starts empty."""

    input: BoundField
    output: BoundField
    tensor: StateRecipe | None


class StreamDescription(NamedTuple):
    """`inputs` and `outputs` are those of a step. The stream sets `switch` once it has a cache."""

    inputs: list[BoundField]
    outputs: list[BoundField]
    states: list[StatePair]
    switch: BoundField | None


class TensorsFile(NamedTuple):
    """The form of a model that has only tensors, and the tensors that stand for each container.

    `model` has all its weights inside. It is None if the model that was given has that form already.
    """

    signature: Signature
    inputs: dict[str, TensorForm]
    outputs: dict[str, TensorForm]
    model: ModelProto | None


class Description:
    """With `as_tensors`, a model that `edit --tensors-only` wrote is described by its original types."""

    def __init__(self, source: Bindable, *, as_tensors: bool) -> None:
        self._folder = data_folder(source) if isinstance(source, str | os.PathLike) else None
        self._source = source
        if isinstance(source, str | os.PathLike) and not os.path.isfile(source):  # A pipe is read only once.
            self._source = Path(source).read_bytes()
            with naming(source):
                self._given = signature_in_bytes(self._source)
        else:
            self._given = _signature_of(source)
        self.signature = self._given
        original = original_signature(self._given) if as_tensors else None
        if original is not None:
            labels = self._given.constraints.labels
            constraints = attrs.evolve(original.constraints, labels=labels, derived=True)
            self.signature = attrs.evolve(original, constraints=constraints)
        self.labels = _among(self.signature.constraints.labels, self.signature.outputs)
        self.columns = _among(self.signature.constraints.columns, self.signature.inputs)

    @cached_property
    def inputs(self) -> list[BoundField]:
        """The inputs that a call must give, then those that have a default."""
        signature = self.signature
        types = signature.inputs | signature.overridable
        stated = stated_constraints(signature)
        return [
            BoundField(
                "input",
                name,
                info,
                constraint_notes(name, types, signature.constraints),
                checks_of(name, types, stated),
                has_default=name in signature.overridable,
            )
            for name, info in types.items()
        ]

    @cached_property
    def outputs(self) -> list[BoundField]:
        """The outputs, with the types that the model declares."""
        types = self.signature.outputs
        constraints = self.signature.constraints
        return [
            BoundField("output", name, info, constraint_notes(name, types, constraints), [])
            for name, info in types.items()
        ]

    @cached_property
    def typed_outputs(self) -> list[BoundField]:
        """The outputs, with the inferred type for each that the model leaves without one."""
        return [field._replace(info=field.info or self._inferred.get(field.name)) for field in self.outputs]

    def has_map_of_tensors(self, field: BoundField) -> bool:
        """Whether a field has a map whose values are no scalars, which no runtime holds."""
        for level in levels(field.info):
            if not isinstance(level, MapInfo):
                continue
            if not isinstance(level.value, TensorInfo):
                return True
            if level.value.shape and not boxes_scalars(level):
                # The operators that know maps take scalars, whatever shape an exporter has declared.
                nodes = [] if self._model is None else model_nodes(self._model)
                return not any(node.op_type in MAP_OPERATORS for node in nodes)
        return False

    def stream(self, bound: Iterable[BoundField], *, with_sizes: bool = True) -> StreamDescription | None:
        """The stream, if a session's would find pairs, and each state is among the `bound` inputs.

        A language that has a stream of its own needs no sizes.
        """
        recipe = StreamRecipe(self.signature, lambda: self._model, self._folder)
        inputs = {field.name: field for field in bound}
        if not recipe.pairs or not inputs.keys() >= set(recipe.pairs.values()):
            return None
        outputs = {field.name: field for field in self.typed_outputs}
        tensors = recipe.tensor_states() if with_sizes else {}
        states = [
            StatePair(inputs.pop(name), outputs.pop(output), tensors.get(name))
            for output, name in recipe.pairs.items()
        ]
        if any(_kinds(state.input.info) != _kinds(state.output.info) for state in states):
            return None  # Its second call could not work.
        switch = None if recipe.switch is None else inputs.pop(recipe.switch)
        fed = [field for field in inputs.values() if not field.has_default]
        return StreamDescription(fed, list(outputs.values()), states, switch)

    @cached_property
    def tensors_file(self) -> TensorsFile:
        """The model for a runtime that carries only tensors."""
        fields = [*self.inputs, *self.typed_outputs]
        containers = [field for field in fields if is_container(field.info)]
        signature = self._given
        lowered = None
        if containers and self.signature is self._given:
            if self._model is None:
                raise containers[0].refusal(
                    "its tensors-only form is made from the nodes, so give the .onnx file"
                )
            lowered = ModelProto()
            lowered.CopyFrom(self._model)
            lower_containers(lowered)
            assert not isinstance(self._source, Signature)
            with naming_file(self._source):
                read_external_data(lowered, self._folder)
            signature = signature_of(lowered)
        record = record_of(signature)
        outputs = {name: info or self._inferred.get(name) for name, info in signature.outputs.items()}
        signature = attrs.evolve(signature, outputs=outputs)
        if record is None:
            return TensorsFile(signature, {}, {}, None)
        return TensorsFile(signature, record.inputs, record.outputs, lowered)

    @cached_property
    def _model(self) -> ModelProto | None:
        """The model without its external data. A signature has none, and a `.ort` file hides it."""
        source = self._source
        if isinstance(source, Signature):
            return None
        try:
            return load_model(source, external_data=False)
        except FormatError:
            return None

    @cached_property
    def _inferred(self) -> dict[str, TypeInfo | None]:
        return {} if self._model is None else inferred_outputs(self._model)


def _signature_of(source: Bindable) -> Signature:
    if isinstance(source, Signature):
        return source
    if isinstance(source, str | os.PathLike):
        return read_signature(source)
    return Signature.from_model(source, derive=True)


def _among(lists: Mapping[str, Choices], names: Iterable[str]) -> dict[str, Choices]:
    return {name: lists[name] for name in names if name in lists}


def _kinds(info: TypeInfo | None) -> list[object]:
    """What a present value of a type is made of, whatever its shape."""
    return [
        (type(level), getattr(level, "key_type", None), getattr(level, "element_type", None))
        for level in levels(without_optional(info))
    ]


def stated_digest(signature: Signature) -> int | None:
    """The 32-bit FNV-1a hash of the constraints that a model states, as they stand in its metadata."""
    text = signature.metadata.properties.get(METADATA_KEY)
    if text is None:
        return None
    digest = 0x811C9DC5
    for byte in text.encode(errors="replace"):
        digest = (digest ^ byte) * 0x01000193 % 2**32
    return digest
