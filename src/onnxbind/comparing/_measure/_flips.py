"""Ties and steps, where the last bit of a value decides between two results.

Among thousands of made-up rows some lie on such an edge, and two honest runs part there. What the trusted
model itself changes when those values move by their last bits is no evidence against the tested one.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from onnxbind.comparing._measure._judgment import Judgment
from onnxbind.comparing._measure._numbers import is_number
from onnxbind.comparing._measure._precision import Outline
from onnxbind.comparing._measure._shaking import edges, shaken_at_edges
from onnxbind.comparing._measure._spread import Run, Spread
from onnxbind.errors import OnnxBindError
from onnxbind.workers import Values

_SAMPLES = 16
_MARGIN = 3  # The real flips move an element as far as the sampled ones do.


class Flips:
    """`partners` gives the `trusted` run's name for each output. `epsilon` is the coarser side's.

    A quantiser's flip moves all that follows, and could hide a small change between two models. So
    quantisers count only if `is_one_model`.
    """

    def __init__(
        self,
        trusted: Run,
        outline: Outline,
        partners: Mapping[str, str],
        epsilon: float,
        *,
        is_one_model: bool,
    ) -> None:
        self._partners = partners
        self._trusted = trusted
        self._edges = edges(outline, with_quantisers=is_one_model)
        names = list(partners.values())
        self._spread = Spread(trusted, names, lambda: shaken_at_edges(outline, names, self._edges, epsilon))

    def explain(self, call: int, actual: Values) -> bool:
        """Whether they give the `actual` texts and shapes of these outputs."""
        if not self._edges:
            return False
        try:
            samples = [self._trusted.outputs[call], *(self._spread.sample(call) for _ in range(_SAMPLES))]
        except OnnxBindError:
            return False
        return all(
            _is_among(value, [sample[self._partners[name]] for sample in samples])
            for name, value in actual.items()
        )

    def allowed_for(
        self, judgments: Mapping[str, Judgment], *, in_every_call: bool = False
    ) -> dict[str, Judgment]:
        """The judgments with room for them, if some call agrees without it or they may be `in_every_call`."""
        differing = {name: each for name, each in judgments.items() if each.differs}
        calls = {call for each in differing.values() for call in each.pair.calls_of(each.excesses > 1)}
        has_problem = any(each.pair.problem for each in differing.values())
        has_witness = in_every_call or len(calls) < len(self._trusted.calls)
        if not self._edges or has_problem or not has_witness:
            return dict(judgments)
        try:
            self._spread.measure(sorted(calls), _SAMPLES)
        except OnnxBindError:
            return dict(judgments)
        return dict(judgments) | {name: self._widened(name, each) for name, each in differing.items()}

    def _widened(self, name: str, judgment: Judgment) -> Judgment:
        pair = judgment.pair
        room = _MARGIN * self._spread.allowed(self._partners[name], pair)
        # An index that can change can become any other, and so can the element that it picks.
        is_picked = room > (0 if pair.is_whole else np.abs(pair.expected))
        return judgment._replace(atol=judgment.atol + np.where(is_picked, pair.errors, room))


def _is_among(actual: Any, samples: Iterable[Any]) -> bool:
    if not isinstance(actual, np.ndarray):
        return False
    plain, *others = samples
    alike = [sample for sample in (plain, *others) if np.shape(sample) == actual.shape]
    if np.shape(plain) != actual.shape:
        return bool(alike)
    return not is_number(actual) and bool(np.any([sample == actual for sample in alike], axis=0).all())
