"""One graph run again and again over the same arrays, as a training step is."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper

from onnxbind.graphs import every_name, fresh_name, replace_all
from onnxbind.sessions._backends._onnxruntime_errors import translated
from onnxbind.sessions._backends.onnxruntime._binding import bind_arrays, place_of
from onnxbind.sessions._backends.onnxruntime._session import create_session
from onnxbind.sessions._engine import Arrays
from onnxbind.sessions._settings import EngineSettings
from onnxbind.values import onnxruntime


def _defaults() -> dict[str, Any]:
    return {
        # A memory pattern is a second copy of the activations beside the first run's, and a plan for each
        # shape.
        "enable_mem_pattern": False,
        # The graph's own order takes each weight's gradient while its operands are in the cache, and frees
        # them.
        "execution_order": onnxruntime().ExecutionOrder.PRIORITY_BASED,
        # Its idle threads would otherwise spin through the optimizer's update.
        "session.force_spinning_stop": "1",
    }


class BoundRun:
    """onnxruntime, with parameters and gradients bound once: a run's cost does not grow with their number."""

    def __init__(
        self,
        model: bytes,
        settings: EngineSettings,
        fed: list[str],
        given: Arrays,
        results: list[str],
        targets: Sequence[Arrays],
        constants: Arrays,
    ) -> None:
        session = create_session(model, settings, defaults=_defaults(), constants=constants)
        self._session, self._fed, self._results = session, fed, results
        self._memory = (given, targets)  # A binding holds only the addresses.
        self._scalars: dict[str, NDArray[Any]] = {}
        self._bindings = [session.io_binding() for _ in targets]
        for binding, written in zip(self._bindings, targets, strict=True):
            for name in results:  # First, since outputs are read back by position.
                binding.bind_output(name)
            bind_arrays(binding, given, written)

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

    def _read(self, name: str, value: Any) -> NDArray[Any]:
        # A copy: a view would pin the runtime's arena, and may be of a parameter or of the caller's input.
        array: NDArray[Any] = np.array(value.numpy())
        # The loss is bound once too, as no batch changes its shape; an input passed on would not be copied.
        if array.ndim == 0 and name == self._results[0] and name not in [*self._fed, *self._memory[0]]:
            self._scalars[name] = array.copy()
            for binding in self._bindings:
                binding.bind_output(name, *place_of(self._scalars[name]))
        return array

    def close(self) -> None:
        self._bindings.clear()
        self._session = None


def as_constants(model: ModelProto, unchanging: Arrays) -> Arrays:
    """Make the MatMulNBits nodes read initializers whose data is outside the model. Gives that data.

    onnxruntime lays constants out for its fast kernel, still quantised. With weights that are inputs, it
    expands the whole layer on each run.
    """
    graph = model.graph
    nodes = [node for node in graph.node if node.op_type == "MatMulNBits" and node.input[1] in unchanging]
    names = dict.fromkeys(name for node in nodes for name in node.input[1:] if name in unchanging)
    taken = every_name(graph) if names else set()
    copies = {name: fresh_name(f"{name}_constant", taken) for name in names}
    for name, copy in copies.items():
        code = helper.np_dtype_to_tensor_dtype(unchanging[name].dtype)
        tensor = graph.initializer.add(name=copy, data_type=code, dims=unchanging[name].shape)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="memory")
    for node in nodes:
        replace_all(node.input, [copies.get(name, name) for name in node.input])
    return {copy: unchanging[name] for name, copy in copies.items()}
