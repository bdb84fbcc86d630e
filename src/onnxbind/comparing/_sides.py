"""The two sides of a comparison. Each runs in a worker of its own, so that a crash is a finding."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from onnx import ModelProto

from onnxbind._util import data_folder
from onnxbind.comparing._measure import opened
from onnxbind.errors import OnnxBindError
from onnxbind.graphs import ModelSource, external_tensors, load_model, save_model
from onnxbind.sessions import checked_settings
from onnxbind.typeinfo import Signature
from onnxbind.workers import Reply, Values, WorkerSession, core_count, provider_choices


class Answer(NamedTuple):
    """The outputs of each call up to the first that fails, and the `last` reply."""

    outputs: Sequence[Values]
    last: Reply
    has_loaded: bool

    @property
    def failure(self) -> str:
        return self.last.failure


class Setup(NamedTuple):
    """How one side runs its model, in the words of the command line."""

    backend: str | None
    providers: tuple[str, ...]
    optimization: str | None


class Side(WorkerSession):
    """A model file and the backend that runs it, or any part of it."""

    def __init__(
        self,
        letter: Literal["a", "b"],
        source: ModelSource,
        setup: Setup,
        timeout: float | None,
        scratch: Path,
    ) -> None:
        self.letter = letter
        self.setup = setup
        self._scratch = scratch
        if isinstance(source, str | os.PathLike):
            self.path = Path(source)
            self._title = str(source)
        else:
            self.path = scratch / f"{letter}.onnx"
            self._title = f"model {letter.upper()}"
            save_model(load_model(source, external_data=True), self.path)
        self.signature = Signature.from_model(self.path, derive=True)
        settings = checked_settings(
            providers=provider_choices(setup.providers),
            threads=max(1, core_count() // 2),  # The sides run at once.
            optimization=setup.optimization,
        )
        super().__init__(setup.backend, settings, timeout=timeout)
        self._whole: Reply | None = None  # What came of loading the model, while the worker has it.
        self._stand_in: WorkerSession | None = None

    def __exit__(self, *_: object) -> None:
        if self._stand_in is not None:
            self._stand_in.__exit__()
        super().__exit__()

    @cached_property
    def description(self) -> str:
        """The model, the backend and its settings, in a line."""
        name, version = self.identity()
        words = [f"{self._title} on {name} {version}", *self.setup.providers]
        if self.setup.optimization:
            words.append(f"optimization {self.setup.optimization}")
        return ", ".join(words)

    def answer(self, path: Path, calls: Sequence[Values]) -> Answer:
        """Load the model at `path`, and make each call."""
        outputs: list[Values] = []
        reply = self._loaded(path)
        has_loaded = not reply.failure
        while not reply.failure and len(outputs) < len(calls):
            reply = self.run(calls[len(outputs)])
            if not reply.failure:
                outputs.append(reply.outputs)
        return Answer(outputs, reply, has_loaded)

    def _loaded(self, path: Path) -> Reply:
        if path != self.path:
            self._whole = None
            return self.load(path, timeout=self.timeout)
        self._whole = self._whole or self.load(path, timeout=self.timeout)
        return self._whole

    def open_shaken(self, model: ModelProto) -> Callable[[Values], Values]:
        """Load a copy of the model or of a part. One that this backend cannot run goes to the default one."""
        self._whole = None
        folder = None
        source: ModelSource = model
        if any(external_tensors(model)):
            folder = data_folder(self.path)
        else:
            source = self.store(model)  # A part may hold more weights than one message can.
        if self._stand_in is None:
            try:
                return opened(self, folder, source)
            except OnnxBindError:
                self._stand_in = WorkerSession(timeout=self.timeout)
        return opened(self._stand_in, folder, source)

    def store(self, model: ModelProto) -> Path:
        """Write a model where workers can load it. It replaces the one stored before."""
        path = self._scratch / f"{self.letter}-part" / "model.onnx"
        path.parent.mkdir(exist_ok=True)
        save_model(model, path)
        return path


def answer_together(*questions: tuple[Side, Path, Sequence[Values]]) -> list[Answer]:
    """Let several sides work at once."""
    threads = ThreadPoolExecutor(len(questions))
    try:
        started = [threads.submit(side.answer, path, calls) for side, path, calls in questions]
        return [each.result() for each in started]
    finally:
        threads.shutdown(wait=False)  # After Ctrl-C, closing the sides ends these calls.
