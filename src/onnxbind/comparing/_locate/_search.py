"""Choosing the search that fits what the whole models showed."""

from collections.abc import Mapping
from typing import NamedTuple

import attrs

from onnxbind._util import listed
from onnxbind.comparing._boundary import Boundary
from onnxbind.comparing._locate._failing import first_failing
from onnxbind.comparing._locate._finding import Finding, Progress, first_non_finite, first_random
from onnxbind.comparing._locate._network import Network, NotRecorded
from onnxbind.comparing._locate._one_model import OneModel
from onnxbind.comparing._locate._two_models import TwoModels
from onnxbind.comparing._measure import Tolerance, has_non_finite
from onnxbind.comparing._results import Layer, Verdict
from onnxbind.comparing._sides import Answer, Side
from onnxbind.workers import Values


class Evidence(NamedTuple):
    """The `call` that shows most, with each side's `outputs` for it, or the side that is `failing` at it.

    `verdict` is that on the outputs alone.
    """

    a: Side
    b: Side
    is_one_model: bool
    boundary: Boundary
    call: Values
    stated: Tolerance | None
    verdict: Verdict = "different"
    outputs: Mapping[str, Values] = {}
    random: tuple[str, ...] = ()
    failing: tuple[Side, Answer] | None = None


@attrs.define
class Search:
    finding: Finding | None = None
    layers: tuple[Layer, ...] = ()
    notes: tuple[str, ...] = ()


def find_cause(evidence: Evidence, progress: Progress) -> Search:
    searcher = _Searcher(evidence, progress)
    try:
        finding = searcher.find()
    except NotRecorded as error:
        return Search(None, searcher.layers, (f"no node was located: {error}",))
    if finding is None and evidence.verdict == "different":
        return Search(None, searcher.layers, ("no node was located: no part of the model shows the fault",))
    return Search(finding, searcher.layers, searcher.notes if finding is None else ())


class _Searcher:
    def __init__(self, evidence: Evidence, progress: Progress) -> None:
        self._evidence = evidence
        self._progress = progress
        self._sides = {"a": evidence.a, "b": evidence.b}
        self._feeds = {letter: evidence.boundary.feeds(letter, evidence.call) for letter in self._sides}
        self._networks = {"a": Network(evidence.a.path, self._feeds["a"])}
        if evidence.is_one_model:
            self._networks["b"] = self._networks["a"]
        else:
            self._networks["b"] = Network(evidence.b.path, self._feeds["b"])
        self.layers: tuple[Layer, ...] = ()
        self.notes: tuple[str, ...] = ()

    def find(self) -> Finding | None:
        evidence = self._evidence
        if evidence.failing is not None:
            return self._failing(*evidence.failing)
        if evidence.random:
            letter = evidence.random[0]
            finding = first_random(
                self._sides[letter], self._networks[letter], self._feeds[letter], self._progress
            )
            if finding is not None:
                return finding
        return self._in_one_model() if evidence.is_one_model else self._in_two_models()

    def _failing(self, side: Side, failure: Answer) -> Finding | None:
        """The other side tells what the failing node should give, if it can run this model."""
        try:
            return self._one_model(side.letter).failing_node(failure)
        except NotRecorded:
            letter = side.letter
            return first_failing(side, self._networks[letter], self._feeds[letter], failure, self._progress)

    def _in_one_model(self) -> Finding | None:
        evidence = self._evidence
        if evidence.verdict == "different":
            return self._between_backends() or self._non_finite()
        # A wrong kernel can hide behind outputs that hardly depend on it.
        may_hide = evidence.verdict != "same" and evidence.stated is None
        finding = self._one_model("a").wrong_node(clearly=True) if may_hide else None
        return finding or self._non_finite()

    def _in_two_models(self) -> Finding | None:
        evidence = self._evidence
        models = TwoModels(self._sides, self._networks, evidence.boundary, evidence.call, self._progress)
        self.layers = tuple(models.layers())
        finding = self._non_finite()
        if finding is not None:
            return finding
        if evidence.verdict != "different":
            changed = models.changed_weights()
            if not changed:
                return None
            self.notes = (f"B has other values in {listed(changed)}",)
            return models.changed_step() if evidence.stated is None else None
        finding = models.changed_step()
        if finding is None and evidence.a.setup != evidence.b.setup:
            finding = self._between_backends()
        return finding or models.magnifying_step(evidence.stated)

    def _between_backends(self) -> Finding | None:
        search = self._one_model("a")
        return search.wrong_node() or search.differing_nodes(self._evidence.stated)

    def _one_model(self, letter: str) -> OneModel:
        """The search in one side's model, which takes the other side's backend on trust."""
        other = "b" if letter == "a" else "a"
        sides = self._sides
        return OneModel(
            sides[letter], sides[other], self._networks[letter], self._feeds[letter], self._progress
        )

    def _non_finite(self) -> Finding | None:
        for letter, outputs in self._evidence.outputs.items():
            if has_non_finite(dict(outputs)):
                side = self._sides[letter]
                return first_non_finite(side, self._networks[letter], self._feeds[letter], self._progress)
        return None
