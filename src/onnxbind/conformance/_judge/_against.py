"""`--against`: expected values that another backend computes."""

import sys
from collections.abc import Iterator
from functools import partial

from onnxbind.conformance._judge._conduct import is_stale
from onnxbind.conformance._settings import Settings, thread_count
from onnxbind.errors import FormatError, OnnxBindError, ValidationError
from onnxbind.sessions import InvalidModel, checked_settings, open_for_judging
from onnxbind.testdata_loader import Case, DataSet
from onnxbind.typeinfo import Signature
from onnxbind.values import NamedValues, clone, dimension_names, sample


class NotApplicable(Exception):
    """There is nothing to compare the backend with."""


def answered(case: Case, stored: list[DataSet], settings: Settings) -> Iterator[DataSet]:
    """The `stored` inputs, or else sampled ones, with what the other backend makes of them."""
    if not case.signature.outputs:
        raise FormatError("the model has no output, so there is nothing to compare")
    questions = stored or list(_sampled(case, settings))
    # If the process dies, the last of these lines tells which backend was at work.
    sys.stderr.write(f"running {settings.against} for the expected values\n")
    try:
        answers = _answers(case, questions, settings)
    except OnnxBindError as error:
        if is_fault_of_case(error):
            raise
        raise NotApplicable(f"{settings.against} gives nothing to compare with: {error}") from None
    sys.stderr.write("running the backend under test\n")
    return iter(answers)


def is_fault_of_case(error: BaseException) -> bool:
    # `InvalidModel` is only one runtime's opinion.
    return isinstance(error, FormatError | ValidationError) and not isinstance(error, InvalidModel)


def _answers(case: Case, questions: list[DataSet], settings: Settings) -> list[DataSet]:
    oracle_settings = checked_settings(threads=thread_count(settings))
    reopen = partial(open_for_judging, case.model_path or case.model, settings.against, oracle_settings)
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
