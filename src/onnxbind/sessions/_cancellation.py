"""Ending a call early: at its timeout, by its cancel event, with its task, or at Ctrl-C.

Each call has a `Stop` that knows when. One thread, the `Watcher`, interrupts the runtimes that cannot ask.
"""

import math
import os
import signal
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, TypeVar

from onnxbind._util import public
from onnxbind.errors import Cancelled, Problem, ValidationError

_LONGEST_WAIT = 0.5  # On Windows, Ctrl-C is seen only between waits.
_T = TypeVar("_T")

POLL_SECONDS = 0.005  # An Event cannot call back, nor be waited on together with another.
_IDLE_POLLS = 200  # After so many without a call, the thread sleeps until the next.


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
            try:
                watcher.remove(self, previous)
            except KeyboardInterrupt:  # Python raises a pending one as it enters the next function.
                watcher.remove(self, previous)
                raise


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


class Watcher:
    """Adding a call costs a dictionary entry, and takes no lock while calls keep coming.

    Python runs no signal handler while the main thread is inside a runtime. It does write each signal's
    number to its wake-up socket, so that is ours during such a call, and shows the watcher a Ctrl-C.
    """

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._calls: dict[Stop, Callable[[], object]] = {}
        self._main_call: Stop | None = None
        self._main_thread = threading.get_ident() if hasattr(self, "_lock") else threading.main_thread().ident
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._sockets: tuple[socket.socket, socket.socket] | None = None
        self._wakeup_number = -1
        self._signals = b""  # Those read during the main thread's call.
        self._is_awake = False
        self._was_used = False

    def add(self, call: Stop, interrupt: Callable[[], object]) -> int | None:
        """Watch `call`. Gives the wake-up socket that it has displaced, which goes back to `remove`."""
        self._calls[call] = interrupt
        self._was_used = True
        if not self._is_awake:
            self._awaken()
        if threading.get_ident() != self._main_thread:
            return None
        try:
            previous = signal.set_wakeup_fd(self._wakeup_number)
        except ValueError:  # A subinterpreter has no signals.
            return None
        self._main_call = call
        return previous

    def remove(self, call: Stop, previous: int | None) -> None:
        if previous is not None:
            signal.set_wakeup_fd(previous)
            self._main_call = None
        with self._lock:  # No interruption may come after this, and hit the runtime's next call.
            self._calls.pop(call, None)
            if previous is not None and previous >= 0:
                self._pass_signals_to(previous)

    def _pass_signals_to(self, number: int) -> None:
        """An event loop learns of its signals only through its own socket."""
        self._read_signals()
        signals, self._signals = self._signals, b""
        if signals:
            with suppress(OSError), socket.fromfd(number, socket.AF_INET, socket.SOCK_STREAM) as theirs:
                theirs.send(signals)

    def _read_signals(self) -> bytes:
        assert self._sockets is not None
        try:
            signals = self._sockets[0].recv(64)
        except BlockingIOError:
            return b""
        self._signals = self._signals[-64:] + signals
        return signals

    def _awaken(self) -> None:
        with self._lock:
            if self._sockets is None:
                self._sockets = socket.socketpair()
                for end in self._sockets:
                    end.setblocking(False)
                self._wakeup_number = self._sockets[1].fileno()
                threading.Thread(target=self._watch, name="onnxbind-watcher", daemon=True).start()
            self._is_awake = True
            self._wake.set()

    def _watch(self) -> None:
        idle_polls = 0
        while True:
            time.sleep(POLL_SECONDS)
            idle_polls = 0 if self._was_used or self._calls else idle_polls + 1
            self._was_used = False
            self._interrupt_due_calls()
            if idle_polls >= _IDLE_POLLS:
                self._wake.clear()
                self._is_awake = False
                if not self._calls:  # One that came just now saw the thread as awake.
                    self._wake.wait()
                self._is_awake = True
                idle_polls = 0

    def _interrupt_due_calls(self) -> None:
        with self._lock:
            is_ctrl_c = signal.SIGINT in self._read_signals()
            # A handler of the program's own may want the call to finish.
            is_ctrl_c = is_ctrl_c and signal.getsignal(signal.SIGINT) is signal.default_int_handler
            if self._main_call is None:
                self._signals = b""
            for call, interrupt in self._calls.copy().items():
                with suppress(Exception):  # One caller's event or engine must not end the others' watch.
                    if call.is_due() or (is_ctrl_c and call is self._main_call):
                        del self._calls[call]
                        interrupt()


WATCHER = Watcher()
