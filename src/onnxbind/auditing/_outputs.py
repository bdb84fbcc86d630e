"""The outputs of the calls that worked, against their declarations."""

from collections.abc import Collection, Iterator, Sequence

from onnxbind.auditing._results import Untruth
from onnxbind.errors import Problem
from onnxbind.typeinfo import Signature
from onnxbind.values import FeedChecker, dimension_names
from onnxbind.workers import Trial


def misfits(declared: Signature, trial: Trial) -> dict[str, Problem]:
    """The first way in which each output of a call is not as declared."""
    found: dict[str, Problem] = {}
    for problem in FeedChecker(declared, dims="error").check_outputs(trial.reply.outputs, trial.sizes):
        output = max(filter(problem.path.startswith, declared.outputs), key=len)
        found.setdefault(output, problem)
    return found


def untrue_outputs(
    declared: Signature, working: Sequence[Trial], irregular: Collection[str]
) -> Iterator[Untruth]:
    """An output that follows an `irregular` size need fit only some calls: the others may make no sense."""
    calls = [misfits(declared, trial) for trial in working]
    for name, info in declared.outputs.items():
        problems = [found[name] for found in calls if name in found]
        is_lenient = any(dim in irregular for dim in dimension_names([info]))
        if not problems or (is_lenient and len(problems) < len(working)):
            continue
        first = problems[0]
        yield Untruth("output", name, first.expected, first.actual, first.note)
