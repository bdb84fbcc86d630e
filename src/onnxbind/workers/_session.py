"""A session in a worker process, so that a crash or a hang is one failed call.

`WorkerSession` is the caller's side. The model stays loaded in the worker from call to call, and is loaded
again in a new worker after the old one was lost. Errors come back as part of a `Reply` and are not raised,
because to the comparison, the audit and the check of an edit a failure is a finding.
"""

import importlib
import os
import re
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

import attrs

from onnxbind import graphs
from onnxbind._util import StrPath, shortened
from onnxbind.errors import (
    ExecutionError,
    FormatError,
    OnnxBindError,
    Problem,
    UnsupportedError,
    ValidationError,
)
from onnxbind.sessions import (
    EngineSettings,
    Session,
    StoredModel,
    open_for_judging,
    require_switches,
    resolve,
)
from onnxbind.values import innermost
from onnxbind.workers._pool import Pool

if TYPE_CHECKING:
    from onnxbind.graphs import ModelSource

Values: TypeAlias = Mapping[str, Any]

_SECONDS_TO_LOAD = 300.0
_LONGEST_FAILURE = 600
_SMALLEST_MODEL = '<ir_version: 8, opset_import: ["": 14]> g (float[1] x) => (float[1] y) { y = Relu(x) }'
_FAILING_NODE = re.compile(r"while running \w+ node\. Name:'(.*?)' Status Message: ")  # onnxruntime's words.


class Reply(NamedTuple):
    """The `outputs` of a call, or the `failure` that took their place, in one line.

    `error` is what the session raised; a lost worker has none. `node` is the place in the graph of the
    node that failed, which only a probe looks for.
    """

    outputs: Mapping[str, Any] = {}
    failure: str = ""
    error: OnnxBindError | None = None
    timed_out: bool = False
    node: int | None = None

    @property
    def is_refusal(self) -> bool:
        """Whether the backend turned the model or the call down, rather than failed at it."""
        return isinstance(self.error, UnsupportedError | FormatError | ValidationError)

    @property
    def runtime_message(self) -> str:
        """The failure, if it is in the runtime's words and not in ours."""
        return self.failure if isinstance(self.error, ExecutionError | UnsupportedError) else ""

    def raise_failure(self) -> None:
        if self.failure:
            raise self.error or ExecutionError(self.failure)


class WorkerSession:
    """Runs one model at a time. `timeout` is the seconds that a call may take.

    `loads` counts the models that it was given, and `calls` the calls that it has made.
    """

    def __init__(
        self, backend: str | None = None, settings: EngineSettings | None = None, *, timeout: float | None
    ) -> None:
        if timeout is not None and not timeout > 0:
            raise ValidationError(Problem("timeout", "a positive number or None", repr(timeout)))
        self.backend = backend
        self.settings = settings or EngineSettings()
        self.timeout = timeout
        self.loads = 0
        self.calls = 0
        self._is_loaded = False
        self._pool = Pool(partial(identify, backend, self.settings))
        self._pool.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()

    def identity(self) -> tuple[str, str]:
        """The name and version of the backend. Raises if it cannot be used with these settings."""
        return self._pool.wait_until_started()

    def load(
        self,
        model: "ModelSource",
        folder: StrPath | None = None,
        *,
        timeout: float | None = _SECONDS_TO_LOAD,
        optimised: bool = True,
    ) -> Reply:
        """Replace the model. `folder` has the external data of one that is not given by its path.

        A model that is not `optimised` loads sooner, on a backend that can turn that off.
        """
        self.loads += 1
        if not isinstance(model, str | os.PathLike | bytes | bytearray | memoryview):
            model = graphs.serialize(model) or model  # To unpickle a message, the worker would import onnx.
        self._loading = partial(_load, id(self), model, folder, self.backend, self.settings, optimised)
        self._seconds_to_load = timeout
        self._is_loaded = False
        return self._ensure_loaded()

    def run(self, feeds: Values) -> Reply:
        return self._call(partial(_run, id(self), feeds))

    def probe(self, feeds: Values) -> Reply:
        """As `run`, and find the node at which the call fails."""
        return self._call(partial(_probe, id(self), feeds))

    def _call(self, task: Callable[[], Reply]) -> Reply:
        self.calls += 1
        loading = self._ensure_loaded()
        if loading.failure:
            return loading
        return self._ask(task, self.timeout)

    def _ensure_loaded(self) -> Reply:
        if self._is_loaded:
            return Reply()
        reply = self._ask(self._loading, self._seconds_to_load)
        self._is_loaded = not reply.failure
        return reply

    def _ask(self, task: Callable[[], Reply], timeout: float | None) -> Reply:
        ending = self._pool.call(partial(_catching, task), timeout)
        if ending.fault:
            self._is_loaded = False
            return Reply(failure=ending.fault, timed_out=ending.timed_out)
        reply: Reply = ending.value
        return reply


