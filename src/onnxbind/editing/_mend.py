"""Declaring what the audit observes, and the types without which a runtime refuses the model."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from onnx import ModelProto

from onnxbind._util import printable
from onnxbind.auditing import Observation, observe
from onnxbind.editing._bench import Bench, failed
from onnxbind.editing._constraints import restated
from onnxbind.editing._declaring import declare, declare_outputs, without_chance
from onnxbind.graphs import (
    annotate_types,
    forget_inner_sizes,
    fresh_name,
    nested_graphs,
    state_constraints,
)
from onnxbind.typeinfo import Constraints, Signature, TypeInfo
from onnxbind.values import dimension_names, range_text
from onnxbind.workers import Sizes, Values, dims_of, with_dims

_MOST_AUDITS = 4  # Once axes have names, the next audit may find a formula in them.
_OF_BEHAVIOUR = ("mixed", "unused")  # No declaration mends these.


class Correction(NamedTuple):
    """A declaration that was mended. A call with the sizes in `lost` ran before, and no longer fits."""

    text: str
    lost: Sizes | None = None

    def __str__(self) -> str:
        if self.lost is None:
            return printable(self.text)
        sizes = ", ".join(f"{name} = {size}" for name, size in self.lost.items())
        return printable(f"{self.text}; a call with {sizes} ran before, and no longer fits")


def corrections(source: ModelProto, mended: ModelProto, lost: Mapping[str, Sizes]) -> Iterator[Correction]:
    before = Signature.from_model(source)
    after = Signature.from_model(mended)
    for name, info in after.inputs.items():
        if info != before.inputs[name]:
            yield Correction(
                f"input {name!r} is {info}, and was declared as {before.inputs[name]}", lost.get(name)
            )
    for name, info in after.outputs.items():
        if info != before.outputs[name]:
            yield Correction(
                f"output {name!r} is {info}, and was declared as {before.outputs[name] or 'no type'}"
            )
    for name, ends in after.constraints.ranges.items():
        if ends != before.constraints.ranges.get(name):
            yield Correction(f"dimension {name!r} takes {range_text(ends)}", lost.get(name))
    for name, step in after.constraints.multiples.items():
        if step != before.constraints.multiples.get(name):
            yield Correction(f"dimension {name!r} is a multiple of {step}", lost.get(name))


def with_true_types(bench: Bench, source: ModelProto) -> ModelProto:
    """`source`, or a copy with the types that its nodes give, if the runtime refuses it only for its own."""
    if not bench.load(bench.before, source).failure:
        return source
    model = ModelProto()
    model.CopyFrom(source)
    for graph in nested_graphs(model.graph):
        del graph.value_info[:]
        for value in graph.output:
            value.ClearField("type")
    annotate_types(model)
    for graph, old in zip(nested_graphs(model.graph), nested_graphs(source.graph), strict=True):
        del graph.value_info[:]
        for value, was in zip(graph.output, old.output, strict=True):
            if value.type.HasField("tensor_type") and was.type.HasField("tensor_type"):
                element_type = value.type.tensor_type.elem_type
                value.type.CopyFrom(was.type)
                value.type.tensor_type.elem_type = element_type
    return source if bench.load(bench.before, model).failure else model


class Mender:
    """After `run`, `remaining` says what `check` would still report, and `lost` is as in an `Observation`."""

    def __init__(self, bench: Bench, real: Values | None) -> None:
        self.remaining: list[str] = []
        self._bench = bench
        self._real = real
        self.lost: dict[str, Sizes] = {}

    def run(self, source: ModelProto, *, needs_evidence: bool) -> ModelProto:
        """A copy whose signature is that of its last audit."""
        model = source
        for _ in range(_MOST_AUDITS):
            observation = observe(*self._bench.store.for_workers(model), real=self._real)
            result = observation.audit
            if not result.working_calls:
                causes = [*map(str, result.problems), *result.undecided]
                raise failed(f"works in none of the audit's calls: {causes[0]}")
            audited = model
            model = self._declared(audited, observation)
            if not any(corrections(audited, model, {})):
                break
        untrue = [each for each in result.problems if each.kind not in _OF_BEHAVIOUR]
        if untrue:
            raise failed(f"is still untrue after it is mended: {untrue[0]}")
        if result.undecided and needs_evidence:
            remedy = "give a real call, or turn the check off"
            raise failed(f"the audit cannot judge ({remedy}): {result.undecided[0]}")
        self.remaining = [str(problem) for problem in result.problems]
        self.remaining += [f"could not tell: {text}" for text in result.undecided]
        return audited

    def _declared(self, source: ModelProto, observation: Observation) -> ModelProto:
        before = Signature.from_model(source)
        observed = observation.audit.observed
        names = _plain_names(observed, observation.unnamed)
        for subject, sizes in observation.lost.items():
            self.lost.setdefault(names.get(subject, subject), sizes)

        def named(info: TypeInfo | None) -> TypeInfo | None:
            return with_dims(info, lambda _, dim: names.get(dim, dim) if isinstance(dim, str) else dim)

        model = ModelProto()
        model.CopyFrom(source)
        for value in model.graph.input:
            info = named(observed.inputs.get(value.name))
            if info is not None and info != before.inputs[value.name]:
                declare(value, info, before.inputs[value.name])
                forget_inner_sizes(model.graph)
        outputs = {name: named(info) for name, info in observed.outputs.items()}
        declare_outputs(
            model, without_chance(model, outputs, is_varied=not observation.audit.undecided, is_audited=True)
        )
        state_constraints(model, Constraints())
        after = Signature.from_model(model)
        found = _found_constraints(Signature.from_model(source, derive=True), observed, names, after)
        state_constraints(model, restated(before, after, found, {}, {}))
        return model


def _plain_names(observed: Signature, unnamed: frozenset[str]) -> dict[str, str]:
    """A name for each axis that the audit calls `x[1]`: N for a first axis, and else `x_1`."""
    used = dimension_names(observed.inputs.values())
    taken = {*used, *observed.inputs, *dimension_names(observed.outputs.values())}
    firsts = {dim for info in observed.inputs.values() for dim in dims_of(info)[:1]}
    names = {}
    for name in used:
        if name in unnamed:
            identifier = re.sub(r"\W|^(?=\d)", "_", name.removesuffix("]"), flags=re.ASCII)
            names[name] = fresh_name("N" if name in firsts else identifier, taken)
    return names


def _found_constraints(
    known: Signature, observed: Signature, names: Mapping[str, str], after: Signature
) -> Constraints:
    """The ranges and multiples that the audit found, and that were neither stated nor proven before."""
    dims = dimension_names(after.inputs.values())
    sections: dict[str, Any] = {}
    for section in ("ranges", "multiples"):
        old = getattr(known.constraints, section)
        found = {
            name: item
            for name, item in getattr(observed.constraints, section).items()
            if item != old.get(name)
        }
        sections[section] = {
            names.get(name, name): item for name, item in found.items() if names.get(name, name) in dims
        }
    return Constraints(**sections)
