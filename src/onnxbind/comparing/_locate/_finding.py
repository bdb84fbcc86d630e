"""A located fault, and the case that shows it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from onnxbind._util import StrPath
from onnxbind.comparing._locate._network import Network, Piece
from onnxbind.comparing._measure import Judgment, Tolerance
from onnxbind.comparing._results import Cause, CauseKind
from onnxbind.comparing._sides import Side
from onnxbind.graphs import node_title
from onnxbind.testdata_loader import save_case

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
        outputs = {name: self.expected[name] for name in self.piece.outputs}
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
