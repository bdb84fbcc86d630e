"""Worker processes, of which one that dies or hangs costs the call it was making and no other.

The pools of the standard library fail every pending call when a worker dies. pebble 5.2 does not, but it
overlooks a worker that exits with status 0, and leaves the children of a worker that it stops.
"""

import os
import pickle
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from queue import Empty, SimpleQueue
from typing import Any, Generic, NamedTuple, Self, TypeAlias, TypeVar

import attrs

from onnxbind import limits
from onnxbind.errors import ExecutionError
from onnxbind.workers._process import Arrival, Process

K = TypeVar("K")
S = TypeVar("S")
Task: TypeAlias = Callable[[], Any]

_TICK = 0.1
_SECONDS_TO_START = 300.0

# While calls are quick, a worker is sent the next ones early, or it would idle through each round trip.
# They must fit in the smallest pipe: a write to a worker that hangs must not block.
_QUICK_SECONDS = 0.05
_MOST_HELD = 3
_SMALL_BYTES = 4096 // _MOST_HELD


class Ending(NamedTuple):
    """How a call ended: with `value`, or with a `fault` that says how its worker was lost.

    `previous` is the key of the call that a lost worker had made before this one.
    """

    value: Any = None
    fault: str = ""
    timed_out: bool = False
    seconds: float = 0.0
    output: str = ""
    previous: Any = None


class _Job(NamedTuple):
    key: Any
    pickled_call: bytes
    timeout: float | None
    sent: float = 0.0


class _Worker:
    """A process and the jobs that it holds. The first of them has been running `since`."""

    def __init__(self, setup: Task, environment: Mapping[str, str], capture: bool, answers: Any) -> None:
        self.process = Process(environment, capture, answers, self)
        self.process.send(pickle.dumps(setup))
        self.jobs: deque[_Job] = deque()
        self.ready = self.quick = False
        self.previous: Any = None
        self.since = time.monotonic()

    def has_room_for(self, job: _Job) -> bool:
        return self.quick and len(self.jobs) < _MOST_HELD and len(job.pickled_call) <= _SMALL_BYTES

    def take(self, job: _Job) -> None:
        """Send the job, or hold it until the worker has started: starting does not count against its time."""
        if self.ready:
            job = job._replace(sent=time.monotonic())
            self.process.send(job.pickled_call)
            if not self.jobs:
                self.since = job.sent
        self.jobs.append(job)

    def become_ready(self) -> None:
        self.ready = True
        if self.jobs:
            self.take(self.jobs.pop())

    def finish(self, answer: Arrival) -> tuple[Any, Ending]:
        job = self.jobs.popleft()
        seconds = answer.arrived - self.since
        self.since = max(answer.arrived, self.jobs[0].sent if self.jobs else 0.0)
        self.previous = job.key
        self.quick = seconds < _QUICK_SECONDS
        return job.key, Ending(answer.value, seconds=seconds, output=answer.output)

    def seconds_allowed(self) -> float | None:
        if not self.ready:
            return _SECONDS_TO_START
        return self.jobs[0].timeout if self.jobs else None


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
        self._setup = setup
        self._size = size
        self._capture = capture
        # A worker that is killed cannot remove its temporary files, so they all go where we can.
        self._scratch = tempfile.mkdtemp(prefix="onnxbind-")
        self._environment = {
            "ORT_DISABLE_TELEMETRY": "1",
            **environment,
            **os.environ,
            **{limits._variable(name): str(bound) for name, bound in attrs.asdict(limits.current()).items()},
            **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), self._scratch),
        }
        self._workers: list[_Worker] = []
        self._waiting: deque[_Job] = deque()
        self._answers: SimpleQueue[tuple[_Worker, Arrival | None]] = SimpleQueue()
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
        self._workers.append(_Worker(self._setup, self._environment, self._capture, self._answers))

    def wait_until_started(self) -> S:
        """What `setup` returns."""
        if not self._greeting and not self._workers:
            self.start()
        while not self._greeting:
            self._next_ending()
        return self._greeting[0]

    def map(self, calls: Iterable[tuple[K, Task]], timeout: float | None) -> Iterator[tuple[K, Ending]]:
        """Make each call, and yield its key and ending as it ends. `calls` is read as workers come free."""
        jobs = (_Job(key, pickle.dumps(call), timeout) for key, call in calls)
        ended = None
        while True:
            self._hand_out(jobs)
            if ended is not None:
                yield ended
            if not any(worker.jobs for worker in self._workers):
                return
            ended = self._next_ending()

    def call(self, call: Task, timeout: float | None) -> Ending:
        """Make one call and wait for it."""
        [(_, ending)] = self.map([(None, call)], timeout)
        return ending

    def close(self) -> None:
        """End the workers, and whatever they started."""
        idle = [worker.process for worker in self._workers if worker.ready and not worker.jobs]
        try:
            for process in idle:
                process.dismiss()
            for process in idle:
                process.wait()
        finally:
            while self._workers:
                self._workers.pop().process.end()
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _hand_out(self, jobs: Iterator[_Job]) -> None:
        while job := self._waiting.popleft() if self._waiting else next(jobs, None):
            if len(self._workers) < self._size and all(worker.jobs for worker in self._workers):
                self.start()
            takers = [worker for worker in self._workers if not worker.jobs or worker.has_room_for(job)]
            if not takers:
                self._waiting.appendleft(job)
                return
            min(takers, key=lambda worker: len(worker.jobs)).take(job)

    def _next_ending(self) -> tuple[Any, Ending] | None:
        # Answers come before deadlines, so that a slow consumer does not time out a call that has ended.
        now = time.monotonic()
        if self._answers.empty():
            for worker in self._workers:
                if (allowed := worker.seconds_allowed()) is not None and now - worker.since > allowed:
                    return self._lose(worker, f"no answer within {allowed:g} s", timed_out=True)
        # A process that a worker forked can keep its pipe open after it has gone.
        gone = [worker for worker in self._workers if now - worker.since > 1 and worker.process.has_ended()]
        try:
            worker, answer = self._answers.get(timeout=_TICK)
        except Empty:
            return self._lose(gone[0], gone[0].process.wait()) if gone else None
        if worker not in self._workers:
            return None
        if answer is None:
            return self._lose(worker, worker.process.wait())
        if answer.error is not None:
            if worker.ready or not self._greeting:
                raise answer.error
            return self._lose(worker, f"a new worker could not start: {answer.error}")
        if worker.ready:
            return worker.finish(answer)
        self._greeting[:] = [answer.value]
        worker.become_ready()
        return None

    def _lose(self, worker: _Worker, fault: str, *, timed_out: bool = False) -> tuple[Any, Ending] | None:
        self._workers.remove(worker)
        seconds = time.monotonic() - worker.since
        output = worker.process.end()
        if not self._greeting:
            last_line = output.rpartition("\n")[2]
            raise ExecutionError(f"a worker could not start: {fault}{last_line and ': '}{last_line}")
        if not worker.jobs:
            return None
        lost = worker.jobs.popleft()
        self._waiting.extendleft(reversed(worker.jobs))
        return lost.key, Ending(None, fault, timed_out, seconds, output, worker.previous)
