"""How the inputs and outputs of two models line up, and one call as each of them takes it."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import attrs
import numpy as np

from onnxbind._util import listed
from onnxbind.comparing._losses import losses
from onnxbind.errors import Problem, ValidationError
from onnxbind.typeinfo import (
    Constraints,
    ElementType,
    MapInfo,
    OptionalInfo,
    SequenceInfo,
    Signature,
    TensorInfo,
    TypeInfo,
    fixed_size,
    stated_in,
)
from onnxbind.values import coerce
from onnxbind.workers import Values


class Boundary:
    """`inputs` and `outputs` map A's names to B's. `signature` is that of a call that both models take.

    `losses` says what a caller of B would miss in A.
    """

    def __init__(self, a: Signature, b: Signature) -> None:
        self.notes: list[str] = []
        self._signatures = {"a": a, "b": b}
        self.inputs = self._line_up(a.inputs, b.inputs, "input")
        self.outputs = self._line_up(a.outputs, b.outputs, "output")
        if not self.outputs:
            expected = f"an output that B also has ({listed(b.outputs)})"
            raise ValidationError(Problem("outputs of A", expected, listed(a.outputs)))
        self._in_call = {theirs: ours for ours, theirs in self.inputs.items()}
        self.signature = self._joint_signature(a, b)
        self.optional = [name for name in self.signature.inputs if self._is_optional(name)]
        self.losses = losses(a, b, self.inputs, self.outputs)

    def names(self, letter: str) -> dict[str, str]:
        """The call's name for each input of one model."""
        renamed = self._in_call if letter == "b" else {}
        return {name: renamed.get(name, name) for name in self._signatures[letter].inputs}

    def _is_optional(self, name: str) -> bool:
        ours = self._signatures["a"].inputs.get(name)
        theirs = self._signatures["b"].inputs.get(self.inputs.get(name, name))
        return all(isinstance(info, OptionalInfo | None) for info in (ours, theirs))

    def feeds(self, letter: str, call: Values) -> dict[str, Any]:
        """The call under one model's names and in its types."""
        signature = self._signatures[letter]
        feeds = {}
        for name, info in {**signature.inputs, **signature.overridable}.items():
            given = self._in_call.get(name, name) if letter == "b" else name
            if given not in call:
                continue
            try:
                feeds[name] = _converted(call[given], info)
            except ValidationError as error:
                raise error.under(f"model {letter.upper()}, input {name!r}") from None
        return feeds

    def _line_up(self, ours: Collection[str], theirs: Collection[str], what: str) -> dict[str, str]:
        partners = {name: name for name in ours if name in theirs}
        only_ours = [name for name in ours if name not in theirs]
        only_theirs = [name for name in theirs if name not in ours]
        if len(only_ours) == len(only_theirs):
            for name, partner in zip(only_ours, only_theirs, strict=True):
                partners[name] = partner
                self.notes.append(f"A's {what} {name!r} is taken for B's {partner!r}, by its position")
            return {name: partners[name] for name in ours}
        for letter, names in (("A", only_ours), ("B", only_theirs)):
            if names:
                consequence = ", which is not compared" if what == "output" else ""
                self.notes.append(f"only {letter} has the {what} {listed(names)}{consequence}")
        return partners

    def _joint_signature(self, a: Signature, b: Signature) -> Signature:
        inputs = dict(a.inputs)
        for name, info in b.inputs.items():
            ours = self._in_call.get(name, name)
            inputs[ours] = _joint_type(inputs.get(ours), info)
        in_call = dict(self._in_call)
        for ours, theirs in self.inputs.items():
            in_call |= dict(zip(_dims(b.inputs[theirs]), _dims(inputs[ours]), strict=False))
        return Signature(inputs, {}, a.overridable, b.metadata, constraints=_joint_constraints(a, b, in_call))


def _dims(info: TypeInfo | None) -> list[Any]:
    return list(getattr(info, "shape", None) or ())


def _joint_constraints(a: Signature, b: Signature, in_call: Mapping[Any, Any]) -> Constraints:
    """`in_call` renames B's inputs and dimensions. B's categories hold, since A is to take B's calls."""

    def theirs(section: Mapping[str, Any]) -> dict[str, Any]:
        renamed = {in_call.get(name, name): item for name, item in section.items()}
        return {name: item for name, item in renamed.items() if isinstance(name, str)}

    ours = a.constraints
    ranges = dict(ours.ranges)
    for name, bounds in theirs(b.constraints.ranges).items():
        ranges[name] = _overlap(ranges.get(name, bounds), bounds)
    multiples = dict(ours.multiples)
    for name, multiple in theirs(b.constraints.multiples).items():
        multiples[name] = math.lcm(multiples.get(name, 1), multiple)
    return Constraints(
        ranges=ranges,
        multiples=multiples,
        columns=theirs(b.constraints.columns) | ours.columns,
        categories=theirs(b.constraints.categories),
        keys=theirs(b.constraints.keys),
        lenient=frozenset(in_call.get(name, name) for name in b.constraints.lenient),
        derived=not stated_in(b.metadata.properties).categories,
    )


def _overlap(ours: tuple[Any, Any], theirs: tuple[Any, Any]) -> tuple[Any, Any]:
    lows = [bound for bound in (ours[0], theirs[0]) if bound is not None]
    highs = [bound for bound in (ours[1], theirs[1]) if bound is not None]
    return max(lows, default=None), min(highs, default=None)


def _joint_type(ours: TypeInfo | None, theirs: TypeInfo | None) -> TypeInfo | None:
    """The wider element type, with each size that either model fixes."""
    if not (isinstance(ours, TensorInfo) and isinstance(theirs, TensorInfo)):
        return ours or theirs
    element_type = _joint_element_type(ours.element_type, theirs.element_type)
    if ours.shape is None or theirs.shape is None or len(ours.shape) != len(theirs.shape):
        return TensorInfo(element_type, theirs.shape if ours.shape is None else ours.shape)
    shape = []
    for our_dim, their_dim in zip(ours.shape, theirs.shape, strict=True):
        only_they_fix = fixed_size(our_dim) is None and fixed_size(their_dim) is not None
        shape.append(their_dim if only_they_fix else our_dim)
    return TensorInfo(element_type, tuple(shape))


def _joint_element_type(ours: ElementType, theirs: ElementType) -> ElementType:
    if ours.is_floating and theirs.is_floating:
        return max(ours, theirs, key=lambda each: each.bits or 0)
    # Of two other types, the values must fit the one that holds fewer.
    return min(ours, theirs, key=lambda each: (each.is_floating, each.bits or 0))


def _converted(value: Any, info: TypeInfo | None) -> Any:
    match info:
        case OptionalInfo(element) if value is not None:
            return _converted(value, element)
        case SequenceInfo(element) if isinstance(value, list):
            return [_converted(item, element) for item in value]
        case MapInfo(_, element) if isinstance(value, Mapping):
            return {key: _converted(item, element) for key, item in value.items()}
        case TensorInfo() if isinstance(value, np.ndarray) and value.dtype != info.element_type.dtype:
            as_python = np.asarray(value.tolist()).reshape(value.shape)
            return coerce(as_python, attrs.evolve(info, shape=None))
    return value
