"""Worker processes, of which one that dies or hangs costs the call it was making and no other.

The pools of the standard library fail every pending call when a worker dies. pebble 5.2 does not, but it
overlooks a worker that exits with status 0, and leaves the children of a worker that it stops.
"""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, Self, TypeAlias, TypeVar

import attrs

from onnxbind.errors import ExecutionError

K = TypeVar("K")
S = TypeVar("S")
Call: TypeAlias = Callable[[], Any]

_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[2:]; parent = int(sys.argv[1]); del sys.argv[1:];"
    "from onnxbind.conformance._worker import serve; serve(parent)"
)
_TICK = 0.1
_SECONDS_TO_START = 300.0
_SECONDS_TO_LEAVE = 2.0
_OUTPUT_BYTES = 4000


@attrs.frozen
class Ending:
    """How a call ended: with `value`, or with a `fault` that says how its worker was lost."""

    value: Any = None
    fault: str = ""
    timed_out: bool = False
    seconds: float = 0.0
    output: str = ""


class Pool(Generic[S]):
    """Up to `size` workers, started when needed. Each calls `setup` first.

    Calls must pickle. An `OnnxBindError` or `OSError` from one is raised again in the caller.
    With `capture`, what workers print is kept from the terminal, and its end is given with each `Ending`.
    """

    def __init__(
        self,
        setup: Callable[[], S],
        *,
        size: int = 1,
        environment: Mapping[str, str] = {},
        capture: bool = True,
    ) -> None:
        self._setup, self._size, self._capture = setup, size, capture
        # A worker that is killed cannot remove its temporary files, so they all go where we can.
        self._scratch = tempfile.mkdtemp(prefix="onnxbind-")
        self._environment = {
            "ORT_DISABLE_TELEMETRY": "1",
            **environment,
            **os.environ,
            **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), self._scratch),
        }
        self._workers: list[_Worker] = []
        self._answers: SimpleQueue[tuple[_Worker, tuple[Any, Any] | None]] = SimpleQueue()
        self._greeting: list[S] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def greeting(self) -> S | None:
        """What `setup` returned, once a worker has started."""
        return self._greeting[0] if self._greeting else None

    def start(self) -> None:
        """Start one more worker, without waiting for it."""
        self._workers.append(_Worker(self._environment, self._capture, self._answers))
        self._workers[-1].send(self._setup, _SECONDS_TO_START)

    def wait_until_started(self) -> S:
        """What `setup` returns."""
        if not self._greeting and not self._workers:
            self.start()
        while not self._greeting:
            self._next_ending()
        return self._greeting[0]

    def map(self, calls: Iterable[tuple[K, Call]], timeout: float | None) -> Iterator[tuple[K, Ending]]:
        """Make each call, and yield its key and ending as it ends. `calls` is read as workers come free."""
        calls = iter(calls)
        upcoming = next(calls, None)
        ended = None
        while True:
            while upcoming is not None and (worker := self._free_worker()):
                worker.take(_Job(*upcoming, timeout))
                upcoming = next(calls, None)
            if ended is not None:
                yield ended
            if all(worker.job is None for worker in self._workers):
                return
            ended = self._next_ending()

    def call(self, call: Call, timeout: float | None) -> Ending:
        """Make one call and wait for it."""
        [(_, ending)] = self.map([(None, call)], timeout)
        return ending

    def close(self) -> None:
        """End the workers, and whatever they started."""
        idle = [worker for worker in self._workers if worker.ready and worker.job is None]
        try:
            for worker in idle:
                worker.dismiss()
            for worker in idle:
                worker.exit_status()
        finally:
            while self._workers:
                self._workers.pop().kill()
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _free_worker(self) -> "_Worker | None":
        for worker in self._workers:
            if worker.job is None:
                return worker
        if len(self._workers) == self._size:
            return None
        self.start()
        return self._workers[-1]

    def _next_ending(self) -> tuple[Any, Ending] | None:
        # Answers come before deadlines, so that a slow consumer does not time out a call that has ended.
        if self._answers.empty():
            for worker in self._workers:
                if worker.is_overdue():
                    return self._lose(worker, f"no answer within {worker.allowed:g} s", timed_out=True)
        try:
            worker, answer = self._answers.get(timeout=_TICK)
        except Empty:
            # A process that the worker forked can keep the pipe open after it has gone.
            gone = next((worker for worker in self._workers if worker.has_exited()), None)
            return self._lose(gone, _cause_of_death(gone.exit_status())) if gone else None
        if worker not in self._workers:
            return None
        if answer is None:
            return self._lose(worker, _cause_of_death(worker.exit_status()))
        error, value = answer
        if error is not None:
            if worker.ready or not self._greeting:
                raise error
            return self._lose(worker, f"a new worker could not start: {error}")
        if not worker.ready:
            self._greeting[:] = [value]
            worker.become_ready()
            return None
        return worker.finish(value=value)

    def _lose(self, worker: "_Worker", fault: str, *, timed_out: bool = False) -> tuple[Any, Ending] | None:
        try:
            if not self._greeting:
                last_line = worker.output().rpartition("\n")[2]
                raise ExecutionError(f"a worker could not start: {fault}{last_line and ': '}{last_line}")
            return worker.finish(fault=fault, timed_out=timed_out)
        finally:
            worker.kill()
            self._workers.remove(worker)


