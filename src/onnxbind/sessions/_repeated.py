"""Running one graph again and again over the same parameters, writing into the same arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from onnxbind._protos import ModelProto
from onnxbind.graphs import serialize
from onnxbind.sessions._backends import resolve
from onnxbind.sessions._engine import Arrays
from onnxbind.sessions._session import Session, open_for_judging
from onnxbind.sessions._settings import EngineSettings
from onnxbind.typeinfo import Signature, TensorInfo


class RepeatedRun(Protocol):
    """A loaded graph whose `given` inputs are read afresh on each run."""

    def run(self, feeds: Mapping[str, Any], target: int) -> dict[str, Any]:
        """Give the results by name, and write the other outputs into the arrays of `targets[target]`."""

    def close(self) -> None:
        """Release the runtime's memory and threads."""


def runs_on_onnxruntime_cpu(backend: object, settings: EngineSettings) -> bool:
    """Whether graphs will meet the kernels that our CPU rewrites were measured on."""
    if resolve(backend).spec != "onnxruntime":
        return False
    from onnxbind.sessions._backends.onnxruntime import is_cpu_only

    return is_cpu_only(settings)


def channel_block() -> int | None:
    """How many channels onnxruntime's blocked kernels take at once on this processor; None if it has none."""
    from onnxbind.sessions._backends.onnxruntime import block_size

    return block_size()


def open_repeated(
    model: ModelProto,
    backend: object,
    settings: EngineSettings,
    *,
    given: Arrays,
    results: list[str],
    targets: Sequence[Arrays],
    unchanging: Arrays,
) -> RepeatedRun:
    """`unchanging` are further given inputs, which nobody writes to. `model` may be changed."""
    given = {**given, **unchanging}
    signature = Signature.from_model(model)
    given = {name: array for name, array in given.items() if name in signature.inputs}
    fed = [name for name in signature.inputs if name not in given]
    # On another device a bound input is copied once, and would miss every update.
    if runs_on_onnxruntime_cpu(backend, settings) and _is_bindable(signature):
        from onnxbind.sessions._backends.onnxruntime import BoundRun, as_constants

        # A caller's own SessionOptions must not be left holding our arrays.
        constants = as_constants(model, unchanging) if isinstance(settings.options, Mapping | None) else {}
        if data := serialize(model):
            return BoundRun(data, settings, fed, given, results, targets, constants)
    return _PlannedRun(open_for_judging(model, backend, settings), fed, given, results, targets)


def _is_bindable(signature: Signature) -> bool:
    """Whether every value is a tensor that numpy and onnxruntime lay out alike."""
    declared = [*signature.inputs.values(), *filter(None, signature.outputs.values())]
    return all(
        isinstance(info, TensorInfo)
        and info.element_type.dtype.kind in "biuf"
        and info.element_type.is_native
        for info in declared
    )


class _PlannedRun:
    """Any backend, and any type of input, through an inference session."""

    def __init__(
        self, session: Session, fed: list[str], given: Arrays, results: list[str], targets: Sequence[Arrays]
    ) -> None:
        self._session, self._fed, self._results, self._targets = session, fed, results, targets
        self._given = list(given.values())
        self._call = session.plan(inputs=[*fed, *given], outputs=[*results, *targets[0]])

    def run(self, feeds: Mapping[str, Any], target: int) -> dict[str, Any]:
        values = self._call(*(feeds[name] for name in self._fed), *self._given, out=self._targets[target])
        return dict(zip(self._results, values, strict=False))

    def close(self) -> None:
        self._session.close()
