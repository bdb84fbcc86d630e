"""The timeout and the cancel event of one call."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from onnxbind.errors import Cancelled, Problem, ValidationError

_POLL_SECONDS = 0.005  # An Event cannot call back, nor be waited on together with another.


class Stop:
    """Says when a call has to end. The clock starts when it is made."""

    def __init__(self, timeout: float | None, cancel: threading.Event | None) -> None:
        if timeout is not None and not timeout >= 0:
            raise ValidationError(Problem("timeout", "zero or more seconds", repr(timeout)))
        if cancel is not None and not hasattr(cancel, "is_set"):
            raise ValidationError(Problem("cancel", "a threading.Event", type(cancel).__name__))
        self._timeout = math.inf if timeout is None else timeout
        self._deadline = time.monotonic() + self._timeout
        self._cancel = cancel
        self._reason = ""

    def is_due(self) -> bool:
        """Whether the call has to end. Once true it stays so, even if the event is cleared again."""
        if not self._reason:
            if self._cancel is not None and self._cancel.is_set():
                self._reason = "the call was cancelled"
            elif time.monotonic() >= self._deadline:
                self._reason = f"the call passed its timeout of {self._timeout:g} s"
        return bool(self._reason)

    def check(self) -> None:
        """Raise `Cancelled` if the call has to end."""
        if self.is_due():
            raise Cancelled(self._reason) from None

    def patience(self) -> float:
        """Seconds that may pass before the next check."""
        longest = threading.TIMEOUT_MAX if self._cancel is None else _POLL_SECONDS
        return max(0.0, min(longest, self._deadline - time.monotonic()))

    def wait_for(self, event: threading.Event) -> bool:
        """Wait until `event` is set, and say so, or until the call has to end."""
        while not event.wait(self.patience()):
            if self.is_due():
                return False
        return True

    @contextmanager
    def interrupting(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """Call `interrupt` from another thread if the call has to end while the block runs."""
        finished = threading.Event()

        def watch() -> None:
            if not self.wait_for(finished):
                interrupt()

        watcher = threading.Thread(target=watch, name="onnxbind-stop", daemon=True)
        watcher.start()
        try:
            yield
        except Exception:
            if self._reason:  # The runtime reports an interruption as any other failure.
                raise Cancelled(self._reason) from None
            raise
        finally:
            finished.set()
            watcher.join()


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
