"""A located fault and the case that shows it; and the faults that show without a second side."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from onnxbind._util import StrPath
from onnxbind.comparing._locate._network import Network, Piece
from onnxbind.comparing._measure import (
    Judgment,
    Outline,
    Tolerance,
    has_nan,
    has_non_finite,
    judge_coarsely,
    pair_up,
)
from onnxbind.comparing._results import Cause, CauseKind
from onnxbind.comparing._sides import Side
from onnxbind.graphs import node_title
from onnxbind.testdata_loader import save_case
from onnxbind.values import from_proto
from onnxbind.workers import Values

Progress: TypeAlias = Callable[[str], None]

# A node this far past its tolerance is at fault, whatever the nodes after it do.
CLEAR_EXCESS = 4.0


class Finding(NamedTuple):
    """`expected` is what the piece should give, within `tolerance`."""

    cause: Cause
    piece: Piece
    expected: Mapping[str, Any]
    tolerance: Tolerance | None = None

    def save(self, directory: StrPath) -> None:
        outputs = {name: self.expected[name] for name in self.piece.outputs if self.expected}
        bounds = self.tolerance._asdict() if self.tolerance else {}
        save_case(directory, self.piece.model, [(self.piece.feeds, outputs)], **bounds)


def cause_of(value: str, kind: CauseKind, detail: str, side: Side, network: Network, piece: Piece) -> Cause:
    """The cause that names the node which computes `value`."""
    node = network.node_of(value)
    return Cause(
        node=node_title(node),
        op_type=node.op_type,
        value=value,
        kind=kind,
        detail=detail,
        nodes=tuple(node_title(network.nodes[index]) for index in piece.nodes),
        side=side.letter,
    )


def at_fault(judgments: Mapping[str, Judgment]) -> list[str]:
    """The values that differ: in order those that clearly do, and then the others, worst first."""
    differing = [name for name, judgment in judgments.items() if judgment.differs]
    return sorted(differing, key=lambda name: -min(judgments[name].excess, CLEAR_EXCESS))


def first_non_finite(side: Side, network: Network, feeds: Values, progress: Progress) -> Finding | None:
    """The node that makes the NaN or infinity which reaches an output."""
    progress(f"looking for the first NaN or infinity on {side.letter.upper()}")
    [values] = network.record(side, [feeds])
    spoiled = {name for name, value in values.items() if has_non_finite(value)}
    sound = network.tensors - spoiled
    on_the_way: set[int] = set()
    for output in spoiled.intersection(network.outputs, network.places):
        on_the_way.update(network.ancestors(network.places[output], stop_at=sound))
    suspects = [name for index in sorted(on_the_way) for name in network.results(index) if name in spoiled]
    if not suspects:
        return None
    for name in {source for suspect in suspects for source in network.sources(suspect)} & network.weights:
        if name in network.initializers and has_non_finite(from_proto(network.initializers[name])):
            spoiled.add(name)
    # A mask of minus infinity is there on purpose, so a node that is handed one is not the first at fault.
    made_from_finite = [name for name in suspects if _is_made_from_finite(name, network, spoiled)]
    with_nan = [name for name in suspects if has_nan(values[name])]
    value = (made_from_finite or with_nan or suspects)[0]
    piece = network.cut([network.places[value]], values)
    what = "NaN" if has_nan(values[value]) else "infinity"
    detail = f"it gives the first {what}"
    if given := spoiled.intersection(network.sources(value)):
        detail += f", from {min(given)!r}, which is not finite"
    return Finding(cause_of(value, "non_finite", detail, side, network, piece), piece, values)


def _is_made_from_finite(value: str, network: Network, spoiled: set[str]) -> bool:
    return value not in network.static and spoiled.isdisjoint(network.sources(value))


def first_random(side: Side, network: Network, feeds: Values, progress: Progress) -> Finding | None:
    """The first node whose result changes when the call is made again."""
    progress(f"looking for the first random node on {side.letter.upper()}")
    first, second = network.record(side, [feeds, feeds])
    outline = Outline(network.model)
    for name, index in network.places.items():
        pair = pair_up([second.get(name)], [first.get(name)])
        if judge_coarsely(pair, outline.precision(name)).differs:
            piece = network.cut([index], first)
            detail = "it gives another result each time"
            return Finding(cause_of(name, "random", detail, side, network, piece), piece, first)
    return None
