"""What a case expects, and how closely. With `--against`, another backend computes the values."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from onnxbind._util import data_folder
from onnxbind.conformance._disagreements import disagreements
from onnxbind.conformance._entry import model_without_weights
from onnxbind.conformance._judge._conduct import is_stale
from onnxbind.conformance._settings import Settings, thread_count
from onnxbind.errors import FormatError, OnnxBindError, ValidationError
from onnxbind.graphs import ModelSource
from onnxbind.sessions import InvalidModel, Session, StoredModel, checked_settings, open_for_judging
from onnxbind.testdata_loader import DEFAULT_ATOL, Case, DataSet
from onnxbind.typeinfo import Signature
from onnxbind.values import NamedValues, clone, dimension_names, sample

if TYPE_CHECKING:
    from onnx import ModelProto

    from onnxbind.comparing import Judgment

_BFLOAT16_RTOL = 2**-6  # ONNX's floor for a type whose neighbouring values are further apart than 1e-3.


class NotApplicable(Exception):
    """There is nothing to compare the backend with."""


def answered(case: Case, stored: list[DataSet], settings: Settings) -> Iterator[DataSet]:
    """The `stored` inputs, or else sampled ones, with what the other backend makes of them."""
    if not case.signature.outputs:
        raise FormatError("the model has no output, so there is nothing to compare")
    questions = stored or list(_sampled(case, settings))
    try:
        with _running_oracle(settings):
            return iter(_answers(case, questions, settings))
    except OnnxBindError as error:
        if is_fault_of_case(error):
            raise
        raise NotApplicable(f"{settings.against} gives nothing to compare with: {error}") from None


@contextmanager
def _running_oracle(settings: Settings) -> Iterator[None]:
    """If the process dies, the last of these lines tells which backend was at work."""
    sys.stderr.write(f"running {settings.against} for the expected values\n")
    yield
    sys.stderr.write("running the backend under test\n")


def _opened(model: ModelSource | StoredModel, settings: Settings) -> Session:
    return open_for_judging(model, settings.against, checked_settings(threads=thread_count(settings)))


def is_fault_of_case(error: BaseException) -> bool:
    # `InvalidModel` is only one runtime's opinion.
    return isinstance(error, FormatError | ValidationError) and not isinstance(error, InvalidModel)


def _answers(case: Case, questions: list[DataSet], settings: Settings) -> list[DataSet]:
    reopen = partial(_opened, case.model_path or case.model, settings)
    with reopen() as oracle:
        answers = [
            DataSet(each.inputs, oracle.run(clone(dict(each.inputs))), name=each.name) for each in questions
        ]
        if is_stale(oracle, reopen, answers[-1].inputs, answers[-1].outputs):
            raise NotApplicable(
                f"{settings.against} gives stale results, so there is nothing to compare with"
            )
    return answers


def _sampled(case: Case, settings: Settings) -> Iterator[DataSet]:
    signature = Signature.from_model(case.model_path or case.model, derive=True)
    own = dimension_names(signature.inputs.values())
    dims = {name: size for name, size in settings.dims.items() if name in own}  # The rest are other cases'.
    for seed in range(settings.seed, settings.seed + settings.samples):
        yield DataSet(sample(signature, seed=seed, dims=dims), NamedValues(), name=f"seed {seed}")


class Standard:
    """Stored outputs are held to ONNX's tolerance, and another backend's to the judge of `compare`.

    A tolerance that the settings or the case state holds for both.
    """

    def __init__(self, case: Case, settings: Settings) -> None:
        self._case = case
        self._settings = settings
        self._signature = case.signature
        self.rtol = case.rtol if settings.rtol is None else settings.rtol
        self.atol = case.atol if settings.atol is None else settings.atol
        states_rtol = settings.rtol is not None or case.states_rtol
        states_atol = settings.atol is not None or case.atol != DEFAULT_ATOL
        self.bfloat16_rtol = 0.0 if states_rtol else _BFLOAT16_RTOL
        self._goes_by_rounding = bool(settings.against) and not states_rtol and not states_atol

    def faults(self, actual: Mapping[str, Any], data_set: DataSet) -> tuple[list[str], tuple[float, float]]:
        """A line for each way in which the outputs are wrong, and the rtol and atol of the first."""
        expected = data_set.outputs
        bounds = {"rtol": self.rtol, "atol": self.atol, "bfloat16_rtol": self.bfloat16_rtol}
        if not self._goes_by_rounding:
            return disagreements(actual, expected, self._signature, **bounds), (self.rtol, self.atol)
        # The judge takes two models, and so any element type. A backend must give the declared one.
        lines = disagreements(actual, expected, self._signature, rtol=0, atol=math.inf)
        if lines:
            return lines, (self.rtol, self.atol)
        judgments = _judgments(self._case, self._settings, data_set, actual)
        wrong = {name: judgment for name, judgment in judgments.items() if judgment.differs}
        lines = [f"output {name!r}: {judgment}" for name, judgment in wrong.items()]
        return lines, next((judgment.tolerance for judgment in wrong.values()), (self.rtol, self.atol))


def _judgments(
    case: Case, settings: Settings, data_set: DataSet, actual: Mapping[str, Any]
) -> "dict[str, Judgment]":
    from onnxbind.comparing import Judge, Run  # Most runs never need them, and each worker would import them.

    with ExitStack() as sessions:

        def open_on_oracle(model: "ModelProto") -> Callable[[Mapping[str, Any]], Mapping[str, Any]]:
            stored = StoredModel(model, case.model_path and data_folder(case.model_path))
            sessions.close()
            sessions.enter_context(_running_oracle(settings))
            return sessions.enter_context(_opened(stored, settings)).run

        trusted = Run(model_without_weights(case), [data_set.inputs], [data_set.outputs], open_on_oracle)
        tested = trusted._replace(outputs=[actual])
        return Judge(tested, trusted, {name: name for name in data_set.outputs}).judgments()
