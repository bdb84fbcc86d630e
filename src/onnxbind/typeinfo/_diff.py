"""What changed between two signatures. Inputs may only widen, and outputs only narrow."""

from collections.abc import Mapping
from typing import Literal, Protocol, TypeAlias

import attrs

from onnxbind._util import and_more, printable, public
from onnxbind.typeinfo._constraints import Constraints
from onnxbind.typeinfo._diff_constraints import Difference, Shared, constraint_changes
from onnxbind.typeinfo._diff_metadata import denotation_changes, metadata_changes
from onnxbind.typeinfo._diff_sizes import Axis, unmet, without
from onnxbind.typeinfo._dims import fixed_size, is_anonymous
from onnxbind.typeinfo._metadata import ModelMetadata
from onnxbind.typeinfo._types import (
    Dim,
    MapInfo,
    OpaqueInfo,
    OptionalInfo,
    SequenceInfo,
    SparseTensorInfo,
    TensorInfo,
    TypeInfo,
)

_Role: TypeAlias = Literal["input", "output"]
_Types: TypeAlias = Mapping[str, TypeInfo | None]


class _Interface(Protocol):
    """The types and the metadata of a `Signature`."""

    @property
    def inputs(self) -> dict[str, TypeInfo | None]: ...

    @property
    def outputs(self) -> dict[str, TypeInfo | None]: ...

    @property
    def overridable(self) -> dict[str, TypeInfo | None]: ...

    @property
    def metadata(self) -> ModelMetadata: ...


# Each pair is what a type does when it narrows, and when it widens.
_DIRECTED = (
    ("type-declared", "type-dropped"),
    ("made-required", "made-optional"),
    ("rank-fixed", "rank-freed"),
    ("size-fixed", "size-freed"),
    ("dims-tied", "dims-untied"),
)

# Every rule's id, and whether it breaks a caller. The ids are public: they never change.
RULES: dict[str, bool] = {
    "input-added": True,
    "optional-input-added": False,
    "input-removed": True,
    "input-renamed": True,
    "inputs-reordered": True,
    "default-lost": True,
    "default-added": False,
    "overridable-added": False,
    "overridable-removed": True,
    "output-added": False,
    "output-removed": True,
    "output-renamed": True,
    "outputs-reordered": True,
    "kind-changed": True,
    "element-type-changed": True,
    "key-type-changed": True,
    "rank-changed": True,
    "size-changed": True,
    **{
        f"{role}-{change}": (role == "input") == (change == narrowing)
        for narrowing, widening in _DIRECTED
        for role in ("input", "output")
        for change in (narrowing, widening)
    },
    "range-narrowed": True,
    "range-widened": False,
    "columns-changed": True,
    "columns-stated": False,
    "columns-dropped": True,  # A table would now be taken in its own order.
    "labels-changed": True,
    "labels-stated": False,
    "labels-dropped": False,
    "category-removed": True,  # Where the model ignores it, a caller gets another result and no error.
    "category-added": False,
    "categories-enforced": True,
    "categories-relaxed": False,
    "categories-stated": False,
    "categories-dropped": False,
    "key-removed": True,
    "key-added": False,
    "keys-stated": False,
    "keys-dropped": False,
    "multiple-narrowed": True,
    "multiple-widened": False,
    "opset-raised": True,
    "opset-lowered": False,
    "opset-added": True,
    "opset-removed": False,
    "ir-version-raised": True,
    "ir-version-lowered": False,
    "image-metadata-changed": True,
    "metadata-changed": False,
    "metadata-added": False,
    "denotation-changed": True,
    "denotation-stated": False,
}


@public
@attrs.frozen
class Change:
    """One difference between two signatures, as `Signature.diff` gives it.

    `rule` is a stable id, such as `input-size-fixed`. `path` is the name of the input or output, with
    `[*]` for each step into a sequence or map and `[:, 2]` for a column; or else that of a dimension, a
    domain or a metadata entry. `breaking` tells whether a caller of the old model may fail.
    """

    rule: str
    path: str
    breaking: bool
    message: str

    def __str__(self) -> str:
        return printable(f"{self.message} [{self.rule}]")


def diff(
    old: _Interface, new: _Interface, old_constraints: Constraints, new_constraints: Constraints
) -> list[Change]:
    """The changes from `old` to `new`, the breaking ones first."""
    comparison = _SignatureComparison(both_complete=old.metadata.complete and new.metadata.complete)
    inputs = comparison.compare_inputs(old, new)
    outputs = comparison.compare_outputs(old.outputs, new.outputs)
    comparison.compare_sizes()
    shared = Shared(inputs, outputs, comparison.axes["input"])
    comparison.differences += constraint_changes(old_constraints, new_constraints, shared)
    comparison.differences += metadata_changes(old.metadata, new.metadata)
    changes = [
        Change(rule, path, RULES[rule], text) for rule, path, text in dict.fromkeys(comparison.differences)
    ]
    return sorted(changes, key=lambda change: not change.breaking)


