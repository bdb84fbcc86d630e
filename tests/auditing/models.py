"""Short ways to audit a small model, and to read the result."""

from onnxbind.auditing import audit
from onnxbind.editing import edit
from tests.sessions.models import model


def audited(graph, *, ranges=None, **options):
    """The audit of a model, or of a graph in ONNX's text syntax."""
    subject = model(graph) if isinstance(graph, str) else graph
    if ranges:
        subject = edit(subject, ranges=ranges)
    return audit(subject, **options)


def problems(result):
    return [(problem.kind, problem.path) for problem in result.problems]


def observed(result):
    signature = result.observed
    return {name: str(info) for name, info in (signature.inputs | signature.outputs).items()}


def findings(result):
    """All that the audit has to say against a signature, or could not tell."""
    return [*result.problems, *result.notes, *result.undecided]
