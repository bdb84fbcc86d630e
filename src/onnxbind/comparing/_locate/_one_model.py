"""The search for the node that two backends, providers or optimisation levels disagree on."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxbind.comparing._locate._failing import fails_alike
from onnxbind.comparing._locate._finding import (
    CLEAR_EXCESS,
    Finding,
    Progress,
    at_fault,
    cause_of,
)
from onnxbind.comparing._locate._network import Network, Piece
from onnxbind.comparing._measure import Judge, Judgment, Run, Tolerance, jumps, pair_up
from onnxbind.comparing._results import CauseKind
from onnxbind.comparing._sides import Answer, Side, answer_together
from onnxbind.graphs import is_op
from onnxbind.workers import Values

_QUANTISING = ("QuantizeLinear", "DynamicQuantizeLinear", "QLinear")
_RARE = 0.02  # The share of a quantiser's results that may lie on the edge between two steps.
_MOST_SUSPECTS = 3
_MOST_PRUNED = 8


class _Trial(NamedTuple):
    piece: Piece
    tested: Answer
    expected: Values
    judgments: dict[str, Judgment]


_Shows = Callable[[Sequence[int]], _Trial | None]


class OneModel:
    """Runs parts of a model on both sides, from the values that the trusted side computes in the whole."""

    def __init__(self, tested: Side, trusted: Side, network: Network, feeds: Values, progress: Progress):
        self._tested = tested
        self._trusted = trusted
        self._network = network
        self._progress = progress
        progress(f"recording {len(network.tensors)} values on {trusted.letter.upper()}")
        [self._values] = network.record(trusted, [feeds])
        self._cuttable = {name for name in network.tensors if isinstance(self._values[name], np.ndarray)}

    def wrong_node(self, *, clearly: bool = False) -> Finding | None:
        """The first node that gives another result from the same inputs. One load tries every node."""
        network = self._network
        apart = self._try(network.steps, "each node by itself", severed=self._cuttable)
        for value in self._beyond_flips(apart.judgments)[:_MOST_SUSPECTS]:
            alone = self._try([network.places[value]], "one node")
            judgment = alone.judgments.get(value)
            if judgment is not None and judgment.excess > (CLEAR_EXCESS if clearly else 1):
                return self._explained(alone)
        return None

    def failing_node(self, whole: Answer) -> Finding | None:
        """The node at which the tested side crashes, hangs or raises as it did in the `whole` model."""

        def shows(nodes: Sequence[int]) -> _Trial | None:
            trial = self._try(nodes, "looking for the failure")
            return trial if fails_alike(trial.tested, whole) else None

        smallest = self._smallest(shows)
        if smallest is None:
            return None
        value = self._network.results(smallest.piece.nodes[-1])[0]
        return self._finding(smallest, value, "fails", f"the backend fails here: {smallest.tested.failure}")

    def differing_nodes(self, stated: Tolerance | None) -> Finding | None:
        """The fewest nodes that differ together. Inner values stay inner, so that fusion goes on."""
        at_jumps = self._values_at_jumps()

        def shows_between_jumps(nodes: Sequence[int]) -> _Trial | None:
            trial = self._try(nodes, "between the quantisers", severed=at_jumps)
            return trial if self._beyond_flips(trial.judgments) else None

        def shows(nodes: Sequence[int], stated: Tolerance | None = None) -> _Trial | None:
            trial = self._try(nodes, "bisecting", stated=stated)
            return trial if at_fault(trial.judgments) else None

        # A harmless flip early in the graph must not stand in front of a real fault further on.
        smallest = self._smallest(shows_between_jumps) if at_jumps else None
        smallest = smallest or self._smallest(shows)
        if smallest is not None:
            return self._explained(smallest)
        if stated is not None:
            smallest = self._smallest(lambda nodes: shows(nodes, stated))
        return None if smallest is None else self._explained(smallest, stated)

    def _smallest(self, shows: _Shows) -> _Trial | None:
        """Bisect for the first node at which the fault shows, and then for the earlier ones that it needs."""
        steps = self._network.steps
        prefix = _shortest(steps, shows, shows(steps))
        if prefix is None:
            return None
        nearest = self._network.ancestors(prefix.piece.nodes[-1])
        smallest = _shortest_of_few(nearest, shows) or prefix
        if len(smallest.piece.nodes) <= _MOST_PRUNED:
            for index in smallest.piece.nodes[:-1]:
                others = [each for each in smallest.piece.nodes if each != index]
                smallest = shows(others) or smallest
        return smallest

    def _explained(self, trial: _Trial, stated: Tolerance | None = None) -> Finding:
        value = at_fault(trial.judgments)[0]
        judgment = trial.judgments[value]
        if self._is_flip(value, judgment):
            detail = f"it rounds values on the edge of a step the other way: {judgment}"
            return self._finding(trial, value, "magnifies", detail)
        count = len(trial.piece.nodes)
        if count == 1 or self._cuttable.isdisjoint(self._inner_values(trial.piece)):
            detail = f"it gives another result from the same inputs: {judgment}"
            return self._finding(trial, value, "wrong", detail)
        opened = self._try(trial.piece.nodes, "without fusion", exposed=self._cuttable, stated=stated)
        differing = [name for name, each in opened.judgments.items() if each.differs]
        if not differing or not self._magnifies(opened, differing[0], stated):
            detail = f"these {count} nodes are right one by one, and wrong when fused: {judgment}"
            return self._finding(trial, value, "fused", detail)
        first = differing[0]
        detail = "it is right on the same inputs, and only magnifies the rounding before it: "
        return self._finding(opened, first, "magnifies", detail + str(opened.judgments[first]))

    def _magnifies(self, opened: _Trial, value: str, stated: Tolerance | None) -> bool:
        """Whether the tested side's result is what the trusted side makes of the tested side's operands.

        A runtime may fuse nodes though their inner values are outputs, and then it is not.
        """
        [ours] = opened.tested.outputs
        operands = {name: ours[name] for name in self._network.sources(value) if name in ours}
        alone = self._try(
            [self._network.places[value]], "on the tested side's values", stated=stated, given=operands
        )
        if value not in alone.judgments:
            return False
        left = pair_up([ours[value]], [alone.expected[value]])
        before = opened.judgments[value].pair
        return not left.problem and (
            bool(before.problem) or left.errors.max(initial=0) < before.errors.max(initial=0) / 2
        )

    def _inner_values(self, piece: Piece) -> set[str]:
        return {name for index in piece.nodes[:-1] for name in self._network.results(index)}

    def _finding(self, trial: _Trial, value: str, kind: CauseKind, detail: str) -> Finding:
        cause = cause_of(value, kind, detail, self._tested, self._network, trial.piece)
        tolerance = trial.judgments[value].tolerance if trial.judgments else None
        return Finding(cause, trial.piece, trial.expected or self._values, tolerance)

    def _values_at_jumps(self) -> set[str]:
        network = self._network
        found: set[str] = set()
        for index, node in enumerate(network.nodes):
            if node.op_type.startswith(("QuantizeLinear", "QLinear")):
                found.update(network.results(index))  # Runtimes fuse these with the nodes before them.
            elif jumps(node) or is_op(node, "TopK"):
                found.update(network.reads[index])
        whole_inputs = {name for name in found & self._cuttable if self._is_exact(name)}
        return (found & self._cuttable) - network.static - whole_inputs

    def _is_exact(self, name: str) -> bool:
        """Whether a value holds whole numbers that no quantiser made."""
        producer = self._network.node_of(name)
        return self._values[name].dtype.kind in "biu" and not producer.op_type.startswith(_QUANTISING)

    def _beyond_flips(self, judgments: Mapping[str, Judgment]) -> list[str]:
        return [name for name in at_fault(judgments) if not self._is_flip(name, judgments[name])]

    def _is_flip(self, value: str, judgment: Judgment) -> bool:
        producer = self._network.node_of(value)
        pair = judgment.pair
        if not producer.op_type.startswith(_QUANTISING) or not pair.is_whole or pair.problem:
            return False
        return bool(pair.errors.max() <= 1) and pair.unequal <= max(1, _RARE * pair.expected.size)

    def _try(
        self,
        nodes: Iterable[int],
        purpose: str,
        *,
        severed: Collection[str] = (),
        exposed: Collection[str] = (),
        stated: Tolerance | None = None,
        given: Values | None = None,
    ) -> _Trial:
        values = {**self._values, **(given or {})}
        piece = self._network.cut(nodes, values, severed=severed, exposed=exposed)
        self._progress(f"{purpose}: {len(piece.nodes)} of {len(self._network.steps)} nodes")
        path = self._tested.store(piece.model)
        calls = [piece.feeds]
        tested, trusted = answer_together((self._tested, path, calls), (self._trusted, path, calls))
        if tested.failure or trusted.failure:
            return _Trial(piece, tested, {}, {})
        judge = Judge(
            Run(piece.model, calls, tested.outputs, self._tested.open_shaken),
            Run(piece.model, calls, trusted.outputs, self._trusted.open_shaken),
            {name: name for name in piece.outputs},
            stated,
            {name: _largest_input(self._network, name, self._values) for name in piece.outputs},
        )
        return _Trial(piece, tested, trusted.outputs[0], judge.judgments())


def _largest_input(network: Network, value: str, values: Mapping[str, Any]) -> int:
    inputs = (values.get(name) for name in network.sources(value))
    return max((each.size for each in inputs if isinstance(each, np.ndarray)), default=0)


def _shortest(nodes: Sequence[int], shows: _Shows, whole: _Trial | None, *, least: int = 1) -> _Trial | None:
    """The shortest start of `nodes` that shows the fault, given the trial of all of them."""
    if whole is None:
        return None
    showing = [whole]

    def start_shows(count: int) -> bool:
        trial = shows(nodes[:count])
        if trial is not None:
            showing.append(trial)
        return trial is not None

    bisect_left(range(len(nodes)), True, lo=least, key=start_shows)
    return showing[-1]


def _shortest_of_few(nodes: Sequence[int], shows: _Shows) -> _Trial | None:
    """The same where few nodes are likely to do: small parts load quickly."""
    count = 1
    while True:
        trial = shows(nodes[:count])
        if trial is not None or count >= len(nodes):
            return _shortest(nodes[:count], shows, trial, least=count // 2 + 1)
        count *= 2
