"""The model under audit, in its worker."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
from onnx import ModelProto

from onnxbind.auditing._noise import without_noise
from onnxbind.graphs import ModelSource
from onnxbind.sessions import StoredModel
from onnxbind.workers import Reply, Sizes, Trials, Values, WorkerSession

_LARGEST_KEPT = 4096


class Subject:
    """`model` has no nodes if the file is in onnxruntime's own format. `steady` is it without noise."""

    def __init__(self, source: ModelSource, stored: StoredModel, session: WorkerSession) -> None:
        self._stored = stored
        self._session = session
        self._loaded = source
        self.model = ModelProto() if stored.is_ort_format else stored.parse()
        self.graph = self.model.graph
        self.steady = without_noise(self.model)
        session.load(source, stored.folder).raise_failure()

    @property
    def calls(self) -> int:
        return self._session.calls

    def run(self, feeds: Values) -> Reply:
        return self._session.run(feeds)

    def probe(self, feeds: Values) -> Reply:
        """A call of which only the types and shapes count. Many are kept, so large values are dropped."""
        reply = self._session.probe(feeds)
        return reply._replace(outputs={name: _hollow(value) for name, value in reply.outputs.items()})

    def working_call(self, trials: Trials, sizes: Sizes) -> Values | None:
        return next((feeds for feeds in trials.feeds(sizes) if not self.run(feeds).failure), None)

    def steadied(self) -> AbstractContextManager[None]:
        """Run `steady` for the length of the block, to compare values."""
        return nullcontext() if self.steady is self.model else self.replaced_by(self.steady)

    @contextmanager
    def replaced_by(self, model: ModelProto) -> Iterator[None]:
        """Run a changed copy for the length of the block. If it does not load, its calls fail."""
        before = self._loaded
        self._load(model)
        yield
        self._load(before)

    def _load(self, model: ModelSource) -> None:
        self._loaded = model
        self._session.load(model, self._stored.folder)


def _hollow(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.size > _LARGEST_KEPT:
        first_number = np.argmax(value == value)  # A NaN differs from itself.
        return np.broadcast_to(value.take([first_number]), value.shape)
    return value
