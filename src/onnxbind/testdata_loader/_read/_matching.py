"""Deciding which stored value belongs to which input or output: by mapping, by name, or by position."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import attrs
import numpy as np

from onnxbind import values
from onnxbind._util import shortened
from onnxbind.errors import FormatError
from onnxbind.testdata_loader._layout import Direction
from onnxbind.testdata_loader._read._stored_values import StoredValue
from onnxbind.testdata_loader._settings import MAPPING_FILE, FileMapping
from onnxbind.typeinfo import OptionalInfo, Signature, TypeInfo
from onnxbind.values import Bindings, NamedValues

Slots: TypeAlias = Mapping[str, TypeInfo | None]
Assignment: TypeAlias = dict[str, StoredValue]

_ASK_FOR_MAPPING = f"say which file is which with --mapping, or in {MAPPING_FILE} beside the model"


def listed(items: Iterable[str]) -> str:
    """A list of names, short enough for a message."""
    return shortened(", ".join(items), 200)


def match(
    stored: Sequence[StoredValue],
    direction: Direction,
    signature: Signature,
    mapping: FileMapping,
    where: Path,
) -> tuple[NamedValues, list[str]]:
    """The values of one direction of the data set at `where`, and notes on what was left out or overruled."""
    if direction == "output" and not stored:
        return NamedValues(), []
    positional = signature.inputs if direction == "input" else signature.outputs
    declared = {**positional, **signature.overridable} if direction == "input" else positional
    matcher = _FileMatcher(direction, declared, where)
    assignment = matcher.by_mapping(stored, mapping)
    unmapped = [item for item in stored if item.label not in mapping]
    open_slots = [name for name in positional if name not in assignment]
    if len(unmapped) == len(stored):
        matcher.check_numbers(stored, len(open_slots))
    if unmapped or direction == "input":  # A mapping of every output file may leave outputs unchecked.
        assignment |= matcher.decide(unmapped, open_slots, taken=set(assignment))
    result = NamedValues()
    for name in declared:
        if name in assignment:
            result[name] = matcher.read(assignment[name], name)
        elif direction == "input" and name in positional:
            result[name] = None
    return result, matcher.notes


@attrs.define
class _FileMatcher:
    direction: Direction
    declared: Slots
    where: Path
    notes: list[str] = attrs.field(factory=list)
    _outcomes: dict[tuple[StoredValue, TypeInfo | None], Any] = attrs.field(factory=dict)

    def read(self, item: StoredValue, name: str) -> Any:
        outcome = self._attempt(item, name)
        if isinstance(outcome, FormatError):
            raise FormatError(f"{outcome} (read as {self.direction} {name!r})")
        return outcome

    def by_mapping(self, stored: Sequence[StoredValue], mapping: FileMapping) -> Assignment:
        assignment: Assignment = {}
        for item in stored:
            if (name := mapping.get(item.label)) is None:
                continue
            if name not in self.declared:
                raise self._fault(
                    f"the mapping gives {item.label} to {name!r}, but the model's {self.direction}s are "
                    + listed(map(repr, self.declared))
                )
            if assignment.setdefault(name, item) is not item:
                raise self._fault(
                    f"the mapping gives both {assignment[name].label} and {item.label} to {name!r}"
                )
        return assignment

    def check_numbers(self, stored: Sequence[StoredValue], slot_count: int) -> None:
        if len(stored) == slot_count == 1:
            return
        numbered = [item for item in stored if item.number is not None]
        for expected, item in enumerate(numbered):
            if item.number != expected:
                fault = f"lack number {expected}" if (item.number or 0) > expected else "use a number twice"
                raise self._fault(f"the {self.direction} files {fault}: {_labels(numbered)}")

    def decide(self, stored: Sequence[StoredValue], slots: list[str], taken: set[str]) -> Assignment:
        """Names decide when they account for every slot and fit no worse than positions do."""
        if len(stored) == len(slots) == len(self.declared) == 1:
            return {slots[0]: stored[0]}
        names = {item: name for item in stored if (name := self._declared_name(item)) and name not in taken}
        by_name = self._by_name(stored, names, slots)
        by_position = self._by_position(stored, slots)
        if by_name is not None and (
            by_position is None
            or by_position == by_name
            or self._count_unfit(by_name) <= self._count_unfit(by_position)
        ):
            if extra := [item for item in stored if item not in by_name.values()]:
                self.notes.append(f"{_labels(extra)}: extra, as every {self.direction} has its file")
            return by_name
        if by_position is None:
            raise self._unmatched(stored, names, slots)
        self._check_positions(by_position)
        if overruled := [item for slot, item in by_position.items() if names.get(item, slot) != slot]:
            self.notes.append(f"{_labels(overruled)}: taken by position, as the stored names do not fit")
        return by_position

    def _declared_name(self, item: StoredValue) -> str:
        # Each kind of message keeps its name in another field.
        for info in {type(info): info for info in self.declared.values()}.values():
            if (name := item.name(info)) in self.declared:
                return name
        return ""

    def _by_name(
        self, stored: Sequence[StoredValue], names: dict[StoredValue, str], slots: list[str]
    ) -> Assignment | None:
        assignment: Assignment = {}
        for item, name in names.items():
            if name not in assignment:
                assignment[name] = item
            elif len(stored) <= len(slots) or (chosen := self._one_of(assignment[name], item, name)) is None:
                return None
            else:
                assignment[name] = chosen
        unfilled = [name for name in slots if name not in assignment]
        if not unfilled or (len(assignment) == len(stored) and self._may_be_left_out(unfilled)):
            return assignment
        return None

    def _one_of(self, first: StoredValue, second: StoredValue, name: str) -> StoredValue | None:
        """Of two files that bear one name: the only one that fits, or either if they hold the same."""
        fitting = [item for item in (first, second) if self._fits(item, name)]
        if len(fitting) == 2 and values.compare(
            self.read(first, name), self.read(second, name), rtol=0, atol=0
        ):
            return None
        return fitting[0] if fitting else None

    def _by_position(self, stored: Sequence[StoredValue], slots: list[str]) -> Assignment | None:
        ordered = len(stored) == len(slots) == 1 or all(item.number is not None for item in stored)
        if ordered and len(stored) <= len(slots) and self._may_be_left_out(slots[len(stored) :]):
            return dict(zip(slots, stored, strict=False))
        return None

    def _may_be_left_out(self, names: list[str]) -> bool:
        return all(
            self.direction == "input" and isinstance(self.declared[name], OptionalInfo) for name in names
        )

    def _check_positions(self, assignment: Assignment) -> None:
        """Refuse files that are plainly out of order: each value that does not fit its place would fit
        another.
        """
        unfit = {name: item for name, item in assignment.items() if not self._fits(item, name)}
        if not unfit:
            return
        homeless = [name for name, item in unfit.items() if not any(self._fits(item, to) for to in unfit)]
        if not homeless:
            places = listed(
                f"{item.label} is no {name!r} ({self.declared[name]})" for name, item in unfit.items()
            )
            raise self._fault(f"the files seem out of order: {places}; {_ASK_FOR_MAPPING}")
        for name in homeless:  # A broken file is the fault to tell, not the others that it leaves misplaced.
            self.read(unfit[name], name)

    def _unmatched(
        self, stored: Sequence[StoredValue], names: dict[StoredValue, str], slots: list[str]
    ) -> FormatError:
        if len(stored) < len(slots):
            filled = list(names.values()) if len(names) == len(stored) else slots[: len(stored)]
            lacking = listed(repr(name) for name in slots if name not in filled)
            return self._fault(f"no file for {self.direction} {lacking}; it has {_labels(stored) or 'none'}")
        repeated = [name for name, count in Counter(names.values()).items() if count > 1]
        cause = (
            f"more than one is named {repeated[0]!r}"
            if repeated
            else "their names do not tell which is which"
        )
        counts = (
            f"{len(stored)} {self.direction} files ({_labels(stored)}) for {len(slots)} {self.direction}s"
        )
        extra = (
            f"by position {_labels(stored[len(slots) :])} would be extra, but "
            if stored[len(slots) :]
            else ""
        )
        return self._fault(f"{counts}: {extra}{cause}; {_ASK_FOR_MAPPING}")

    def _count_unfit(self, assignment: Assignment) -> tuple[int, int]:
        """How many values are of the wrong type, and how many of the wrong type or shape."""
        pairs = assignment.items()
        unreadable = sum(isinstance(self._attempt(item, name), FormatError) for name, item in pairs)
        return unreadable, sum(not self._fits(item, name) for name, item in pairs)

    def _fits(self, item: StoredValue, name: str) -> bool:
        """Whether `item` reads as the type of `name`, and a tensor also has its rank and fixed sizes."""
        outcome = self._attempt(item, name)
        if not isinstance(outcome, np.ndarray):
            return not isinstance(outcome, FormatError)
        bindings = Bindings(names=False)
        bindings.check(self.declared[name], outcome)
        return not bindings.problems

    def _attempt(self, item: StoredValue, name: str) -> Any:
        """The value of `item` as the type of `name`, or the FormatError that it gives."""
        key = item, self.declared[name]
        if key not in self._outcomes:
            try:
                self._outcomes[key] = item.read(key[1])
            except FormatError as error:
                self._outcomes[key] = error
        return self._outcomes[key]

    def _fault(self, message: str) -> FormatError:
        return FormatError(f"{self.where}: {message}")


def _labels(stored: Iterable[StoredValue]) -> str:
    return listed(item.label for item in stored)
