"""The search for the place where two models part, and how their difference grows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxbind._util import listed
from onnxbind.comparing._boundary import Boundary
from onnxbind.comparing._locate._finding import Finding, Progress, at_fault, cause_of
from onnxbind.comparing._locate._matching import Recorded, match_values
from onnxbind.comparing._locate._network import Network, NotRecorded, Piece
from onnxbind.comparing._measure import (
    Judge,
    Judgment,
    Outline,
    Pair,
    Precision,
    Run,
    Tolerance,
    cosine,
    is_number,
    judge_by,
    judge_coarsely,
    pair_up,
    relative_error,
    rounded_sources,
)
from onnxbind.comparing._results import CauseKind, Layer
from onnxbind.comparing._sides import Side
from onnxbind.graphs import node_title
from onnxbind.values import from_proto
from onnxbind.workers import Values


class TwoModels:
    """Matches the values of A with B's, and runs each step of A between them on B's values."""

    def __init__(
        self,
        sides: Mapping[str, Side],
        networks: Mapping[str, Network],
        boundary: Boundary,
        call: Values,
        progress: Progress,
    ) -> None:
        def recorded(letter: str) -> Recorded:
            progress(f"recording {len(networks[letter].tensors)} values on {letter.upper()}")
            [values] = networks[letter].record(sides[letter], [boundary.feeds(letter, call)])
            return Recorded(networks[letter], values)

        self._side = sides["a"]
        self._a = recorded("a")
        self._b = recorded("b")
        self._matches = match_values(self._a, self._b, {**boundary.inputs, **boundary.outputs})
        self._theirs = {name: self._as_in_a(name) for name in self._matches}
        self._precision = self._joint_precisions()
        self._overall = {name: self._pair(self._a.values, name) for name in self._matches}
        progress(f"running each step of A on B's values: {len(self._matches)} values match")
        self._own = self._own_judgments()

    def layers(self) -> list[Layer]:
        network = self._a.network
        found = []
        for name, pair in self._overall.items():
            if name in network.static:
                continue
            node = network.node_of(name)
            found.append(
                Layer(
                    node=node_title(node),
                    op_type=node.op_type,
                    value=name,
                    matches=self._matches[name],
                    max_abs=float(pair.errors.max()) if pair.expected.size else None,
                    cosine=cosine(pair),
                    error=relative_error(pair),
                    own_error=relative_error(self._own[name].pair),
                )
            )
        return found

    def changed_step(self) -> Finding | None:
        """The first step of A that does not give B's result from B's inputs."""
        differing = at_fault(self._own)
        if not differing:
            return None
        value = differing[0]
        judgment = self._own[value]
        piece = self._step(value)
        detail = f"from the same inputs it gives another result than B: {judgment}"
        if changed := self.changed_weights(piece):
            detail += f"; B has other values in {listed(changed)}"
        cause = cause_of(value, "changed", detail, self._side, self._a.network, piece)
        return Finding(cause, piece, self._theirs, judgment.tolerance)

    def magnifying_step(self, stated: Tolerance | None) -> Finding | None:
        """The first value that differs, though its step gives B's result from B's inputs."""
        network = self._a.network
        for name, pair in self._overall.items():
            judgment = judge_by(pair, stated) if stated else judge_coarsely(pair, self._precision[name])
            if not judgment.differs:
                continue
            piece = self._only(name, network.cut([network.places[name]], self._a.values))
            kind: CauseKind = "magnifies"
            detail = f"each step agrees with B, and here their rounding adds up: {judgment}"
            if not self._is_as_in_the_whole(name, piece):
                piece = self._only(name, network.cut(network.ancestors(network.places[name]), self._a.values))
                kind = "fused"
                detail = f"it is right alone, and wrong beside the nodes before it: {judgment}"
            cause = cause_of(name, kind, detail, self._side, network, piece)
            return Finding(cause, piece, self._theirs, judgment.tolerance)
        return None

    def _is_as_in_the_whole(self, name: str, alone: Piece) -> bool:
        """Whether a node by itself makes the same of A's values. A runtime may have fused it in the whole."""
        answer = self._side.answer(self._side.store(alone.model), [alone.feeds])
        if answer.failure:
            raise NotRecorded(f"A does not run {name!r} by itself: {answer.failure}")
        pair = pair_up([answer.outputs[0][name]], [self._a.values[name]])
        return not judge_coarsely(pair, self._precision[name]).differs

    def _as_in_a(self, name: str) -> Any:
        ours = self._a.values[name]
        theirs = self._b.values[self._matches[name]]
        if not (is_number(ours) and is_number(theirs)):
            return theirs
        with np.errstate(all="ignore"):
            return theirs.astype(ours.dtype, copy=False)

    def _pair(self, values: Values, name: str) -> Pair:
        return pair_up([values[name]], [self._theirs[name]])

    def _joint_precisions(self) -> dict[str, Precision]:
        a = self._a.network.model
        b = self._b.network.model
        ours = Outline(a, rounded_sources(a, b))
        theirs = Outline(b, rounded_sources(b, a))
        return {
            name: ours.precision(name).joined(theirs.precision(partner))
            for name, partner in self._matches.items()
        }

    def _given(self) -> dict[str, Any]:
        """A's inputs and constants, and B's values wherever A can take them."""
        ours = self._a.values
        computed = set(self._a.computed())
        given = {name: value for name, value in ours.items() if name not in computed}
        for name, theirs in self._theirs.items():
            if name in computed and isinstance(theirs, np.ndarray) and theirs.shape == ours[name].shape:
                given[name] = theirs
        return given

    def _own_judgments(self) -> dict[str, Judgment]:
        network = self._a.network
        given = self._given()
        severed = {name for name in self._matches if isinstance(given.get(name), np.ndarray)}
        apart = network.cut(range(len(network.nodes)), given, severed=severed, exposed=self._matches)
        answer = self._side.answer(self._side.store(apart.model), [apart.feeds])
        if answer.failure:
            raise NotRecorded(f"A does not run on B's inner values: {answer.failure}")
        [results] = answer.outputs
        # The steps are held to their own rounding. A step of B may have rounded to half precision too.
        halved = [name for name in self._matches if self._precision[name].is_half]
        tested = Run(apart.model, [apart.feeds], [results], self._side.open_shaken)
        trusted = tested._replace(outputs=[self._theirs])
        partners = {name: name for name in self._matches if name not in halved}
        judgments = Judge(tested, trusted, partners, input_sizes=dict.fromkeys(partners, 0)).judgments()
        local = Outline(apart.model)
        for name in halved:
            precision = self._precision[name]._replace(depth=local.precision(name).depth)
            judgments[name] = judge_coarsely(self._pair(results, name), precision)
        return {name: judgments[name] for name in self._matches}

    def _step(self, value: str) -> Piece:
        """The nodes from the matched values to `value`. What weights and sizes give is kept as data."""
        network = self._a.network
        sizes = {name: self._a.values[name] for name in network.static & network.tensors}
        return self._only(value, network.cut([network.places[value]], sizes | self._given()))

    def _only(self, value: str, piece: Piece) -> Piece:
        """Leave the piece the one output that B has an answer for."""
        outputs = piece.model.graph.output
        kept = [each for each in outputs if each.name == value]
        del outputs[:]
        outputs.extend(kept)
        return piece

    def changed_weights(self, piece: Piece | None = None) -> list[str]:
        theirs = {tensor.name: tensor for tensor in self._b.network.model.graph.initializer}
        changed = []
        for tensor in (piece or self._a.network).model.graph.initializer:
            if tensor.name in theirs and tensor.data_type == theirs[tensor.name].data_type:
                pair = pair_up([from_proto(tensor)], [from_proto(theirs[tensor.name])])
                if pair.problem or pair.errors.any():
                    changed.append(tensor.name)
        return changed
