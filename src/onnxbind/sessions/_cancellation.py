"""The timeout and the cancel event of one call."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from onnxbind._util import public
from onnxbind.errors import Cancelled, Problem, ValidationError
from onnxbind.sessions._watcher import POLL_SECONDS, WATCHER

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
            self._reason = f"the call passed its timeout of {self._timeout:g} s"
        return self._reason != ""

    def check(self) -> None:
        """Raise `Cancelled` if the call has to end."""
        if self.is_due():
            raise Cancelled(self._reason) from None

    def patience(self) -> float:
        """Seconds that may pass before the next check."""
        longest = _LONGEST_WAIT if self._cancel is None else POLL_SECONDS
        return max(0.0, min(longest, self._deadline - time.monotonic()))

    def interruptible(self, interrupt: Callable[[], object], work: Callable[..., _T], *arguments: Any) -> _T:
        """Give `work(*arguments)`. If the call has to end first, another thread calls `interrupt`."""
        watcher = WATCHER
        previous = watcher.add(self, interrupt)
        try:
            return work(*arguments)
        except Exception:
            if self._reason:  # The runtime reports an interruption as any other failure.
                raise Cancelled(self._reason) from None
            raise
        finally:
            watcher.remove(self, previous)


def wait_for(event: threading.Event, stop: Stop) -> None:
    """Wait until `event` is set, or until the call has to end."""
    while not event.wait(stop.patience()) and not stop.is_due():
        pass


@contextmanager
def holding(lock: threading.Lock, stop: Stop | None) -> Iterator[None]:
    """Hold `lock` for the block; waiting for it counts towards the timeout."""
    while not lock.acquire(timeout=-1 if stop is None else stop.patience()):
        if stop is not None:
            stop.check()
    try:
        yield
    finally:
        lock.release()
