"""Calls of a model in a worker, so that a crash or a hang is one failed call."""

import re
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from onnx import ModelProto

from onnxbind._util import shortened
from onnxbind.errors import ExecutionError, OnnxBindError
from onnxbind.graphs import node_title
from onnxbind.sessions import Session, StoredModel, checked_settings, open_for_judging, resolve
from onnxbind.workers._pool import Pool

_LONGEST_MESSAGE = 400
_NAMED_NODE = re.compile(r"while running \w+ node\. Name:'(.*?)' Status Message: ")


class Reply(NamedTuple):
    """A call's outputs; or its `failure`, with the position in the graph of the `node` that failed."""

    outputs: Mapping[str, Any] = {}
    failure: str = ""
    node: int | None = None


class Probe:
    """`model` stands in for the one at `path`, and shares its external data."""

    def __init__(
        self, path: Path | None, model: ModelProto | None, backend: str | None, timeout: float | None
    ) -> None:
        self._pool = Pool(partial(_load, path, model, backend))
        self._timeout = timeout
        self.calls = 0

    def __enter__(self) -> Self:
        self._pool.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()

    def require_loaded(self) -> None:
        self._pool.wait_until_started()

    def __call__(self, feeds: Mapping[str, Any]) -> Reply:
        self.calls += 1
        ending = self._pool.call(partial(_call, feeds), self._timeout)
        return Reply(failure=ending.fault) if ending.fault else ending.value


# What follows runs in the worker.

_loaded: list["_Loaded"] = []


class _Loaded:
    def __init__(self, path: Path | None, model: ModelProto | None, backend: str | None) -> None:
        stored = StoredModel(path or model or b"")
        self._positions: dict[str, int] = {}
        if not stored.is_ort_format:
            named = model or stored.parse()
            has_names = all(node.name for node in named.graph.node)
            for position, node in enumerate(named.graph.node):
                node.name = node_title(node)
                self._positions[node.name] = position
            if model is not None or not has_names:
                stored = stored.derive(named)
        self._stored, self._backend = stored, backend
        self._session = cache(self._open)
        self._session(None)

    def _open(self, optimization: str | None) -> Session:
        return open_for_judging(self._stored, self._backend, checked_settings(optimization=optimization))

    def call(self, feeds: Mapping[str, Any]) -> Reply:
        reply = self._reply(feeds, None)
        is_unplaced = bool(reply.failure) and reply.node is None and bool(self._positions)
        if is_unplaced and "optimization" in resolve(self._backend).engine.switches:
            unfused = self._reply(feeds, "disable")  # A fused node has a name that the model does not know.
            return unfused if unfused.failure else reply
        return reply

    def _reply(self, feeds: Mapping[str, Any], optimization: str | None) -> Reply:
        try:
            return Reply(dict(self._session(optimization).run(feeds)))
        except (OnnxBindError, MemoryError) as error:
            text = " ".join(str(error).split()) or type(error).__name__
            outermost = _NAMED_NODE.search(text) if isinstance(error, ExecutionError) else None
            cause = shortened(_NAMED_NODE.split(text)[-1], _LONGEST_MESSAGE)
            return Reply(failure=cause, node=self._positions.get(outermost[1]) if outermost else None)


def _load(path: Path | None, model: ModelProto | None, backend: str | None) -> None:
    _loaded[:] = [_Loaded(path, model, backend)]


def _call(feeds: Mapping[str, Any]) -> Reply:
    return _loaded[0].call(feeds)
