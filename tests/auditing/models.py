"""Short ways to audit a small model, and to read the result."""

from onnx import numpy_helper

from onnxbind.auditing import audit
from onnxbind.graphs import state_constraints
from onnxbind.typeinfo import Constraints
from tests.sessions.models import model

# Made-up values never hit the one rate that its table has a row for.
NEEDS_A_RATE = """g(float[n] x, int64[1] rate) => (float[n] y) <float[1] table = {2}, int64 usual = {16000}> {
    gap = Sub(rate, usual) row = Mul(gap, gap) gain = Gather(table, row) y = Mul(x, gain) }"""


def audited(graph, *, ranges=None, multiples=None, **options):
    """The audit of a model, or of a graph in ONNX's text syntax."""
    subject = model(graph) if isinstance(graph, str) else graph
    if ranges or multiples:
        state_constraints(subject, Constraints(ranges=ranges or {}, multiples=multiples or {}))
    return audit(subject, **options)


def with_weights(graph, **arrays):
    """A model with these initializers, for those that are too long to write out."""
    subject = model(graph)
    subject.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    return subject


def problems(result):
    return [(problem.kind, problem.path) for problem in result.problems]


def observed(result):
    signature = result.observed
    return {name: str(info) for name, info in (signature.inputs | signature.outputs).items()}


def findings(result):
    """All that the audit has to say against a signature, or could not tell."""
    return [*result.problems, *result.notes, *result.undecided]
