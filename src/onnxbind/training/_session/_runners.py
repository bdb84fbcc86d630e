"""Where a training session's graphs run."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnx import ModelProto

from onnxbind.graphs import Weights, prune
from onnxbind.graphs.opsets import lower_opset
from onnxbind.sessions import RepeatedRun, checked_settings, open_repeated, resolve, runs_on_onnxruntime_cpu
from onnxbind.training._artifacts import as_inputs
from onnxbind.training._artifacts.passes import rewrite_for_cpu
from onnxbind.training._checkpoint import Array


class TrainingRuntime:
    """A backend and its settings."""

    def __init__(self, backend: str | None, providers: Any, threads: int | None, options: Any) -> None:
        self._settings = checked_settings(providers=providers, threads=threads, options=options)
        self._backend = backend
        self._newest_opset = resolve(backend).engine.newest_opset()
        self.threads: int | None = threads or getattr(options, "intra_op_num_threads", 0) or None

    def open(
        self,
        model: ModelProto,
        weights: Weights,
        *,
        given: Mapping[str, Array],
        results: Sequence[str],
        targets: Sequence[Mapping[str, Array]],
    ) -> RepeatedRun:
        """Load the part of `model` that computes `results` and the outputs named in each of `targets`."""
        results = list(dict.fromkeys(results))
        model = prune(model, [*results, *targets[0]])
        base = as_inputs(model, weights)
        if self._newest_opset is not None:
            model = lower_opset(model, self._newest_opset)
        if runs_on_onnxruntime_cpu(self._backend, self._settings):
            rewrite_for_cpu(model)
        return open_repeated(
            model,
            self._backend,
            self._settings,
            given=given,
            results=results,
            targets=targets,
            unchanging=base,
        )
