"""Running one case and deciding its outcome. This is the work of a worker process."""

from onnxbind.conformance._judge._judge import CaseJudgment, explain_inputs, identify_backends, judge

__all__ = ["CaseJudgment", "explain_inputs", "identify_backends", "judge"]
