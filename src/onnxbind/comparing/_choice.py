"""Which of several calls are fair to judge, and which one shows a fault best."""

import math
from collections.abc import Mapping

from onnx import ModelProto

from onnxbind.comparing._locate import CLEAR_EXCESS
from onnxbind.comparing._measure import Judge, Judgment, Run, has_nan, has_non_finite, pair_up
from onnxbind.graphs import attribute, model_nodes, stored_tensors
from onnxbind.values import from_proto
from onnxbind.workers import Values


def fair_calls(tested: Run, trusted: Run, partners: Mapping[str, str]) -> list[int]:
    """All calls but those whose other shapes, texts or NaN are no fault of A's. Some call must be left.

    Where B gives NaN or overflows for some calls only, those lie outside its domain.
    """
    everyone = list(range(len(trusted.calls)))
    troubled = [_troubled(tested, trusted, partners, call) for call in everyone]
    if all(troubled) or not any(troubled):
        return everyone
    means_infinity = _stores_infinity(trusted.model)
    spoiled = [_is_spoiled(outputs, means_infinity=means_infinity) for outputs in trusted.outputs]
    flips = Judge(tested, trusted, partners).flips()

    def is_excused(call: int) -> bool:
        return (spoiled[call] and not all(spoiled)) or flips.explain(call, troubled[call])

    return [call for call in everyone if not troubled[call] or not is_excused(call)]


def telling_call(
    tested: Run, trusted: Run, partners: Mapping[str, str], judgments: Mapping[str, Judgment]
) -> int:
    """The first call that shows a fault clearly, or else at all, or else that gives NaN."""
    everyone = range(len(trusted.calls))
    if any(each.pair.problem for each in judgments.values()):
        return next(call for call in everyone if _troubled(tested, trusted, partners, call))
    for bound in (CLEAR_EXCESS, 1):
        calls = [call for each in judgments.values() for call in each.pair.calls_of(each.excesses > bound)]
        if calls:
            return min(calls)
    return next((call for call in everyone if has_non_finite(dict(trusted.outputs[call]))), 0)


def _troubled(tested: Run, trusted: Run, partners: Mapping[str, str], call: int) -> Values:
    """Those of A's outputs that differ in more than the size of their numbers."""
    ours = tested.outputs[call]
    theirs = trusted.outputs[call]
    return {name: ours[name] for name in partners if pair_up([ours[name]], [theirs[partners[name]]]).problem}


def _is_spoiled(outputs: Values, *, means_infinity: bool) -> bool:
    return any(map(has_nan, outputs.values())) if means_infinity else has_non_finite(dict(outputs))


def _stores_infinity(model: ModelProto) -> bool:
    """Such a model may give infinity on purpose, as for a masked score."""
    scalars = [each for each in stored_tensors(model) if math.prod(each.dims) == 1 and not each.external_data]
    numbers = [attribute(node, "value_float", 0.0) for node in model_nodes(model)]
    return has_non_finite([*map(from_proto, scalars), *numbers])
