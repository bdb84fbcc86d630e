"""The inference session."""

import threading
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self

from numpy.typing import NDArray
from onnx import ModelProto

from onnxbind.errors import Problem, ValidationError
from onnxbind.graphs._models import ModelSource
from onnxbind.sessions._backends import resolve
from onnxbind.sessions._engine import Backend, Provider, Settings
from onnxbind.sessions._engines import Engines
from onnxbind.sessions._model import StoredModel
from onnxbind.sessions._plan import Plan
from onnxbind.typeinfo import OptionalInfo, Signature, TensorInfo, TypeInfo
from onnxbind.values import NamedValues
from onnxbind.values._validate import DimsMode, FeedChecker
from onnxbind.values._validate_names import listed, suggestion

_CACHED_PLANS = 16  # Each may hold a pruned copy of the model.


class Session:
    """A model loaded in a backend, with its signature enforced on every call. Threads may share it.

    `model` is a path, bytes or a `ModelProto`; one with external data must be given by its path.
    `backend` is `"onnxruntime"` (the default where it is installed), `"reference"`, another registered
    name, `"package.module[:attribute]"` or an object that follows ONNX's Backend API, or `"exec:COMMAND"`.
    `providers` are names or `(name, options)` pairs in order of preference; one that is not available is
    an `UnsupportedError`. `threads` bounds the threads of one call, where the backend has such a setting.
    `options` is the backend's own: an onnxruntime `SessionOptions`, or a dict for the others.
    `dims` says what a disagreement with a dimension's name is, and `strict` refuses to convert dtypes.

    >>> with Session("model.onnx") as session:  # doctest: +SKIP
    ...     logits = session.run({"ids": [[1, 2, 3]]})["logits"]
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        backend: object = None,
        providers: str | Sequence[Provider] | None = None,
        threads: int | None = None,
        options: Any = None,
        dims: DimsMode = "warn",
        strict: bool = False,
    ) -> None:
        if dims not in ("error", "warn", "ignore"):
            raise ValidationError(Problem("dims", "'error', 'warn' or 'ignore'", repr(dims)))
        settings = Settings.checked(providers=providers, threads=threads, options=options)
        self._open(resolve(backend), StoredModel(model), settings, dims, strict)

    def _open(
        self, backend: Backend, model: StoredModel, settings: Settings, dims: DimsMode, strict: bool
    ) -> None:
        self._engines = Engines(backend, model, settings)
        self._dims, self._strict = dims, strict
        self._cached: dict[object, Plan] = {}
        self._plans: weakref.WeakSet[Plan] = weakref.WeakSet()
        self._lock = threading.Lock()

    @property
    def signature(self) -> Signature:
        """What the model takes and returns."""
        return self._engines.signature

    @property
    def backend(self) -> str:
        """The name of the backend."""
        return self._engines.backend.name

    @property
    def providers(self) -> tuple[str, ...]:
        """The providers in use, as the backend names them."""
        return self._engines.loaded()[1].providers

    @property
    def devices(self) -> dict[str, str]:
        """Where the runtime keeps each input and output: `"cpu"`, or for example `"cuda:0"`."""
        engine, signature = self._engines.loaded()[1], self.signature
        return {
            n: engine.device_of(n) for n in (*signature.inputs, *signature.overridable, *signature.outputs)
        }

    def run(
        self,
        feeds: object,
        *,
        outputs: Sequence[str] | None = None,
        out: Mapping[str, NDArray[Any]] | None = None,
        on_device: Collection[str] = (),
        timeout: float | None = None,
        cancel: threading.Event | None = None,
    ) -> NamedValues:
        """Check `feeds`, run the model, and return its outputs by name.

        `feeds` is a mapping of names to values, a list in the order of the inputs, or a table. It may leave
        out an absent optional, and may name an overridable initializer. With `outputs`, only the nodes and
        inputs that those need are used. `out` maps output names to the arrays that they are written into.
        The outputs in `on_device` stay where the runtime computed them, as `OrtValue`s that can be fed.
        After `timeout` seconds, or once `cancel` is set, the call raises `Cancelled`.
        """
        if type(feeds) is not dict:
            feeds = self._by_name(feeds, outputs)
        key: tuple[Any, ...] = tuple(feeds)
        if outputs is not None or on_device:
            outputs = None if outputs is None else _names(outputs, "outputs")
            key = (key, outputs, on_device := _names(on_device, "on_device"))
        plan = self._cached.get(key) or self._plan_for(key, feeds, outputs, on_device)
        if out is None and timeout is None and cancel is None:
            return NamedValues(zip(plan.outputs, plan._run(feeds)))  # noqa: B905
        return NamedValues(zip(plan.outputs, plan._run_checked(feeds, out, timeout, cancel), strict=True))

    def plan(
        self,
        *,
        inputs: Sequence[str] | None = None,
        outputs: Sequence[str] | None = None,
        on_device: Collection[str] = (),
    ) -> Plan:
        """A callable that takes `inputs` by position and returns `outputs` as a tuple; by default, all.

        Names, checks and routes are resolved here, once. `inputs` may name overridable initializers, and
        may leave out optional inputs and those that `outputs` do not depend on.
        """
        self._engines.loaded()
        signature = self.signature
        given = tuple(signature.inputs) if inputs is None else _names(inputs, "inputs")
        wanted = self._wanted(outputs)
        kept = _names(on_device, "on_device")
        problems = _unknown(given, {**signature.inputs, **signature.overridable}, "inputs")
        problems += [
            Problem(name, "a place among the plan's inputs", "none", "the outputs depend on it")
            for name, info in self._required(wanted).items()
            if name not in given and not isinstance(info, OptionalInfo)
        ]
        tensors = [name for name in wanted if _is_numeric_tensor(signature.outputs[name])]
        if problems := problems + _unknown(kept, tensors, "numeric tensor outputs"):
            raise ValidationError(problems)
        plan = Plan(self._engines, given, wanted, kept, self._dims, self._strict)
        with self._lock:
            self._engines.loaded()
            self._plans.add(plan)
        return plan

    def subgraph(
        self,
        *,
        inputs: Sequence[str] | Mapping[str, TypeInfo | str] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> "Session":
        """A new session for the part of the model that computes `outputs` from `inputs`.

        Both may name any values, also those inside one body of an `If`, `Loop` or `Scan`. By default they
        are the model's own outputs, and those of its inputs that are needed. Types are inferred; give
        `inputs` as a mapping to state them.
        """
        from onnxbind.sessions._parts import between

        if inputs is not None and not isinstance(inputs, Mapping):
            inputs = _names(inputs, "inputs")
        wanted = None if outputs is None else _some(_names(outputs, "outputs"))
        return self._derive(between(self._parsed(), inputs, wanted, self._engines.output_types))

    def body(self, node: str, *, attribute: str | None = None) -> "Session":
        """A new session for the body of an `If`, `Loop` or `Scan`, at any depth.

        `node` is the node's name or one of its outputs; `attribute` chooses `"then_branch"` or
        `"else_branch"`. The values that the body takes from outer scopes follow its own inputs, and an
        initializer among them can be overridden.
        """
        from onnxbind.sessions._parts import body_of

        return self._derive(body_of(self._parsed(), node, attribute, self._engines.output_types))

    def close(self) -> None:
        """Release the runtime. Later calls, also through plans, raise `ExecutionError`."""
        with self._lock:
            self._engines.close()
            self._cached.clear()
            for plan in self._plans:
                plan._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        names = f"inputs={list(self.signature.inputs)}, outputs={list(self.signature.outputs)}"
        return f"Session({names}, backend={self.backend!r}{', closed' if self._engines.closed else ''})"

    def _let_calls_overlap(self) -> None:
        self._engines.loaded()[1].let_calls_overlap()

    def _by_name(self, feeds: object, outputs: Sequence[str] | None) -> dict[str, Any]:
        inputs = self.signature.inputs
        if isinstance(feeds, Mapping):
            return dict(feeds)
        if isinstance(feeds, list | tuple) and len(feeds) <= len(inputs):
            return dict(zip(inputs, feeds, strict=False))
        return self._checker((), outputs).check(feeds).values

    def _plan_for(
        self, key: object, feeds: dict[str, Any], outputs: Sequence[str] | None, on_device: Collection[str]
    ) -> Plan:
        try:
            plan = self.plan(inputs=list(feeds), outputs=outputs, on_device=on_device)
        except ValidationError:
            try:  # With the values at hand, one error can list all that is wrong with the call.
                self._checker(feeds, outputs).check(feeds)
            except ValidationError as fuller:
                raise fuller from None
            raise
        with self._lock:
            if len(self._cached) >= _CACHED_PLANS:
                del self._cached[next(iter(self._cached))]
            self._cached[key] = plan
        return plan

    def _checker(self, given: Collection[str], outputs: Sequence[str] | None) -> FeedChecker:
        self._engines.loaded()
        whole, required = self.signature, self._required(self._wanted(outputs))
        inputs = {name: info for name, info in whole.inputs.items() if name in required or name in given}
        signature = Signature(inputs, whole.outputs, whole.overridable)
        return FeedChecker(signature, dims=self._dims, strict=self._strict)

    def _wanted(self, outputs: Sequence[str] | None) -> tuple[str, ...]:
        if outputs is None:
            return tuple(self.signature.outputs)
        wanted = _some(_names(outputs, "outputs"))
        note = "subgraph() reaches the values inside the graph"
        if problems := _unknown(wanted, self.signature.outputs, "outputs", note):
            raise ValidationError(problems)
        return wanted

    def _required(self, outputs: Sequence[str]) -> dict[str, TypeInfo | None]:
        needed = self._engines.needs(outputs).inputs
        return {name: info for name, info in self.signature.inputs.items() if name in needed}

    def _parsed(self) -> ModelProto:
        return self._engines.loaded()[0].parse()

    def _derive(self, part: ModelProto) -> "Session":
        engines, session = self._engines, Session.__new__(Session)
        model = engines.loaded()[0].derive(part)
        session._open(engines.backend, model, engines.settings, self._dims, self._strict)
        return session


def _names(names: Iterable[str], argument: str) -> tuple[str, ...]:
    listing = (names,) if isinstance(names, str) else tuple(names)
    if len(set(listing)) != len(listing):
        twice = next(name for name in listing if listing.count(name) > 1)
        raise ValidationError(Problem(argument, "each name once", f"{twice!r} twice"))
    return listing


def _some(outputs: tuple[str, ...]) -> tuple[str, ...]:
    if not outputs:
        raise ValidationError(Problem("outputs", "at least one name", "none"))
    return outputs


def _unknown(names: Iterable[str], known: Collection[str], what: str, note: str = "") -> list[Problem]:
    return [
        Problem(
            str(name),
            f"one of the {what} ({listed(known)})",
            "another name",
            suggestion(str(name), known) or note,
        )
        for name in names
        if name not in known
    ]


def _is_numeric_tensor(info: TypeInfo | None) -> bool:
    return isinstance(info, TensorInfo) and info.element_type.bits is not None
