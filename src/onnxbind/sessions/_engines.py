"""The loaded forms of one model: whole, and pruned for the outputs that calls ask for."""

import pickle
import threading
import weakref
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import attrs

from onnxbind import graphs, values
from onnxbind.errors import ExecutionError, FormatError, UnsupportedError
from onnxbind.sessions._backends import resolve
from onnxbind.sessions._engine import BackendDied, Engine, InvalidModel, ResolvedBackend
from onnxbind.sessions._model import StoredModel
from onnxbind.sessions._settings import SWITCHES, EngineSettings
from onnxbind.typeinfo import (
    Constraints,
    ElementType,
    MapInfo,
    OptionalInfo,
    Signature,
    SparseTensorInfo,
    TensorInfo,
    TypeInfo,
    levels,
)
from onnxbind.values import DimsMode

if TYPE_CHECKING:
    from onnx import ModelProto

    from onnxbind.graphs import ModelSource

_ENCODER_DOMAIN = "ai.onnx.ml"
_TRAINING_DOMAIN = "ai.onnx.preview.training"


class Needs(NamedTuple):
    """The inputs that some outputs depend on, and whether they depend on every node."""

    inputs: frozenset[str]
    every_node: bool


class _User(Protocol):
    def close(self) -> None: ...


def open_engines(
    model: "ModelSource | StoredModel",
    backend: object,
    settings: EngineSettings,
    dims: DimsMode,
    strict: bool,
) -> "Engines":
    runtime = resolve(backend)
    if isinstance(model, StoredModel):
        return Engines(runtime, model, settings, dims, strict)
    stored = StoredModel.with_data_from(model, runtime.engine.supplied_data(settings))
    return Engines(runtime, stored, settings, dims, strict)


def _unpickled(spec: object, *arguments: Any) -> "Engines":
    return Engines(resolve(spec), *arguments)


class Engines:
    """All that a session and its plans share.

    A pruned engine holds its own copy of the weights, so it lives only as long as a plan that uses it.
    `reported` has the values whose untrue declaration has had its warning.
    """

    def __init__(
        self,
        backend: ResolvedBackend,
        model: StoredModel,
        settings: EngineSettings,
        dims: DimsMode,
        strict: bool,
    ) -> None:
        self.backend, self.settings, self.signature = backend, settings, model.signature
        self.dims, self.strict = dims, strict
        self.reported: set[tuple[str, str]] = set()
        self._loaded: tuple[StoredModel, Engine] | None = (model, _load_engine(backend, model, settings))
        self._variants: weakref.WeakValueDictionary[object, Engine] = weakref.WeakValueDictionary()
        self._needs: dict[frozenset[str], Needs] = {}
        self._users: weakref.WeakSet[_User] = weakref.WeakSet()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            pickle.dumps(self.settings)
        except (TypeError, pickle.PicklingError):
            raise UnsupportedError(
                f"a session cannot be pickled with options of type {type(self.settings.options).__name__};"
                " give them as a dict, or make the session in the worker"
            ) from None
        return _unpickled, (self.backend.spec, self.loaded()[0], self.settings, self.dims, self.strict)

    def for_part(self, part: "ModelProto") -> "Engines":
        """The like of these for a model that was made from this one."""
        return Engines(self.backend, self.loaded()[0].derive(part), self.settings, self.dims, self.strict)

    def close_with(self, user: _User) -> None:
        """Have `user` let go of its engine when the session closes."""
        with self._lock:
            self.loaded()
            self._users.add(user)

    def all(self) -> list[Engine]:
        with self._lock:
            return [self.loaded()[1], *self._variants.values()]

    @property
    def closed(self) -> bool:
        return self._loaded is None

    def loaded(self) -> tuple[StoredModel, Engine]:
        """The whole model and its engine."""
        if (loaded := self._loaded) is None:
            raise ExecutionError("the session is closed")
        return loaded

    @cached_property
    def derived(self) -> Constraints:
        """The stated constraints with those that the graph proves, which a session does not enforce."""
        model = self.loaded()[0]
        if model.is_ort_format:
            return self.signature.constraints
        return model.derived_constraints()

    @cached_property
    def table_signature(self) -> Signature:
        """The signature with the texts that the model's encoders know, to which a table's cells are held."""
        signature = self.signature
        has_texts = any(_may_hold_text(level) for info in signature.inputs.values() for level in levels(info))
        if not has_texts or _ENCODER_DOMAIN not in signature.metadata.opsets:
            return signature
        return attrs.evolve(
            signature, constraints=values.with_known_texts(signature.constraints, self.derived)
        )

    def needs(self, outputs: Sequence[str]) -> Needs:
        wanted = frozenset(outputs)
        if len(wanted) == len(self.signature.outputs) or self.loaded()[0].is_ort_format:
            return Needs(frozenset([*self.signature.inputs, *self.signature.overridable]), True)
        if wanted not in self._needs:
            graph = self.loaded()[0].parse().graph
            nodes, used = graphs.dependencies(graph, wanted)
            inputs = frozenset(value.name for value in graph.input if value.name in used)
            self._needs[wanted] = Needs(inputs, len(nodes) == len(graph.node))
        return self._needs[wanted]

    def serving(self, inputs: Collection[str], outputs: Sequence[str]) -> Engine:
        """An engine that takes `inputs` and runs no node that `outputs` do not need."""
        model, whole = self.loaded()
        inputs = set(inputs)
        needs = self.needs(outputs)
        overridden = frozenset(n for n in inputs if n in self.signature.overridable and n in needs.inputs)
        if all(map(whole.overrides, overridden)):
            overridden = frozenset()
        is_fed = all(n in inputs or isinstance(t, OptionalInfo) for n, t in self.signature.inputs.items())
        if needs.every_node and is_fed and not overridden:
            return whole
        wanted = set(outputs)
        kept = tuple(name for name in self.signature.outputs if name in wanted)
        with self._lock:
            engine = self._variants.get((kept, overridden))
            if engine is None:
                variant = graphs.prune(model.parse(), kept)
                _remove_initializers(variant, overridden)
                engine = _load_engine(self.backend, model.derive(variant), self.settings)
                self._variants[kept, overridden] = engine
            return engine

    def output_types(self, model: "ModelProto") -> dict[str, TypeInfo | None]:
        """The types that the runtime gives the outputs of `model`, which was made from this one."""
        engine = _load_engine(self.backend, self.loaded()[0].derive(model), self.settings)
        try:
            return {name: engine.output_type(name) for name in engine.signature.outputs}
        finally:
            engine.close()

    def close(self) -> None:
        with self._lock:
            loaded, self._loaded = self._loaded, None
            held: list[_User] = [*self._users, loaded[1], *self._variants.values()] if loaded else []
        for each in held:
            each.close()


