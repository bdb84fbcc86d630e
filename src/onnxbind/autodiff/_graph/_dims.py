"""Sizes that are known only at run time, and what can be proved about them before that.

Two equal dims are the same size in every run. Unequal ones may or may not be, and the graph must then
find out for itself, which costs time.

Exporters do give one name to two sizes, so each axis of each input is a size of its own. Sizes that are
`alike`, which is equal if the names are true, are trusted in one way only: not to broadcast to each other.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from itertools import zip_longest
from typing import Any, TypeAlias

import attrs

TensorAxis: TypeAlias = tuple[Any, int]
"""A tensor, and one of its axes. This module only carries the tensor along."""


@attrs.frozen(eq=False)
class Declared:
    """One axis of one input, and the name that the model gives it."""

    name: str


@attrs.frozen(cache_hash=True)
class Atom:
    """One unknown size. `key` is a `Declared`, a recipe, or a unique object.

    `source` is a tensor and an axis that have this size. It plays no part in equality.
    """

    key: Hashable
    source: TensorAxis | None = attrs.field(default=None, eq=False, repr=False)


@attrs.frozen(cache_hash=True)
class Symbol:
    """A positive factor times a product of unknown sizes."""

    factor: int
    powers: frozenset[tuple[Atom, int]]

    @property
    def atoms(self) -> list[Atom]:
        return [atom for atom, power in self.powers for _ in range(power)]

    @property
    def atom(self) -> Atom | None:
        """The unknown size that this is, unless it is a product."""
        atoms = self.atoms
        return atoms[0] if self.factor == 1 and len(atoms) == 1 else None

    @cached_property
    def by_name(self) -> Hashable:
        """What it is if equal names mean equal sizes."""
        return self.factor, frozenset(Counter(_by_name(atom.key) for atom in self.atoms).items())


def _by_name(part: Hashable) -> Hashable:
    if isinstance(part, tuple | frozenset):
        return type(part)(map(_by_name, part))
    if isinstance(part, Symbol):
        return part.by_name
    return part.name if isinstance(part, Declared) else part


Dim: TypeAlias = int | Symbol
Shape: TypeAlias = tuple[Dim, ...]


def named(key: Hashable, source: TensorAxis | None = None) -> Symbol:
    """The size that `key` stands for."""
    return Symbol(1, frozenset({(Atom(key, source), 1)}))


def unknown() -> Symbol:
    """A size equal to no other."""
    return named(object())


def alike(left: Dim, right: Dim) -> bool:
    return _by_name(left) == _by_name(right)


def _factors(dim: Dim) -> tuple[int, Counter[Atom]]:
    return (dim, Counter()) if isinstance(dim, int) else (dim.factor, Counter(dict(dim.powers)))


def _join(factor: int, atoms: Counter[Atom]) -> Dim:
    return Symbol(factor, frozenset(atoms.items())) if atoms and factor else factor


def product(dims: Iterable[Dim]) -> Dim:
    factor, atoms = _factors(1)
    for other_factor, other_atoms in map(_factors, dims):
        factor, atoms = factor * other_factor, atoms + other_atoms
    return _join(factor, atoms)


def quotient(dividend: Dim, divisor: Dim) -> Dim:
    """The quotient, rounded down."""
    (factor, atoms), (by_factor, by_atoms) = _factors(dividend), _factors(divisor)
    if by_factor and by_atoms <= atoms and (factor % by_factor == 0 or atoms == by_atoms):
        return _join(factor // by_factor, atoms - by_atoms)
    return named(("quotient", dividend, divisor))


def _terms(dim: Dim) -> list[Dim]:
    if isinstance(dim, int) or (recipe := _recipe(dim, "total")) is None:
        return [dim]
    number, symbols = recipe
    return [number, *Counter(dict(symbols)).elements()]


def total(dims: Iterable[Dim]) -> Dim:
    """The sum, where a negative number stands for a subtraction."""
    dims = [term for dim in dims for term in _terms(dim)]
    number = sum(dim for dim in dims if isinstance(dim, int))
    symbols = Counter(dim for dim in dims if isinstance(dim, Symbol))
    if not symbols:
        return number
    if len(symbols) == 1 and not number:
        return product(*symbols.items())
    return named(("total", number, frozenset(symbols.items())))


def clamped(dim: Dim, most: Dim) -> Dim:
    """The smaller of two sizes."""
    if isinstance(dim, int) and isinstance(most, int):
        return min(dim, most)
    return dim if dim == most else named(("clamped", dim, most))


def _recipe(dim: Symbol, kind: str) -> tuple[Any, ...] | None:
    key = dim.atom and dim.atom.key
    return key[1:] if isinstance(key, tuple) and key[0] == kind else None


def _broadcast_members(dim: Symbol) -> dict[Hashable, Symbol]:
    recipe = _recipe(dim, "broadcast")
    return {member.by_name: member for member in (recipe[0] if recipe else [dim])}


def _broadcast_dim(left: Dim, right: Dim) -> Dim:
    if left == 1 or right == 1:
        return right if left == 1 else left
    if isinstance(left, int) or isinstance(right, int):
        return left if isinstance(left, int) else right
    members = _broadcast_members(left) | _broadcast_members(right)
    # min(n, limit) broadcasts against n only by being n or 1. Position embeddings are cut this way.
    for key, dim in list(members.items()):
        if (recipe := _recipe(dim, "clamped")) and _by_name(recipe[0]) in members:
            del members[key]
    for dim in (left, right):
        if members.keys() == _broadcast_members(dim).keys():
            return dim
    return named(("broadcast", frozenset(members.values())))


def broadcast(*shapes: Sequence[Dim]) -> Shape:
    """The shape that numpy's broadcasting gives."""
    result: list[Dim] = []
    for shape in shapes:
        result = [_broadcast_dim(*pair) for pair in zip_longest(result, reversed(shape), fillvalue=1)]
    return tuple(reversed(result))
