"""A program in any language, as a backend.

It reads one JSON request a line, and writes one answer a line. Values travel as ONNX's protobuf files.
"""

import atexit
import json
import os
import re
import shlex
import subprocess
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any

from onnxbind._util import Child, data_folder, printable, shortened
from onnxbind.errors import Cancelled, ExecutionError, FormatError, Problem, UnsupportedError, ValidationError
from onnxbind.sessions._cancellation import Stop, holding
from onnxbind.sessions._engine import BackendDied, Engine, MalformedOutputs, ResolvedBackend, Route
from onnxbind.sessions._model import StoredModel
from onnxbind.sessions._settings import EngineSettings, device_of, keywords_of
from onnxbind.typeinfo import TensorInfo, TypeInfo
from onnxbind.values import loads, save

PROTOCOL = 1
_HELLO_SECONDS = 60
_EXIT_SECONDS = 2
_LINES_KEPT = 12
_LONGEST_LINE = 1 << 20


class Program:
    """Starts the command when it is first needed, and again after it died or was stopped."""

    def __init__(self, command: str) -> None:
        try:
            words = _split(command)
        except ValueError as error:
            raise UnsupportedError(f"the command {command!r} cannot be split into words: {error}") from None
        if not words:
            raise UnsupportedError("'exec:' needs a command after it")
        self.label = printable(f"exec:{command}")
        self._words = words
        self._folder = os.getcwd()
        self._process: _Process | None = None
        self._turn = threading.Lock()
        atexit.register(self.stop)
        self.greeting = self._start(None)

    def ask(self, request: dict[str, Any], stop: Stop | None) -> None:
        """Send `request`; raise unless the answer is `ok`."""
        with holding(self._turn, stop):
            if self._process is None or self._process.has_ended():
                self._start(stop)
            self._exchange(request, stop)

    def stop(self) -> None:
        """Let the program end by closing its input; kill it if it does not."""
        process, self._process = self._process, None
        if process is not None:
            process.kill(_EXIT_SECONDS)

    def _start(self, stop: Stop | None) -> dict[str, Any]:
        self.stop()
        try:
            self._process = _Process(self._words, self._folder)
        except OSError as error:
            raise UnsupportedError(f"{self.label}: it cannot be started: {error.strerror}") from None
        try:
            greeting = self._exchange(
                {"request": "hello", "protocol": PROTOCOL}, stop or Stop(_HELLO_SECONDS, None)
            )
            if greeting.get("protocol", PROTOCOL) != PROTOCOL:
                spoken = shortened(repr(greeting["protocol"]))
                raise UnsupportedError(f"{self.label}: it speaks protocol {spoken}, and onnxbind {PROTOCOL}")
        except BaseException as error:
            self.stop()
            if stop is None and isinstance(error, Cancelled):
                reason = f"no answer to 'hello' in {_HELLO_SECONDS} s; does it flush its output?"
                raise ExecutionError(f"{self.label}: {reason}") from None
            raise
        return greeting

    def _exchange(self, request: dict[str, Any], stop: Stop | None) -> dict[str, Any]:
        process = self._process
        assert process is not None
        try:
            answer = process.exchange(request, stop)
        except BaseException:  # Its answer would be taken for that of the next request.
            self._process = None
            process.kill(0)
            raise
        if answer is None:
            self.stop()
            raise BackendDied(f"{self.label}: {process.describe_end()}")
        message = printable(str(answer.get("message", "no reason given")), keep_lines=True)
        match answer["status"]:
            case "ok":
                return answer
            case "unsupported":
                raise UnsupportedError(message)
            case "error":
                raise ExecutionError(f"{self.label}: {message}")
        raise ExecutionError(f"{self.label}: the status {shortened(repr(answer['status']))} is not known")


def _split(command: str) -> list[str]:
    words = shlex.shlex(command, posix=True)
    words.whitespace_split = True
    words.commenters = ""
    if os.name == "nt":
        words.escape = ""  # A backslash separates folders there.
        if not re.search(r"(^|\s)'", command):  # An apostrophe inside a name is no quote.
            words.quotes = '"'
    return list(words)


