"""Loading a session's graphs on its backend, rewritten for that backend's kernels."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from onnx import ModelProto

from onnxbind.errors import ExecutionError
from onnxbind.graphs import Weights, prune
from onnxbind.graphs.opsets import lower_opset
from onnxbind.sessions import (
    RepeatedRun,
    channel_block,
    checked_settings,
    open_repeated,
    resolve,
    runs_on_onnxruntime_cpu,
)
from onnxbind.training._artifacts import as_inputs
from onnxbind.training._artifacts.passes import rewrite_for_cpu
from onnxbind.training._blocked import use_blocked_kernels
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
        may_block: bool = True,
    ) -> RepeatedRun:
        """Load the part of `model` that computes `results` and the outputs named in each of `targets`."""
        results = list(dict.fromkeys(results))
        part = prune(model, [*results, *targets[0]])
        base = as_inputs(part, weights)
        if self._newest_opset is not None:
            part = lower_opset(part, self._newest_opset)
        is_blocked = False
        if runs_on_onnxruntime_cpu(self._backend, self._settings):
            rewrite_for_cpu(part)
            is_blocked = may_block and use_blocked_kernels(part, channel_block)
        runner = open_repeated(
            part,
            self._backend,
            self._settings,
            given=given,
            results=results,
            targets=targets,
            unchanging=base,
        )
        if not is_blocked:
            return runner
        plainly = partial(
            self.open, model, weights, given=given, results=results, targets=targets, may_block=False
        )
        return _BlockedRun(runner, plainly)


class _BlockedRun:
    """A run that the blocked graph fails is left to the graph as it is stored.

    The blocked one cannot take an empty tensor, which may arise anywhere, as when a detector finds nothing.
    And for a batch that is at fault, the stored graph's error names a node that the caller knows.
    """

    def __init__(self, blocked: RepeatedRun, open_plain: Callable[[], RepeatedRun]) -> None:
        self._blocked = blocked
        self._open_plain = open_plain
        self._plain: RepeatedRun | None = None

    def run(self, feeds: Mapping[str, Any], target: int) -> dict[str, Any]:
        try:
            return self._blocked.run(feeds, target)
        except ExecutionError:
            if self._plain is None:
                self._plain = self._open_plain()
        return self._plain.run(feeds, target)

    def close(self) -> None:
        self._blocked.close()
        if self._plain is not None:
            self._plain.close()
