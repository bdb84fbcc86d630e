"""The loaded forms of one model: whole, and pruned for the outputs that calls ask for."""

import threading
import weakref
from collections.abc import Collection, Sequence
from typing import NamedTuple

from onnx import ModelProto

from onnxbind.errors import ExecutionError
from onnxbind.graphs._prune import dependencies, prune
from onnxbind.sessions._engine import Backend, Engine, Settings
from onnxbind.sessions._model import StoredModel
from onnxbind.typeinfo import OptionalInfo, TypeInfo


class Needs(NamedTuple):
    """The inputs that some outputs depend on, and whether they depend on every node."""

    inputs: frozenset[str]
    every_node: bool


class Engines:
    """A pruned engine holds its own copy of the weights, so it lives only as long as a plan that uses it."""

    def __init__(self, backend: Backend, model: StoredModel, settings: Settings) -> None:
        self.backend, self.settings, self.signature = backend, settings, model.signature
        self._loaded: tuple[StoredModel, Engine] | None = (model, backend.load(model, settings))
        self._variants: weakref.WeakValueDictionary[object, Engine] = weakref.WeakValueDictionary()
        self._needs: dict[frozenset[str], Needs] = {}
        self._lock = threading.Lock()

    @property
    def closed(self) -> bool:
        return self._loaded is None

    def loaded(self) -> tuple[StoredModel, Engine]:
        """The whole model and its engine."""
        if (loaded := self._loaded) is None:
            raise ExecutionError("the session is closed")
        return loaded

    def needs(self, outputs: Sequence[str]) -> Needs:
        wanted = frozenset(outputs)
        if len(wanted) == len(self.signature.outputs):
            return Needs(frozenset([*self.signature.inputs, *self.signature.overridable]), True)
        if wanted not in self._needs:
            graph = self.loaded()[0].parse().graph
            nodes, values = dependencies(graph, wanted)
            inputs = frozenset(value.name for value in graph.input if value.name in values)
            self._needs[wanted] = Needs(inputs, len(nodes) == len(graph.node))
        return self._needs[wanted]

    def serving(self, inputs: Collection[str], outputs: Sequence[str]) -> Engine:
        """An engine that takes `inputs` and runs no node that `outputs` do not need."""
        model, whole = self.loaded()
        needs = self.needs(outputs)
        overridden = frozenset(n for n in inputs if n in self.signature.overridable and n in needs.inputs)
        if all(map(whole.overrides, overridden)):
            overridden = frozenset()
        is_fed = all(n in inputs or isinstance(t, OptionalInfo) for n, t in self.signature.inputs.items())
        if needs.every_node and is_fed and not overridden:
            return whole
        kept = tuple(name for name in self.signature.outputs if name in outputs)
        with self._lock:
            engine = self._variants.get((kept, overridden))
            if engine is None:
                variant = prune(model.parse(), kept)
                _remove_initializers(variant, overridden)
                engine = self.backend.load(model.derive(variant), self.settings)
                self._variants[kept, overridden] = engine
            return engine

    def output_types(self, model: ModelProto) -> dict[str, TypeInfo | None]:
        """The types that the runtime gives the outputs of `model`, which was made from this one."""
        engine = self.backend.load(self.loaded()[0].derive(model), self.settings)
        try:
            return {name: engine.output_type(name) for name in engine.signature.outputs}
        finally:
            engine.close()

    def close(self) -> None:
        with self._lock:
            loaded, self._loaded = self._loaded, None
            engines = [loaded[1], *self._variants.values()] if loaded else []
        for engine in engines:
            engine.close()


def _remove_initializers(model: ModelProto, names: Collection[str]) -> None:
    """Make plain inputs of overridable ones, for a backend that would keep their stored values."""
    graph = model.graph
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in names:
            del graph.initializer[index]
    for index in reversed(range(len(graph.sparse_initializer))):
        if graph.sparse_initializer[index].values.name in names:
            del graph.sparse_initializer[index]
