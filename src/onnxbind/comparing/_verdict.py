"""From the judgments of the outputs to one verdict. A pass needs evidence."""

from collections.abc import Iterable, Mapping, Sequence
from typing import get_args

import attrs

from onnxbind._util import listed
from onnxbind.comparing._measure import Judgment, difference
from onnxbind.comparing._results import Comparison, Verdict


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=get_args(Verdict).index)


def with_outputs(result: Comparison, judgments: Mapping[str, Judgment]) -> Comparison:
    """`result` with the figures of each output, and the verdict that they and its boundary give."""
    notes = [f"{side.upper()} is random: it gives other outputs for the same call" for side in result.random]
    spoiled = [name for name, each in judgments.items() if each.pair.shared_non_finite]
    if spoiled:
        notes.append(f"both sides give NaN or infinity in {listed(spoiled)}")
    outputs = tuple(difference(name, _doubted_if_not_finite(each)) for name, each in judgments.items())
    doubts = [f"{each.name!r}: {each.problem}" for each in outputs if each.verdict == "undecided"]
    if not any(each.pair.finite.size or each.pair.strings for each in judgments.values()):
        doubts.append("every output is empty")
    verdict = "different" if result.boundary else worst(output.verdict for output in outputs)
    result = attrs.evolve(result, verdict=verdict, outputs=outputs, notes=(*result.notes, *notes))
    return with_doubts(result, doubts)


def with_doubts(result: Comparison, doubts: Sequence[str]) -> Comparison:
    """A difference in the outputs or at the boundary stands, whatever else is in doubt."""
    differs = bool(result.boundary) or any(output.verdict == "different" for output in result.outputs)
    if differs or not doubts:
        return result
    return attrs.evolve(result, verdict="undecided", doubts=(*result.doubts, *doubts))


def _doubted_if_not_finite(judgment: Judgment) -> Judgment:
    if judgment.pair.shared_non_finite and not judgment.pair.expected.size:
        return judgment._replace(doubt="no finite number was compared")
    return judgment
