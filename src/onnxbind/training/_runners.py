"""Running one graph again and again over the same parameters, writing into the same arrays."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from onnx import ModelProto, TensorProto, defs, helper

from onnxbind.errors import OnnxBindError
from onnxbind.graphs._models import serialize
from onnxbind.graphs._opset import lower_opset
from onnxbind.graphs._prune import prune
from onnxbind.sessions import Session
from onnxbind.sessions._backends import resolve
from onnxbind.sessions._engine import Settings
from onnxbind.sessions._ort_errors import translated
from onnxbind.sessions._ort_session import FATAL_ONLY, create_session
from onnxbind.training._checkpoint_format import Array
from onnxbind.training._tuning import tune
from onnxbind.typeinfo import Signature, TensorInfo
from onnxbind.values._ort_import import onnxruntime

Arrays = Mapping[str, Array]


class Runner(ABC):
    """A loaded graph whose `given` inputs are read afresh on each run."""

    @abstractmethod
    def run(self, feeds: Mapping[str, Any], target: int) -> dict[str, Any]:
        """Give the results by name, and write the other outputs into the arrays of `targets[target]`."""

    @abstractmethod
    def close(self) -> None:
        """Release the runtime's memory and threads."""


class Runtime:
    """Where graphs are to run."""

    def __init__(self, backend: str | None, providers: Any, threads: int | None, options: Any) -> None:
        self._settings = Settings.checked(providers=providers, threads=threads, options=options)
        self._backend = backend
        self._is_onnxruntime = resolve(backend).name == "onnxruntime"
        self.threads: int | None = threads or getattr(options, "intra_op_num_threads", 0) or None

    def open(
        self, model: ModelProto, *, given: Arrays, results: Sequence[str], targets: Sequence[Arrays]
    ) -> Runner:
        """Load the part of `model` that computes `results` and the outputs named in each of `targets`."""
        settings, results = self._settings, list(dict.fromkeys(results))
        model = prune(model, [*results, *targets[0]])
        if self._is_onnxruntime:
            model = lower_opset(model, newest_opset())
            tune(model, {**given, **targets[0]})
        signature = Signature.from_model(model)
        given = {name: array for name, array in given.items() if name in signature.inputs}
        fed = [name for name in signature.inputs if name not in given]
        # On another device a bound input is copied once, and would miss every update.
        on_cpu = settings.device() == "CPU" and not getattr(settings.options, "has_providers", bool)()
        if self._is_onnxruntime and on_cpu and _is_bindable(signature) and (data := serialize(model)):
            return _BoundRunner(create_session(data, _for_training(settings)), fed, given, results, targets)
        session = Session(
            model,
            backend=self._backend,
            providers=list(settings.providers.items()) or None,
            threads=settings.threads,
            options=settings.options,
            dims="ignore",
        )
        return _PlannedRunner(session, fed, given, results, targets)


def _for_training(settings: Settings) -> Settings:
    """Our own session options, unless the caller brought some."""
    if settings.options is not None:
        return settings
    ort = onnxruntime()
    options = ort.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    # A memory pattern is a second copy of the activations beside the first run's, and a plan for each shape.
    options.enable_mem_pattern = False
    # The graph's own order takes each weight's gradient while its operands are in the cache, and frees them.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    # Its idle threads would otherwise spin through the optimizer's update.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return attrs.evolve(settings, options=options)


@functools.cache
def newest_opset() -> int:
    """The newest opset that both onnx and onnxruntime know; onnxruntime tells only by refusing."""
    value = helper.make_tensor_value_info("x", TensorProto.FLOAT, [])
    graph, settings = helper.make_graph([], "probe", [value], [value]), Settings(threads=1)
    version: int = defs.onnx_opset_version()
    while version > 17:
        probe = helper.make_model(graph, opset_imports=[helper.make_opsetid("", version)], ir_version=8)
        try:
            create_session(probe.SerializeToString(), settings)
        except OnnxBindError:
            version -= 1
        else:
            break
    return version


def _is_bindable(signature: Signature) -> bool:
    """Whether every value is a tensor that numpy and onnxruntime lay out alike."""
    declared = [*signature.inputs.values(), *filter(None, signature.outputs.values())]
    return all(
        isinstance(info, TensorInfo)
        and info.element_type.dtype.kind in "biuf"
        and info.element_type.is_native
        for info in declared
    )


def _place(array: Array) -> tuple[Any, ...]:
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data


class _BoundRunner(Runner):
    """onnxruntime, with parameters and gradients bound once: a run's cost does not grow with their number."""

    def __init__(
        self, session: Any, fed: list[str], given: Arrays, results: list[str], targets: Sequence[Arrays]
    ) -> None:
        self._session, self._fed, self._results = session, fed, results
        self._memory = (given, targets)  # A binding holds only the addresses.
        self._scalars: dict[str, Array] = {}
        self._bindings = [session.io_binding() for _ in targets]
        for binding, written in zip(self._bindings, targets, strict=True):
            for name in results:  # First, since outputs are read back by position.
                binding.bind_output(name)
            for name, array in given.items():
                binding.bind_input(name, *_place(array))
            for name, array in written.items():
                binding.bind_output(name, *_place(array))

    def run(self, feeds: Mapping[str, Any], target: int) -> dict[str, Any]:
        binding, scalars = self._bindings[target], self._scalars
        arrays = [np.asarray(feeds[name], order="C") for name in self._fed]
        try:
            for name, array in zip(self._fed, arrays, strict=True):
                binding.bind_cpu_input(name, array)
            for name in self._results:  # The last run's would stay bound, with their shapes.
                if name not in scalars:
                    binding.bind_output(name)
            self._session.run_with_iobinding(binding)
        except Exception as error:  # Its exceptions share no narrower base.
            raise translated(error) from error
        values = binding.get_outputs_as_ortvaluevector() if len(scalars) < len(self._results) else ()
        return {
            name: scalars[name].copy() if name in scalars else self._read(name, values[index])
            for index, name in enumerate(self._results)
        }

    def _read(self, name: str, value: Any) -> Array:
        # A copy: a view would pin the runtime's arena, and may be of a parameter or of the caller's input.
        array: Array = np.array(value.numpy())
        # The loss is bound once too, as no batch changes its shape; an input passed on would not be copied.
        if array.ndim == 0 and name == self._results[0] and name not in [*self._fed, *self._memory[0]]:
            self._scalars[name] = array.copy()
            for binding in self._bindings:
                binding.bind_output(name, *_place(self._scalars[name]))
        return array

    def close(self) -> None:
        self._bindings.clear()
        self._session = None


class _PlannedRunner(Runner):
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