def _remove_initializers(model: "ModelProto", names: Collection[str]) -> None:
    """Make plain inputs of overridable ones, for a backend that would keep their stored values."""
    graph = model.graph
    graphs.remove_named(graph.initializer, names)
    for index in reversed(range(len(graph.sparse_initializer))):
        if graph.sparse_initializer[index].values.name in names:
            del graph.sparse_initializer[index]


def require_switches(backend: ResolvedBackend, settings: EngineSettings) -> None:
    for name in SWITCHES:
        if getattr(settings, name) and name not in backend.engine.switches:
            raise UnsupportedError(f"{backend.name} has no setting for {name}; onnxruntime has")


def _load_engine(backend: ResolvedBackend, model: StoredModel, settings: EngineSettings) -> Engine:
    """Load `model`, and give a failure its true cause."""
    require_switches(backend, settings)
    try:
        return backend.load(model, settings)
    except UnsupportedError as error:
        if _has_gradient_node(model):
            remedy = "onnxbind.autodiff.gradient gives the same gradients in standard operators"
            raise UnsupportedError(f"{error}; {remedy}") from error
        raise
    except (ExecutionError, InvalidModel) as error:
        if model.missing_data is not None:
            raise type(model.missing_data)(
                f"{model.missing_data}; nor do the options supply it ({error})"
            ) from error
        if not isinstance(error, InvalidModel | BackendDied) and _is_invalid(model):
            with model.named():
                raise InvalidModel(str(error)) from error
        raise
    except FormatError:
        if not model.is_ort_format:
            model.parse()  # Damage among the nodes is told in the reader's words, not in the runtime's.
        raise


def _has_gradient_node(model: StoredModel) -> bool:
    if model.is_ort_format or _TRAINING_DOMAIN not in model.signature.metadata.opsets:
        return False
    return any(node.op_type == "Gradient" for node in graphs.model_nodes(model.parse()))


def _is_invalid(model: StoredModel) -> bool:
    """Whether ONNX's own checker refuses the model too."""
    from onnx import checker, shape_inference

    if model.is_ort_format:
        return False
    try:
        checker.check_model(model.standalone().for_runtime(), full_check=True)
    except (checker.ValidationError, shape_inference.InferenceError) as error:
        return "Field 'shape' of 'type' is required" not in str(error)  # Runtimes take an unknown rank.
    except (ValueError, RuntimeError):
        pass
    return False


def _may_hold_text(info: TypeInfo) -> bool:
    if isinstance(info, TensorInfo | SparseTensorInfo):
        return info.element_type is ElementType.STRING
    return isinstance(info, MapInfo)
