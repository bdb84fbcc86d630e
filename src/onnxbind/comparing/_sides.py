"""The two sides of a comparison. Each runs in a worker of its own, so that a crash is a finding."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from onnx import ModelProto

from onnxbind._util import shortened
from onnxbind.conformance._sessions import identify, open_session
from onnxbind.conformance._settings import Settings
from onnxbind.errors import ExecutionError, FormatError, OnnxBindError, UnsupportedError, ValidationError
from onnxbind.graphs import ModelSource, load_model, save_model
from onnxbind.typeinfo import Signature
from onnxbind.workers import Pool

Values: TypeAlias = Mapping[str, Any]

_LONGEST_FAILURE = 600


class Answer(NamedTuple):
    """The outputs of each call, or the error that took their place."""

    outputs: Sequence[Values] = ()
    error: OnnxBindError | None = None

    @property
    def is_refusal(self) -> bool:
        """Whether the backend turned the model or the call down, rather than failed at it."""
        return isinstance(self.error, UnsupportedError | FormatError | ValidationError)

    @property
    def failure(self) -> str:
        if self.error is None:
            return ""
        return shortened(" ".join(str(self.error).split()), _LONGEST_FAILURE)


class Side:
    """A model file and the backend that runs it, or any part of it."""

    def __init__(self, letter: Literal["a", "b"], source: ModelSource, settings: Settings, scratch: Path):
        self.letter = letter
        self.settings = settings
        self.loads = 0
        self._scratch = scratch
        if isinstance(source, str | os.PathLike):
            self.path = Path(source)
            self._title = str(source)
        else:
            self.path = scratch / f"{letter}.onnx"
            self._title = f"model {letter.upper()}"
            save_model(load_model(source, external_data=True), self.path)
        self.signature = Signature.from_model(self.path, derive=True)
        self._pool = Pool(partial(identify, settings))
        self._pool.start()

    @cached_property
    def description(self) -> str:
        """The model, the backend and its settings, in a line."""
        name, version = self._pool.wait_until_started()[0]
        words = [f"{self._title} on {name} {version}", *self.settings.providers]
        if self.settings.optimization:
            words.append(f"optimization {self.settings.optimization}")
        return ", ".join(words)

    def run(self, path: Path, calls: Sequence[Values]) -> Answer:
        """Load the model at `path` once, and make each call."""
        self.loads += 1
        ending = self._pool.call(partial(_answer, path, calls, self.settings), self.settings.timeout)
        if ending.fault:
            return Answer(error=ExecutionError(ending.fault))
        answer: Answer = ending.value
        return answer

    def store(self, model: ModelProto) -> Path:
        """Write a model where workers can load it. It replaces the one stored before."""
        path = self._scratch / f"{self.letter}-part" / "model.onnx"
        path.parent.mkdir(exist_ok=True)
        save_model(model, path)
        return path

    def close(self) -> None:
        self._pool.close()


def run_together(*runs: tuple[Side, Path, Sequence[Values]]) -> list[Answer]:
    """Let several sides work at once."""
    threads = ThreadPoolExecutor(len(runs))
    try:
        started = [threads.submit(side.run, path, calls) for side, path, calls in runs]
        return [each.result() for each in started]
    finally:
        threads.shutdown(wait=False)  # After Ctrl-C, closing the sides ends these calls.


def _answer(path: Path, calls: Sequence[Values], settings: Settings) -> Answer:
    try:
        with open_session(path, settings) as session:
            return Answer([dict(session.run(feeds)) for feeds in calls])
    except OnnxBindError as error:
        return Answer(error=error)
    except (SystemExit, KeyboardInterrupt):
        raise
    except BaseException as error:  # A panic in Rust, for one, is no Exception.
        return Answer(error=ExecutionError(f"{type(error).__name__}: {error}"))
