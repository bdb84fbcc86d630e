"""The inference session."""

import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import attrs
from numpy.typing import NDArray

from onnxbind import values
from onnxbind._util import StrPath, public
from onnxbind.errors import Problem, ValidationError
from onnxbind.sessions._call import Call, Plan
from onnxbind.sessions._cancellation import in_thread, time_limit
from onnxbind.sessions._engines import Engines, open_engines
from onnxbind.sessions._model import StoredModel
from onnxbind.sessions._names import distinct_names, some_outputs, unknown_names
from onnxbind.sessions._settings import EngineSettings, Provider, checked_settings
from onnxbind.typeinfo import Constraints, OptionalInfo, Signature, TensorInfo, TypeInfo
from onnxbind.values import DimsMode, FeedChecker, NamedValues

if TYPE_CHECKING:
    import pyarrow
    from onnx import ModelProto

    from onnxbind.graphs import ModelSource
    from onnxbind.sessions._profile import Profile
    from onnxbind.sessions._stream import Stream

_CACHED_CALLS = 16  # Each may hold a pruned copy of the model.


@public
class Session:
    """A model loaded in a backend, with its signature enforced on every call.

    Threads may share it. It can be pickled, which ships the model and its settings.

    Args:
        model: A path, bytes or a `ModelProto`. One with external data is given by its path.
        backend: `"onnxruntime"` (the default where it is installed), `"reference"`, another registered name,
            an `Engine` class, an object that follows ONNX's Backend API, `"package.module[:attribute]"` for
            either of those, or `"exec:COMMAND"`.
        providers: Names or `(name, options)` pairs in order of preference. One that is not available is an
            `UnsupportedError`.
        threads: The most threads for one call, where the backend has such a setting.
        options: The backend's own, as a dict. onnxruntime also takes a `SessionOptions`.
        dims: Whether a size that disagrees with a dimension's name is an `"error"`, or is to `"warn"` once,
            or to `"ignore"`.
        strict: Refuse to convert dtypes.
        optimization: `"disable"`, `"basic"`, `"extended"` or `"all"` of onnxruntime's graph optimisations.
        custom_ops: The paths of libraries of custom operators.
        profile: Record the time of every node, until `end_profiling`.

    >>> with Session("model.onnx") as session:  # doctest: +SKIP
    ...     logits = session.run({"ids": [[1, 2, 3]]})["logits"]
    """

    def __init__(
        self,
        model: "ModelSource",
        *,
        backend: object = None,
        providers: str | Sequence[Provider] | None = None,
        threads: int | None = None,
        options: Any = None,
        dims: DimsMode = "warn",
        strict: bool = False,
        optimization: str | None = None,
        custom_ops: StrPath | Iterable[StrPath] = (),
        profile: bool = False,
    ) -> None:
        if dims not in ("error", "warn", "ignore"):
            raise ValidationError(Problem("dims", "'error', 'warn' or 'ignore'", repr(dims)))
        settings = checked_settings(
            providers=providers,
            threads=threads,
            options=options,
            optimization=optimization,
            custom_ops=custom_ops,
            profile=profile,
        )
        self._start(open_engines(model, backend, settings, dims, strict))

    def _start(self, engines: Engines) -> None:
        self._engines = engines
        self._cached: dict[object, Call] = {}
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_cached", "_lock")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start(self._engines)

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

        `feeds` is a mapping of names to values, a list in the order of the inputs, a table or a list of
        records.
        It may leave out an absent optional, and may name an overridable initializer. With `outputs`, only the
        nodes and inputs that those need are used. `out` maps output names to the arrays that they are written
        into.
        The outputs in `on_device` stay where the runtime computed them, as `OrtValue`s that can be fed.
        After `timeout` seconds, or once `cancel` is set, the call raises `Cancelled`.
        """
        if type(feeds) is not dict:
            feeds = self._by_name(feeds, outputs)
        key: tuple[Any, ...] = tuple(feeds)
        if outputs is not None or on_device:
            outputs = None if outputs is None else distinct_names(outputs, "outputs")
            on_device = distinct_names(on_device, "on_device")
            key = (key, outputs, on_device)
        call = self._cached.get(key) or self._call_for(key, feeds, outputs, on_device)
        if out is None and timeout is None and cancel is None:
            return NamedValues(zip(call.outputs, call.run(feeds)))  # noqa: B905
        return NamedValues(zip(call.outputs, call.run_with(feeds, out, timeout, cancel)))  # noqa: B905

    async def run_async(
        self,
        feeds: object,
        *,
        outputs: Sequence[str] | None = None,
        out: Mapping[str, NDArray[Any]] | None = None,
        on_device: Collection[str] = (),
        timeout: float | None = None,
    ) -> NamedValues:
        """`run`, in a thread of the event loop's executor.

        Cancelling the task stops the runtime. The wait for a thread counts towards `timeout`.
        """
        async with time_limit(timeout):
            return await in_thread(
                lambda cancel: self.run(
                    feeds, outputs=outputs, out=out, on_device=on_device, timeout=timeout, cancel=cancel
                )
            )

    def run_table(
        self,
        table: object,
        *,
        keep: Sequence[str] = (),
        fill: Mapping[str, Any] | None = None,
        batch_size: int = 65536,
        outputs: Sequence[str] | None = None,
        encoding: str | None = None,
        decimal: Literal[".", ","] | None = None,
        header: bool | None = None,
        blank_rows: Literal["keep", "skip"] | None = None,
        timeout: float | None = None,
        progress: Callable[[int, float], object] | None = None,
    ) -> "pyarrow.RecordBatchReader":
        """Run the model over a table of any length, a batch at a time, and give the results as Arrow batches.

        `onnxbind.tables.write_table` writes them to a file.

        Args:
            table: The path of a CSV, Parquet or JSON Lines file, which may be gzipped, or of a folder of
                Parquet parts; a pandas, polars or pyarrow table; a `LazyFrame`, `Dataset` or
                `RecordBatchReader`; an iterator of frames; or a list of records.
            keep: Columns to copy into the results, such as an id.
            fill: What a missing value becomes, by column.
            batch_size: The most rows in one call.
            outputs: As for `run`.
            encoding: The encoding of a text file that is not UTF-8, UTF-16 or UTF-32.
            decimal, header, blank_rows: Settle what a CSV file leaves open.
            timeout: The most seconds for one call.
            progress: Is called after each batch, with the rows so far and the share of the table that has
                been read. The share is 0 where the length is unknown.
        """
        from onnxbind.sessions._scoring import TableRun
        from onnxbind.tables import CsvChoices

        run = TableRun(
            self._engines,
            table,
            self._wanted(outputs),
            keep=keep,
            fill=fill or {},
            batch_size=batch_size,
            choices=CsvChoices(encoding, decimal, header, blank_rows),
            timeout=timeout,
        )
        return run.reader(progress)

    def stream(
        self,
        *,
        state: Mapping[str, str] | None = None,
        constant: Mapping[str, Any] | None = None,
        rows: Mapping[str, int | None] | None = None,
    ) -> "Stream":
        """A series of calls that carries state, such as a KV cache, from each call to the next.

        Args:
            state: Maps each output to the input that it feeds. By default the pairs are found from the model.
            constant: Values that are fed at every step, such as an encoder's output. They are copied.
            rows: For `Stream.reorder`, the axis of a state or a constant that holds its rows, where the model
                does not show it; None for one that has no rows.
        """
        from onnxbind.sessions._stream import Steps, Stream

        constants = {} if constant is None else constant
        return Stream(Steps(self._engines, state, constants, {} if rows is None else rows))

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
        return Plan(self._resolve(inputs, outputs, on_device))

    def _resolve(
        self, inputs: Sequence[str] | None, outputs: Sequence[str] | None, on_device: Collection[str]
    ) -> Call:
        self._engines.loaded()
        signature = self.signature
        given = tuple(signature.inputs) if inputs is None else distinct_names(inputs, "inputs")
        wanted = self._wanted(outputs)
        kept = distinct_names(on_device, "on_device")
        problems = unknown_names(given, signature.inputs | signature.overridable, "inputs")
        fed = set(given)
        problems += [
            Problem(name, "a place among the plan's inputs", "none", "the outputs depend on it")
            for name, info in self._required(wanted).items()
            if name not in fed and not isinstance(info, OptionalInfo)
        ]
        tensors = dict.fromkeys(name for name in wanted if _is_numeric_tensor(signature.outputs[name]))
        problems += unknown_names(kept, tensors, "numeric tensor outputs")
        if problems:
            raise ValidationError(problems)
        return Call(self._engines, given, wanted, kept)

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
        from onnxbind.sessions._subgraphs import between

        if inputs is not None and not isinstance(inputs, Mapping):
            inputs = distinct_names(inputs, "inputs")
        wanted = None if outputs is None else some_outputs(outputs)
        return self._derive(between(self._parsed(), inputs, wanted, self._engines.output_types))

    def body(self, node: str, *, attribute: str | None = None) -> "Session":
        """A new session for the body of an `If`, `Loop` or `Scan`, at any depth.

        `node` is the node's name or one of its outputs; `attribute` chooses `"then_branch"` or
        `"else_branch"`. The values that the body takes from outer scopes follow its own inputs, and an
        initializer among them can be overridden.
        """
        from onnxbind.sessions._subgraphs import body_of

        return self._derive(body_of(self._parsed(), node, attribute, self._engines.output_types))

    def end_profiling(self) -> "Profile":
        """Stop the profiler that `profile=True` started, and give what it has recorded."""
        from onnxbind.sessions._profile import Profile

        return Profile([event for engine in self._engines.all() for event in engine.end_profiling()])

    def close(self) -> None:
        """Release the runtime. Later calls, also through plans and streams, raise `ExecutionError`."""
        with self._lock:
            self._engines.close()
            self._cached.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        names = f"inputs={list(self.signature.inputs)}, outputs={list(self.signature.outputs)}"
        return f"Session({names}, backend={self.backend!r}{', closed' if self._engines.closed else ''})"

    def _by_name(self, feeds: object, outputs: Sequence[str] | None) -> dict[str, Any]:
        inputs = self.signature.inputs
        if isinstance(feeds, values.TableFeeds):
            problems = list(values.misspelt_feeds(feeds, self._engines.table_signature.constraints))
            if problems:
                raise ValidationError(problems)
        if isinstance(feeds, Mapping):
            return dict(feeds)
        is_by_position = isinstance(feeds, list | tuple) and len(feeds) <= len(inputs)
        if is_by_position and values.as_table(feeds, self.signature) is None:
            return dict(zip(inputs, feeds, strict=False))  # type: ignore[call-overload]
        return self._checker(self._engines.table_signature, (), outputs).check(feeds).values

    def _call_for(
        self, key: object, feeds: dict[str, Any], outputs: Sequence[str] | None, on_device: Collection[str]
    ) -> Call:
        try:
            call = self._resolve(list(feeds), outputs, on_device)
        except ValidationError:
            try:  # With the values at hand, one error can list all that is wrong with the call.
                self._checker(self.signature, feeds, outputs).check(feeds)
            except ValidationError as fuller:
                raise fuller from None
            raise
        with self._lock:
            if len(self._cached) >= _CACHED_CALLS:
                del self._cached[next(iter(self._cached))]
            self._cached[key] = call
        return call

    def _checker(
        self, whole: Signature, given: Collection[str], outputs: Sequence[str] | None
    ) -> FeedChecker:
        self._engines.loaded()
        required = self._required(self._wanted(outputs))
        inputs = {name: info for name, info in whole.inputs.items() if name in required or name in given}
        return FeedChecker(
            attrs.evolve(whole, inputs=inputs), dims=self._engines.dims, strict=self._engines.strict
        )

    def _wanted(self, outputs: Sequence[str] | None) -> tuple[str, ...]:
        if outputs is None:
            return tuple(self.signature.outputs)
        wanted = some_outputs(outputs)
        note = "subgraph() reaches the values inside the graph"
        if problems := unknown_names(wanted, self.signature.outputs, "outputs", note):
            raise ValidationError(problems)
        return wanted

    def _required(self, outputs: Sequence[str]) -> dict[str, TypeInfo | None]:
        needed = self._engines.needs(outputs).inputs
        return {name: info for name, info in self.signature.inputs.items() if name in needed}

    def _parsed(self) -> "ModelProto":
        return self._engines.loaded()[0].parse()

    def _derive(self, part: "ModelProto") -> "Session":
        return _session_on(self._engines.for_part(part))


def _session_on(engines: Engines) -> Session:
    session = Session.__new__(Session)
    session._start(engines)
    return session


def open_for_judging(
    model: "ModelSource | StoredModel", backend: object, settings: EngineSettings
) -> Session:
    """A session that shows the runtime as it is: it warns of nothing, and enforces no constraint."""
    engines = open_engines(model, backend, settings, "ignore", strict=False)
    engines.signature = attrs.evolve(engines.signature, constraints=Constraints())
    engines.reported.update(("output", name) for name in engines.signature.outputs)
    return _session_on(engines)


def engines_of(session: Session) -> Engines:
    """What lies behind a session, for the other parts of onnxbind."""
    return session._engines


def _is_numeric_tensor(info: TypeInfo | None) -> bool:
    return isinstance(info, TensorInfo) and info.element_type.bits is not None