class _SignatureComparison:
    def __init__(self, *, both_complete: bool) -> None:
        self._both_complete = both_complete
        self.differences: list[Difference] = []
        self.axes: dict[_Role, list[Axis]] = {"input": [], "output": []}

    def _report(self, rule: str, role: _Role, path: str, what: str) -> None:
        self.differences.append(Difference(rule, path, f"{role} {path!r} {what}"))

    def compare_inputs(self, old: _Interface, new: _Interface) -> dict[str, str]:
        """Gives the new name of each input that is still there."""
        before, after = old.inputs | old.overridable, new.inputs | new.overridable
        successors = {name: name for name in before if name in after}
        successors |= _renamings(old.inputs, new.inputs, taken=set(successors))
        for name in before:
            if name not in successors:
                rule = "input-removed" if name in old.inputs else "overridable-removed"
                self._report(rule, "input", name, "was removed")
                continue
            if name in old.overridable and name in new.inputs:
                self._report("default-lost", "input", name, "has lost its default")
            elif name in old.inputs and name in new.overridable:
                self._report("default-added", "input", name, "now has a default")
            self._compare_pair("input", name, successors[name], before[name], after[successors[name]])
        kept, optional = set(successors.values()), set()
        for name, info in after.items():
            if name in kept:
                continue
            if name in new.overridable:
                self._report("overridable-added", "input", name, "was added, with a default")
            elif isinstance(info, OptionalInfo):
                self._report("optional-input-added", "input", name, f"was added, as {info}")
                optional.add(name)
            else:
                self._report("input-added", "input", name, f"was added, as {_text(info)}, and must be fed")
        # What is already reported as breaking would also shift positions; it is not counted again.
        order = [successors[name] for name in old.inputs if name in successors]
        counted = {*order, *optional}
        self._compare_order("input", order, [name for name in new.inputs if name in counted])
        return successors

    def compare_outputs(self, old: _Types, new: _Types) -> dict[str, str]:
        """Gives the new name of each output that is still there."""
        successors = {name: name for name in old if name in new}
        successors |= _renamings(old, new, taken=set(successors))
        for name in old:
            if name in successors:
                self._compare_pair("output", name, successors[name], old[name], new[successors[name]])
            else:
                self._report("output-removed", "output", name, "was removed")
        kept = set(successors.values())
        for name in new:
            if name not in kept:
                self._report("output-added", "output", name, f"was added, as {_text(new[name])}")
        self._compare_order("output", [successors[name] for name in old if name in successors], list(new))
        return successors

    def _compare_order(self, role: _Role, old: list[str], new: list[str]) -> None:
        positions = {name: position for position, name in enumerate(new)}
        moved = [name for position, name in enumerate(old) if positions.get(name, position) != position]
        if moved:
            others = and_more(len(moved) - 1, ", {} moved too")
            what = f"has another position{others}; callers that go by position get the wrong one"
            self._report(f"{role}s-reordered", role, moved[0], what)

    def _compare_pair(
        self, role: _Role, name: str, new_name: str, old: TypeInfo | None, new: TypeInfo | None
    ) -> None:
        if new_name != name:
            self._report(f"{role}-renamed", role, name, f"is now called {new_name!r}")
        self._compare_types(role, name, old, new, copies=1)
        self.differences += denotation_changes(role, name, old, new, both_complete=self._both_complete)

    def _compare_types(
        self, role: _Role, path: str, old: TypeInfo | None, new: TypeInfo | None, copies: int
    ) -> None:
        def report(rule: str) -> None:
            self._report(rule, role, path, f"was {_text(old)}, and is now {_text(new)}")

        match old, new:
            case None, None:
                pass
            case (None, _) | (_, None):
                report(f"{role}-type-{'declared' if old is None else 'dropped'}")
            case OptionalInfo(before), OptionalInfo(after):
                self._compare_types(role, path, before, after, copies)
            case OptionalInfo(before), _:
                report(f"{role}-made-required")
                self._compare_types(role, path, before, new, copies)
            case _, OptionalInfo(after):
                report(f"{role}-made-optional")
                self._compare_types(role, path, old, after, copies)
            # A container's axes count twice, because a name on one ties the items to one another.
            case SequenceInfo(before), SequenceInfo(after):
                self._compare_types(role, f"{path}[*]", before, after, copies=2)
            case MapInfo(old_key, before), MapInfo(new_key, after):
                if old_key != new_key:
                    report("key-type-changed")
                self._compare_types(role, f"{path}[*]", before, after, copies=2)
            case (TensorInfo(old_element, old_shape), TensorInfo(new_element, new_shape)) | (
                SparseTensorInfo(old_element, old_shape),
                SparseTensorInfo(new_element, new_shape),
            ):
                if old_element != new_element:
                    report("element-type-changed")
                if old_shape is None or new_shape is None:
                    if old_shape != new_shape:
                        report(f"{role}-rank-{'fixed' if old_shape is None else 'freed'}")
                elif len(old_shape) != len(new_shape):
                    report("rank-changed")
                else:
                    pairs = enumerate(zip(old_shape, new_shape, strict=True))
                    self.axes[role] += [Axis(path, number, *dims) for number, dims in pairs] * copies
            case OpaqueInfo(), OpaqueInfo() if old == new:
                pass
            case _:
                report("kind-changed")

    def compare_sizes(self) -> None:
        inputs, outputs = self.axes["input"], self.axes["output"]
        breaking = unmet(inputs, outputs)
        # What would break on the way back is what the new signature gains.
        gained = unmet(_reversed(inputs), _reversed(outputs))
        self._report_axes("input", breaking.inputs, narrows=True)
        self._report_axes("output", breaking.outputs, narrows=False)
        self._report_axes("input", without(_reversed(gained.inputs), breaking.inputs), narrows=False)
        narrowed = without(_reversed(gained.outputs), breaking.outputs + breaking.echoes)
        self._report_axes("output", narrowed, narrows=True)

    def _report_axes(self, role: _Role, axes: list[Axis], *, narrows: bool) -> None:
        holders = self._holders("new" if narrows else "old")
        for axis in axes:
            what = f"axis {axis.number} was {_dim_text(axis.old)}, and is now {_dim_text(axis.new)}"
            if None not in (fixed_size(axis.old), fixed_size(axis.new)):
                rule = "size-changed"
            elif fixed_size(axis.new if narrows else axis.old) is not None:
                rule = f"{role}-size-{'fixed' if narrows else 'freed'}"
            else:
                others = holders[axis.new if narrows else axis.old]
                partner = next((place for other, place in others if other != axis), "other sizes")
                rule = f"{role}-dims-{'tied' if narrows else 'untied'}"
                what += f", {'newly' if narrows else 'no longer'} tied to {partner}"
            self._report(rule, role, axis.path, what)

    def _holders(self, side: Literal["old", "new"]) -> dict[Dim, list[tuple[Axis, str]]]:
        """The axes that have each dimension, and how a message calls them."""
        holders: dict[Dim, list[tuple[Axis, str]]] = {}
        for role, axes in self.axes.items():
            for axis in axes:
                place = f"axis {axis.number} of {role} {axis.path!r}"
                holders.setdefault(getattr(axis, side), []).append((axis, place))
        return holders


