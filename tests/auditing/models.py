"""Short ways to audit a small model, and to read the result."""

import tempfile
from pathlib import Path

import onnx

from onnxbind.auditing import audit
from onnxbind.editing import edit
from tests.sessions.models import model


def audited(graph, *, ranges=None, backend=None, dims=None, timeout=None):
    """The audit of a model, or of a graph in ONNX's text syntax."""
    subject = model(graph) if isinstance(graph, str) else graph
    if ranges:
        subject = edit(subject, ranges=ranges)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        onnx.save(subject, path)
        return audit(path, backend=backend, dims=dims or {}, timeout=timeout)


def problems(result):
    return [(problem.kind, problem.path) for problem in result.problems]


def observed(result):
    signature = result.observed
    return {name: str(info) for name, info in (signature.inputs | signature.outputs).items()}


def findings(result):
    """All that the audit has to say against a signature, or could not tell."""
    return [*result.problems, *result.notes, *result.undecided]
