"""Which value of one model is which value of another: by name, by structure, and last by content."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxbind.comparing._locate._network import Network
from onnxbind.comparing._measure import is_number, widened
from onnxbind.graphs import Moving

_SKETCHED = 256  # Elements that stand for a value when it is held against many others.
_ALIKE = 0.5  # The distance up to which values of one name are taken for the same.
_CLOSE = 0.1  # The same for values that have nothing else in common.

_Structure = tuple[str, int, tuple[str | None, ...]]


class Recorded(NamedTuple):
    """A model, and its values in one call."""

    network: Network
    values: Mapping[str, Any]

    def computed(self) -> list[str]:
        """The numeric values that are worth matching, in order."""
        network = self.network
        names = [name for index in network.steps for name in network.results(index)]
        return [name for name in names if is_number(self.values.get(name))]

    def sources(self, name: str) -> list[str]:
        """What the node behind `name` reads, but for weights and sizes."""
        reads = self.network.sources(name)
        return [each for each in reads if each not in self.network.static]

    def structure(self, name: str, sources: Iterable[str | None]) -> _Structure:
        node = self.network.node_of(name)
        return node.op_type, list(node.output).index(name), tuple(sources)

    def origin(self, name: str, known: Mapping[str, str] | None = None) -> str:
        """The value that `name` is a converted copy of, or the nearest one on the way that is `known`."""
        while name not in (known or {}):
            node = self.network.made_by(name, *Moving.KEEP_SHAPE, *Moving.QUANTIZERS)
            if node is None:
                break
            name = node.input[0]
        return name


def match_values(a: Recorded, b: Recorded, boundary: Mapping[str, str]) -> dict[str, str]:
    """B's name for each computed value of A that B has. `boundary` gives it for inputs and outputs."""
    matcher = _ValueMatcher(a, b, boundary)
    for name in a.computed():
        matcher.match(name)
    return {name: matcher.matches[name] for name in a.network.places if name in matcher.matches}


class _ValueMatcher:
    def __init__(self, a: Recorded, b: Recorded, boundary: Mapping[str, str]) -> None:
        self._a = a
        self._b = b
        self.matches = dict(boundary)
        self._taken = set(boundary.values())
        self._a_sketches = _Sketches(a)
        self._b_sketches = _Sketches(b)
        self._by_structure: dict[_Structure, list[str]] = defaultdict(list)
        for name in b.computed():
            if name not in b.network.static:
                self._by_structure[b.structure(name, map(b.origin, b.sources(name)))].append(name)

    def match(self, name: str) -> None:
        if name in self.matches:
            return
        partner = self._static_partner(name) if name in self._a.network.static else self._partner(name)
        if partner is not None:
            self.matches[name] = partner
            self._taken.add(partner)

    def _static_partner(self, name: str) -> str | None:
        """Weights are matched by name alone, and sizes not at all."""
        ours = self._a.network
        theirs = self._b.network
        if self._a.values[name].dtype.kind in "biu" or not self._is_free(name, name):
            return None
        if name not in theirs.static or ours.node_of(name).op_type != theirs.node_of(name).op_type:
            return None
        return name if ours.sources(name) == theirs.sources(name) else None

    def _partner(self, name: str) -> str | None:
        a = self._a
        b = self._b
        sources = [self._source_in_b(each) for each in a.sources(name)]
        alike = [each for each in self._by_structure[a.structure(name, sources)] if self._is_free(name, each)]
        # Exporters number their names, so an equal name can be a coincidence.
        if name in alike and not any(self._distance(name, each) == 0 for each in alike if each != name):
            return name
        is_named = self._is_free(name, name)
        if is_named and self._distance(name, name) < _ALIKE and (name in alike or not alike):
            return name
        if alike:
            return min(alike, key=lambda each: self._distance(name, each))
        if is_named and sources == [b.origin(each) for each in b.sources(name)]:
            return name
        return self._by_content(name)

    def _source_in_b(self, name: str) -> str | None:
        partner = self.matches.get(self._a.origin(name, self.matches))
        return None if partner is None else self._b.origin(partner)

    def _by_content(self, name: str) -> str | None:
        """The nearest value of B, if this one is also the nearest to that."""
        sketch = self._a_sketches.of(name)
        if self._a.values[name].dtype.kind in "biu" or not sketch.size or sketch.min() == sketch.max():
            return None
        shape = self._a.values[name].shape
        partner = self._b_sketches.nearest(sketch, shape)
        if partner is None or not self._is_free(name, partner) or self._distance(name, partner) > _CLOSE:
            return None
        return partner if self._a_sketches.nearest(self._b_sketches.of(partner), shape) == name else None

    def _is_free(self, name: str, partner: str) -> bool:
        theirs = self._b.values.get(partner)
        if partner in self._taken or partner not in self._b.network.places or not is_number(theirs):
            return False
        ours = self._a.values[name]
        assert theirs is not None
        is_same_kind = (ours.dtype.kind in "biu") == (theirs.dtype.kind in "biu")
        return bool(is_same_kind and ours.shape == theirs.shape)

    def _distance(self, name: str, partner: str) -> float:
        theirs = self._b_sketches.of(partner)
        gap = float(np.linalg.norm(self._a_sketches.of(name) - theirs))
        return gap / (float(np.linalg.norm(theirs)) or 1.0)


class _Sketches:
    """A few elements of each value, taken at the same places in all values of one shape."""

    def __init__(self, recorded: Recorded) -> None:
        self._values = recorded.values
        self._names: dict[tuple[int, ...], list[str]] = defaultdict(list)
        self._tables: dict[tuple[int, ...], NDArray[np.float64]] = {}
        for name in recorded.computed():
            if name not in recorded.network.static:
                self._names[recorded.values[name].shape].append(name)

    def of(self, name: str) -> NDArray[np.float64]:
        value = self._values[name]
        if value.size > _SKETCHED:
            value = value.reshape(-1)[np.random.default_rng(0).integers(value.size, size=_SKETCHED)]
        bound = float(np.finfo(np.float32).max)
        return np.clip(np.nan_to_num(widened(value.real)), -bound, bound)

    def nearest(self, sketch: NDArray[np.float64], shape: tuple[int, ...]) -> str | None:
        names = self._names[shape]
        if not names:
            return None
        if shape not in self._tables:
            self._tables[shape] = np.stack([self.of(name) for name in names])
        return names[int(np.linalg.norm(self._tables[shape] - sketch, axis=1).argmin())]