def _reversed(axes: list[Axis]) -> list[Axis]:
    return [axis._replace(old=axis.new, new=axis.old) for axis in axes]


def _renamings(old: _Types, new: _Types, taken: set[str]) -> dict[str, str]:
    """Pair a removed name with an added one that is alike, and has its position or has no rival."""
    removed = {name: _likeness(info) for name, info in old.items() if name not in taken}
    added = {name: _likeness(info) for name, info in new.items() if name not in taken}
    pairs = {}
    for before, after in zip(old, new, strict=False):
        if before in removed and removed[before] == added.get(after):
            pairs[before] = after
            del removed[before], added[after]
    groups: dict[str, tuple[list[str], list[str]]] = {}
    for side, names in enumerate((removed, added)):
        for name, likeness in names.items():
            groups.setdefault(likeness, ([], []))[side].append(name)
    return pairs | {gone[0]: come[0] for gone, come in groups.values() if len(gone) == len(come) == 1}


def _likeness(info: TypeInfo | None) -> str:
    """A type without its sizes."""
    match info:
        case TensorInfo(element_type, shape) | SparseTensorInfo(element_type, shape):
            return f"{type(info).__name__} {element_type} {None if shape is None else len(shape)}"
        case SequenceInfo(element) | OptionalInfo(element) | MapInfo(_, element):
            return f"{type(info).__name__} {_likeness(element)}"
        case _:
            return str(info)


def _text(info: TypeInfo | None) -> str:
    return "of no declared type" if info is None else str(info)


def _dim_text(dim: Dim) -> str:
    return "free" if is_anonymous(dim) else repr(dim)
