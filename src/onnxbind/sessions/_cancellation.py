"""Ending a call early: at its timeout, by its cancel event, with its task, or at Ctrl-C.

Each call has a `Stop` that knows when. One thread, the `Watcher`, interrupts the runtimes that cannot ask.
"""

import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from onnxbind._util import public
from onnxbind.errors import Cancelled, Problem, ValidationError

if TYPE_CHECKING:
    from onnxbind.sessions._watcher import Watcher

_LONGEST_WAIT = 0.5  # On Windows, Ctrl-C is seen only between waits.
_T = TypeVar("_T")


@public
class Stop:
    """Says when a call has to end: at its timeout, when it is cancelled, or at Ctrl-C.

    An engine calls `check` between its steps, or runs its runtime through `interruptible`.
    """

    __slots__ = ("_cancel", "_deadline", "_reason", "_timeout")

    def __init__(self, timeout: float | None, cancel: threading.Event | None) -> None:
        if timeout is None:
            timeout = math.inf
        elif not timeout >= 0:
            raise ValidationError(Problem("timeout", "zero or more seconds", repr(timeout)))
        if cancel is not None and not hasattr(cancel, "is_set"):
            raise ValidationError(Problem("cancel", "a threading.Event", type(cancel).__name__))
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._cancel = cancel
        self._reason = ""

    def is_due(self) -> bool:
        """Whether the call has to end. Once true it stays so, even if the event is cleared again."""
        if self._reason:
            return True
        if self._cancel is not None and self._cancel.is_set():
            self._reason = "the call was cancelled"
        elif time.monotonic() >= self._deadline:
            self._reason = _too_late(self._timeout)
        return self._reason != ""

    def check(self) -> None:
        """Raise `Cancelled` if the call has to end."""
        if self.is_due():
            raise Cancelled(self._reason) from None

    def patience(self) -> float:
        """Seconds that may pass before the next check."""
        longest = _LONGEST_WAIT if self._cancel is None else _watcher().POLL_SECONDS
        return max(0.0, min(longest, self._deadline - time.monotonic()))

    def interruptible(self, interrupt: Callable[[], object], work: Callable[..., _T], *arguments: Any) -> _T:
        """Give `work(*arguments)`. If the call has to end first, another thread calls `interrupt`."""
        watcher = _watcher()
        previous = watcher.add(self, interrupt)
        try:
            return work(*arguments)
        except Exception:
            if self._reason:  # The runtime reports an interruption as any other failure.
                raise Cancelled(self._reason) from None
            raise
        finally:
            try:
                watcher.remove(self, previous)
            except KeyboardInterrupt:  # Python raises a pending one as it enters the next function.
                watcher.remove(self, previous)
                raise


@cache
def _watcher() -> "Watcher":
    from onnxbind.sessions._watcher import WATCHER

    return WATCHER


def _too_late(timeout: float) -> str:
    return f"the call passed its timeout of {timeout:g} s"


def acquire(lock: "threading.Lock | threading.RLock", stop: Stop) -> None:
    """Take `lock`; waiting for it counts towards the timeout."""
    while not lock.acquire(timeout=stop.patience()):
        stop.check()


@contextmanager
def holding(lock: threading.Lock, stop: Stop | None) -> Iterator[None]:
    """Hold `lock` for the block; waiting for it counts towards the timeout."""
    acquire(lock, stop or Stop(None, None))
    try:
        yield
    finally:
        lock.release()


@asynccontextmanager
async def time_limit(timeout: float | None) -> AsyncIterator[None]:
    """After `timeout` seconds, cancel whatever the block awaits and raise `Cancelled`."""
    import asyncio  # It is slow to import, and a caller who awaits has it already.

    Stop(timeout, None).check()
    try:
        async with asyncio.timeout(timeout) as limit:
            yield
    except TimeoutError:
        if timeout is None or not limit.expired():
            raise
        raise Cancelled(_too_late(timeout)) from None


class _TaskCancellation(threading.Event):
    """It is set as soon as the task is asked to stop, which the task itself learns only at its next turn."""

    def __init__(self, task: Any) -> None:
        super().__init__()
        self._task = task
        self._earlier = task.cancelling()

    def is_set(self) -> bool:
        return super().is_set() or self._task.cancelling() > self._earlier


async def in_thread(call: Callable[[threading.Event], _T]) -> _T:
    """Run `call(cancel)` in the loop's executor, as a coroutine whose cancellation stops it.

    A call that still waits for a thread is given up at once, and never starts.
    """
    import asyncio

    cancel = _TaskCancellation(asyncio.current_task())
    claim = threading.Lock()  # Either the thread gets it and runs, or a cancellation gets it first.

    def start() -> _T:
        if not claim.acquire(blocking=False):
            raise Cancelled("the call was cancelled")
        return call(cancel)

    running = asyncio.ensure_future(asyncio.to_thread(start))
    running.add_done_callback(lambda done: done.cancelled() or done.exception())  # Marks it as seen.
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        cancel.set()
        if claim.acquire(blocking=False):
            running.cancel()
        else:
            await asyncio.wait([running])  # Until it has ended, it may read the feeds and write to `out`.
        raise