@attrs.frozen
class _Job:
    key: Any
    call: Call
    timeout: float | None


class _Worker:
    """One process, which leads a process group of its own, and the job that it holds."""

    def __init__(self, environment: Mapping[str, str], capture: bool, answers: SimpleQueue[Any]) -> None:
        self.job: _Job | None = None
        self.ready = False
        self.allowed: float | None = None
        self._since = time.monotonic()
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        # Last, the working folder: a backend may be a module of the user's project.
        search_path = [*map(os.fspath, sys.path), os.getcwd()]
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-c", _BOOTSTRAP, str(os.getpid()), *search_path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log if capture else None,
            env=environment,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        assert self._process.stdin is not None
        self._calls = self._process.stdin
        threading.Thread(target=self._listen, args=(answers,), daemon=True).start()

    def send(self, call: Call, timeout: float | None) -> None:
        message = pickle.dumps(call)
        self.allowed, self._since = timeout, time.monotonic()
        with suppress(OSError):  # The listener reports a worker that has died.
            self._calls.write(message)
            self._calls.flush()

    def take(self, job: _Job) -> None:
        """Send the job, or hold it until the worker has started: starting does not count against its time."""
        self.job = job
        if self.ready:
            self.send(job.call, job.timeout)

    def become_ready(self) -> None:
        self.ready, self.allowed = True, None
        self.output()
        if self.job is not None:
            self.take(self.job)

    def finish(self, **ending: Any) -> tuple[Any, Ending] | None:
        job, self.job, self.allowed = self.job, None, None
        if job is None:
            return None
        return job.key, Ending(**ending, seconds=time.monotonic() - self._since, output=self.output())

    def output(self) -> str:
        """Take the end of what the process has printed since this was last called."""
        size = self._log.tell()  # The process writes through this same open file.
        if not size:
            return ""
        self._log.seek(max(0, size - _OUTPUT_BYTES))
        text = self._log.read(_OUTPUT_BYTES).decode(errors="replace")
        self._log.seek(0)
        self._log.truncate()
        return text.strip()

    def is_overdue(self) -> bool:
        return self.allowed is not None and time.monotonic() - self._since > self.allowed

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def exit_status(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_LEAVE)
        return self._process.returncode

    def dismiss(self) -> None:
        with suppress(OSError):
            self._calls.close()

    def kill(self) -> None:
        """End the process and its descendants."""
        with suppress(OSError):
            if sys.platform != "win32":
                os.killpg(self._process.pid, signal.SIGKILL)
            elif not self.has_exited():
                subprocess.run(["taskkill", "/F", "/T", "/PID", str(self._process.pid)], capture_output=True)
        self._process.kill()
        self._process.wait()
        self.dismiss()
        self._log.close()

    def _listen(self, answers: SimpleQueue[Any]) -> None:
        assert self._process.stdout is not None
        with (
            self._process.stdout as pipe,
            suppress(Exception),
        ):  # A dying worker leaves any piece of a pickle.
            while True:
                answers.put((self, pickle.load(pipe)))
        answers.put((self, None))


def _cause_of_death(status: int | None) -> str:
    if status is None:
        return "the process closed its pipe"
    if status >= 0:
        return f"the process exited with status {status}"
    try:
        return f"the process was killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"the process was killed by signal {-status}"