# What follows runs in the worker.


def identify(backend: str | None, settings: EngineSettings) -> tuple[str, str]:
    """The name and version of a backend. Raises if it lacks a setting, a provider or a library."""
    found = resolve(backend)
    require_switches(found, settings)
    if settings.providers or settings.custom_ops:
        refusal = _refusal_of_any_model(backend, settings)
        # A backend may lack even this model, whatever the settings are.
        if refusal is not None and _refusal_of_any_model(backend, EngineSettings()) is None:
            raise refusal
    return found.name, found.version


def _refusal_of_any_model(backend: str | None, settings: EngineSettings) -> OnnxBindError | None:
    from onnx import parser

    try:
        open_for_judging(parser.parse_model(_SMALLEST_MODEL), backend, settings).close()
    except OnnxBindError as error:
        return error
    return None


class _LoadedModel:
    def __init__(self, stored: StoredModel, backend: str | None, settings: EngineSettings) -> None:
        self._stored = stored
        self._backend = backend
        self.session = open_for_judging(stored, backend, settings)
        signature = stored.signature
        declared = (signature.inputs | signature.overridable | signature.outputs).values()
        tensors = filter(None, map(innermost, declared))
        if not all(tensor.element_type.is_native for tensor in tensors):
            importlib.import_module("ml_dtypes")  # The first call would spend its own time on that.

    @cached_property
    def places(self) -> dict[str, int]:
        """The place of each node in the graph, by its title."""
        if self._stored.is_ort_format:
            return {}
        return {graphs.node_title(node): place for place, node in enumerate(self._stored.parse().graph.node)}

    @cached_property
    def plain_session(self) -> Session:
        """A session whose errors name the model's own nodes: each has a name, and none is fused."""
        model = self._stored.parse()
        for node in model.graph.node:
            node.name = graphs.node_title(node)
        settings = _unoptimised(self._backend, EngineSettings())
        return open_for_judging(self._stored.derive(model), self._backend, settings)


def _unoptimised(backend: str | None, settings: EngineSettings) -> EngineSettings:
    can_fuse = "optimization" in resolve(backend).engine.switches
    return attrs.evolve(settings, optimization="disable") if can_fuse else settings


_loaded: dict[int, _LoadedModel] = {}


def _load(
    key: int,
    model: "ModelSource",
    folder: StrPath | None,
    backend: str | None,
    settings: EngineSettings,
    optimised: bool,
) -> Reply:
    if not optimised:
        settings = _unoptimised(backend, settings)
    if key in _loaded:
        _loaded.pop(key).session.close()
    _loaded[key] = _LoadedModel(StoredModel(model, folder), backend, settings)
    return Reply()


def _run(key: int, feeds: Values) -> Reply:
    return Reply(dict(_loaded[key].session.run(feeds)))


def _probe(key: int, feeds: Values) -> Reply:
    model = _loaded[key]
    reply = _catching(partial(_run, key, feeds))
    title, cause = _failing_node(reply)
    if title is None:
        return reply
    if model.places and title not in model.places:
        plain = _catching(lambda: Reply(dict(model.plain_session.run(feeds))))
        plain_title, plain_cause = _failing_node(plain)
        if plain_title is not None:
            title = plain_title
            cause = plain_cause
    return reply._replace(failure=cause, node=model.places.get(title))


def _failing_node(reply: Reply) -> tuple[str | None, str]:
    """The outermost node that the runtime blames, and the innermost cause that it gives."""
    if not reply.runtime_message:
        return None, ""
    parts = _FAILING_NODE.split(" ".join(str(reply.error).split()))
    if len(parts) == 1:
        return None, ""
    return parts[1], shortened(parts[-1], _LONGEST_FAILURE) or reply.failure


def _catching(task: Callable[[], Reply]) -> Reply:
    try:
        return task()
    except OnnxBindError as error:
        return _failed(error)
    except (SystemExit, KeyboardInterrupt):
        raise  # The backend asked to end its process.
    except BaseException as error:  # A panic in Rust, for one, is no Exception.
        return _failed(ExecutionError(f"{type(error).__name__}: {error}"))


def _failed(error: OnnxBindError) -> Reply:
    text = " ".join(str(error).split()) or type(error).__name__
    return Reply(failure=shortened(text, _LONGEST_FAILURE), error=error)
