"""How closely the outputs of a case must match."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from onnxbind.conformance._disagreements import disagreements
from onnxbind.conformance._entry import model_without_weights
from onnxbind.conformance._settings import Settings
from onnxbind.testdata_loader import DEFAULT_ATOL, Case, DataSet

if TYPE_CHECKING:
    from onnxbind.comparing import Judge

_BFLOAT16_RTOL = 2**-6  # ONNX's floor for a type whose neighbouring values are further apart than 1e-3.


class Standard:
    """Stored outputs are held to ONNX's tolerance, and another backend's to the judge of `compare`.

    A tolerance that the settings or the case state holds for both.
    """

    def __init__(self, case: Case, settings: Settings) -> None:
        self._signature = case.signature
        self.rtol = case.rtol if settings.rtol is None else settings.rtol
        self.atol = case.atol if settings.atol is None else settings.atol
        states_rtol = settings.rtol is not None or case.states_rtol
        states_atol = settings.atol is not None or case.atol != DEFAULT_ATOL
        self.bfloat16_rtol = 0.0 if states_rtol else _BFLOAT16_RTOL
        self._judge: Judge | None = None
        if settings.against and not states_rtol and not states_atol:
            self._judge = _judge_of(case)

    def faults(self, actual: Mapping[str, Any], data_set: DataSet) -> tuple[list[str], tuple[float, float]]:
        """A line for each way in which the outputs are wrong, and the rtol and atol of the first."""
        expected = data_set.outputs
        bounds = {"rtol": self.rtol, "atol": self.atol, "bfloat16_rtol": self.bfloat16_rtol}
        if self._judge is None:
            return disagreements(actual, expected, self._signature, **bounds), (self.rtol, self.atol)
        # The judge takes two models, and so any element type. A backend must give the declared one.
        lines = disagreements(actual, expected, self._signature, rtol=0, atol=math.inf)
        if lines:
            return lines, (self.rtol, self.atol)
        judgments = {
            name: self._judge.output(name, [data_set.inputs], [actual[name]], [expected[name]])
            for name in expected
        }
        wrong = {name: judgment for name, judgment in judgments.items() if judgment.differs}
        lines = [f"output {name!r}: {judgment}" for name, judgment in wrong.items()]
        return lines, next((judgment.tolerance for judgment in wrong.values()), (self.rtol, self.atol))


def _judge_of(case: Case) -> "Judge":
    from onnxbind.comparing import Judge  # Most runs never need it, and each worker would import it.

    model = model_without_weights(case)
    return Judge(model, model, {name: name for name in case.signature.outputs})
