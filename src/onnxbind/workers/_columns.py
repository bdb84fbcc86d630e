"""What several graphs know about each column of a call's inputs, joined."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from onnxbind.graphs import InputFacts, Numbers, Words
from onnxbind.typeinfo import InputPlace

Columns: TypeAlias = dict[int | str | None, "Column"]  # None stands for every column without an entry.


@attrs.define
class Column:
    """The facts of one column.

    Attributes:
        categories: The values that any graph names.
        accepted: For the graphs that fail on other values, by their place in the list, those that they take.
        encoded: Whether the categories are an encoder's or a tree's.
        open: Whether a graph tells other values apart.
        ignores_strangers: Whether a graph takes any other value for "unknown".
    """

    categories: dict[Any, None] = attrs.field(factory=dict)
    accepted: dict[int, set[Any]] = attrs.field(factory=dict)
    encoded: bool = False
    open: bool = False
    ignores_strangers: bool = False
    takes_missing: bool = False
    numbers: Numbers = attrs.field(factory=Numbers)
    words: Words = attrs.field(factory=Words)

    @property
    def is_closed(self) -> bool:
        """Whether the categories are all that is worth giving."""
        return bool(self.accepted) or (self.encoded and not self.open)

    def refuses_some(self, graph: int) -> bool:
        return graph in self.accepted and not self.accepted[graph].issuperset(self.categories)

    def add(self, graph: int, facts: InputFacts, place: InputPlace) -> None:
        categories = facts.categories.get(place)
        if categories is not None:
            self.categories.update(dict.fromkeys(categories.values))
            self.encoded |= categories.encoded
            self.open |= categories.open
            self.ignores_strangers |= categories.encoded and categories.accepted is None
            if categories.accepted is not None:
                self.accepted[graph] = categories.accepted & self.accepted.get(graph, categories.accepted)
        self.takes_missing |= facts.takes_missing(place)
        if place in facts.numbers:
            self._add_numbers(facts.numbers[place])
        if place in facts.words:
            words = facts.words[place]
            self.words.grams.update(words.grams)
            self.words.folds_case |= words.folds_case
            if self.words.separator is None:
                self.words.separator = words.separator

    def _add_numbers(self, more: Numbers) -> None:
        numbers = self.numbers
        numbers.landmarks += filter(math.isfinite, more.landmarks)
        numbers.low = max(numbers.low, more.low)
        numbers.high = min(numbers.high, more.high)
        numbers.may_count |= more.may_count
        if more.offset is not None:
            numbers.offset = max(numbers.offset or 0.0, more.offset)
        if numbers.spread is None:
            numbers.centre = more.centre
            numbers.spread = more.spread


def joined_columns(facts: Sequence[InputFacts], names: Sequence[Mapping[str, str]]) -> dict[str, Columns]:
    """The columns by the name of the call's input. What holds for a whole input holds for each column."""
    inputs: defaultdict[str, Columns] = defaultdict(lambda: {None: Column()})
    for graph, renamed in zip(facts, names, strict=True):
        for name, column in (*graph.categories, *graph.numbers, *graph.words):
            columns = inputs[renamed.get(name, name)]
            if column not in columns:
                columns[column] = Column()
    for index, (graph, renamed) in enumerate(zip(facts, names, strict=True)):
        for name in graph.inputs:
            for key, joined in inputs[renamed.get(name, name)].items():
                joined.add(index, graph, InputPlace(name, key))
                if key is not None:
                    joined.add(index, graph, InputPlace(name))
    return dict(inputs)
