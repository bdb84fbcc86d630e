"""The part of a graph in which each row has shapes of its own, as between a NonZero and a ScatterND.

No tensor can hold such rows together. Where the shapes become the same again, a Scan can run that whole part.
"""

from collections.abc import Collection
from typing import NamedTuple

from onnxbind.editing._batch._trace import Trace
from onnxbind.graphs import GraphIndex, computed_from, sized_by_values


class Region(NamedTuple):
    """The `places` of its nodes in the graph, and those of their values that it `makes` for others."""

    places: list[int]
    makes: list[str]


def region_from(trace: Trace, start: int, batched: Collection[str]) -> Region | None:
    """The fewest nodes from the one at `start` on. None if an output has a shape of its own for each row.

    It has every node on the way that depends on the `batched` values, so no other region begins within it.
    """
    index = GraphIndex(trace.graph)
    with_rows = computed_from(trace.graph, batched)
    later = {
        place: node.output
        for place, node in enumerate(index.nodes[start:], start)
        if place == start or not with_rows.isdisjoint(node.output)
    }
    doubtful = computed_from(trace.graph, filter(None, later[start])) | sized_by_values(trace.graph, batched)
    doubtful &= {name for names in later.values() for name in names}
    unsteady = doubtful - trace.with_known_shapes(doubtful)
    outputs = {value.name for value in trace.graph.output}

    def last_use(name: str) -> int:
        return len(index.nodes) if name in outputs else max(index.reader_places.get(name, [start]))

    end = start
    for place, names in later.items():
        if place <= end:
            end = max([end, *map(last_use, unsteady.intersection(names))])
    if end == len(index.nodes):
        return None
    places = [place for place in later if place <= end]
    return Region(places, [name for place in places for name in later[place] if last_use(name) > end])