class _Process(Child):
    """One run of the command. Threads drain its pipes, so that neither a flood nor silence blocks it."""

    def __init__(self, words: list[str], folder: str) -> None:
        super().__init__(words, stderr=subprocess.PIPE, cwd=folder)
        self._answers: SimpleQueue[dict[str, Any] | None] = SimpleQueue()
        self._log: deque[str] = deque(maxlen=_LINES_KEPT)
        self._readers = [
            threading.Thread(target=self._read, args=(stream,), name="onnxbind-exec", daemon=True)
            for stream in (self.output, self.errors)
        ]
        for reader in self._readers:
            reader.start()

    def exchange(self, request: dict[str, Any], stop: Stop | None) -> dict[str, Any] | None:
        """The answer, or None if the program ended without one."""
        self._log.clear()
        self.send(f"{json.dumps(request)}\n".encode())
        while True:
            ended = self.has_ended()  # A process that it started can keep the pipe open.
            try:
                return self._answers.get(timeout=min(0.5, stop.patience()) if stop else 0.5)
            except Empty:
                if stop is not None:
                    stop.check()
                if ended:
                    return None

    def describe_end(self) -> str:
        """How the ended program went, and what it said last."""
        for reader in self._readers:
            reader.join(_EXIT_SECONDS)
        how = self.how_it_ended(_EXIT_SECONDS)
        return "\n  ".join([f"it {how} before it answered", *self._log])

    def _read(self, stream: IO[bytes]) -> None:
        carries_answers = stream is self.output
        with stream:
            while line := stream.readline(_LONGEST_LINE):
                if carries_answers and (answer := _as_answer(line)) is not None:
                    self._answers.put(answer)
                elif text := line.decode(errors="replace").rstrip():
                    self._log.append(printable(shortened(text, 300)))
        if carries_answers:
            self._answers.put(None)


def _as_answer(line: bytes) -> dict[str, Any] | None:
    """Runtimes log to standard output, so only a JSON object with a status counts."""
    try:
        answer = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return answer if isinstance(answer, dict) and "status" in answer else None


_programs: dict[tuple[str, str, int], Program] = {}
_starting = threading.Lock()


def backend(command: str) -> ResolvedBackend:
    """One process serves every session of the same command, started from the same folder."""
    key = (command, os.getcwd(), os.getpid())  # A forked child must not talk over its parent's pipes.
    with _starting:
        if key not in _programs:
            _programs[key] = Program(command)
    program = _programs[key]
    name, version = program.greeting.get("name", program.label), program.greeting.get("version", "unknown")
    return ResolvedBackend(str(name), str(version), ExecEngine, partial(ExecEngine, program))


class ExecEngine(Engine):
    def __init__(self, program: Program, model: StoredModel, settings: EngineSettings) -> None:
        super().__init__(model, settings)
        self._program = program
        self.providers = (device_of(settings),)
        options = keywords_of(settings, program.label)
        try:
            json.dumps(options)
        except (TypeError, ValueError) as error:
            raise ValidationError(Problem("options", "JSON data", "something else", str(error))) from None
        files = ExitStack()
        self._release = weakref.finalize(self, files.close)
        self._request = {
            "request": "run",
            "model": str(files.enter_context(model.as_file())),
            "model_id": os.urandom(8).hex(),
            "device": device_of(settings),
            "threads": settings.threads,
            "options": options,
        }

    def route(self, inputs: Sequence[str], outputs: Sequence[str]) -> Route:
        def run(feeds: dict[str, Any], stop: Stop | None) -> list[Any]:
            with tempfile.TemporaryDirectory(prefix="onnxbind-", ignore_cleanup_errors=True) as folder:
                given = _files(folder, "input", self.signature.inputs)
                wanted = _files(folder, "output", self.signature.outputs)
                for name, path in given.items():
                    save(path, feeds.get(name), self.signature.inputs[name], name=name)
                files = {
                    "inputs": _entries(given, self.signature.inputs),
                    "outputs": _entries(wanted, self.signature.outputs),
                }
                self._program.ask(self._request | files, stop)
                return [self._read(name, wanted[name]) for name in outputs]

        return run

    def _read(self, name: str, path: Path) -> Any:
        info = self.signature.outputs[name]
        try:
            read = partial(loads, path.read_bytes(), base_dir=data_folder(path))
            value = read(info)
            # Reading takes stored uint16 for bfloat16, as old test data needs; here that is a wrong type.
            return read() if isinstance(info, TensorInfo) and not info.element_type.is_native else value
        except FormatError as error:
            reason = str(error)
        except FileNotFoundError:
            reason = "it wrote no file"
        raise MalformedOutputs(f"{self._program.label}: output {name!r}: {reason}")

    def close(self) -> None:
        self._release()


def _files(folder: str, role: str, names: Iterable[str]) -> dict[str, Path]:
    return {name: Path(folder, f"{role}_{index}.pb") for index, name in enumerate(names)}


def _entries(files: dict[str, Path], types: dict[str, TypeInfo | None]) -> list[dict[str, Any]]:
    return [
        {"name": name, "type": None if info is None else str(info), "file": str(files[name])}
        for name, info in types.items()
    ]
