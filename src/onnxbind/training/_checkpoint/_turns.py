"""Keeping other threads and signal handlers away from a change that is half done."""

import _signal  # type: ignore[import-not-found]  # `signal` converts to enums, at a tenth of a small step's time.
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

# Those with which a user, a timer or a job scheduler asks a program to save and stop.
_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_SIGNALS = [int(getattr(signal, name)) for name in _SIGNAL_NAMES if hasattr(signal, name)]


class SignalsHeld:
    """Runs the handlers of signals that arrive in the block, such as Ctrl-C's, only after it."""

    def __enter__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._arrived: list[tuple[int, Any]] = []
        self._is_holding = True
        try:
            for number in _SIGNALS:
                handler = _signal.getsignal(number)
                if callable(handler):
                    self._handlers[number] = handler
                    _signal.signal(number, self._receive)
        except BaseException as error:
            if threading.current_thread() is not threading.main_thread() and isinstance(error, ValueError):
                self._handlers.clear()  # Only the main thread sets handlers, and only it runs them.
                return
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            for number, handler in self._handlers.items():
                _signal.signal(number, handler)
        finally:
            self._is_holding = False
        for number, frame in self._arrived:
            self._handlers[number](number, frame)

    def _receive(self, number: int, frame: Any) -> None:
        if self._is_holding:
            self._arrived.append((number, frame))
        else:  # Putting the handlers back was itself interrupted.
            self._handlers[number](number, frame)


class Turns:
    """A re-entrant lock that a loop of steps cannot keep to itself, and that a forked child finds free."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._lock = threading.RLock()
        self._waiting: set[int] = set()
        self._process = os.getpid()

    def turn(self) -> AbstractContextManager[Any]:
        if self._process != os.getpid():
            self._start()
        if self._waiting:
            time.sleep(0.001)  # Python's locks are not fair.
        return self._lock

    @contextmanager
    def ahead_of_steps(self) -> Iterator[None]:
        """A turn that comes as soon as the step in progress is over."""
        lock, thread = self.turn(), threading.get_ident()
        self._waiting.add(thread)
        try:
            with lock:
                self._waiting.discard(thread)
                yield
        finally:
            self._waiting.discard(thread)
