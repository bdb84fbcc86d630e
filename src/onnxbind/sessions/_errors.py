"""Failures of a backend that the conformance runner tells apart."""

from onnxbind.errors import ExecutionError


class MalformedOutputs(ExecutionError):
    """The backend answered, but with the wrong number or kind of outputs."""


class BackendDied(ExecutionError):
    """The program behind an `exec:` backend ended without an answer."""
