"""The one thread that interrupts a runtime when its call has to end."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

_IDLE_POLLS = 200  # After so many without a call, the thread sleeps until the next.


class _Watched(Protocol):
    def is_due(self) -> bool: ...


class Watcher:
    """Adding a call costs a dictionary entry, and takes no lock while calls keep coming.

    Python runs no signal handler while the main thread is inside a runtime. It does write each signal's
    number to its wake-up socket, so that is ours during such a call, and shows the watcher a Ctrl-C.
    """

    POLL_SECONDS = 0.005  # An Event cannot call back, nor be waited on together with another.

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._calls: dict[_Watched, Callable[[], object]] = {}
        self._main_call: _Watched | None = None
        self._main_thread = threading.get_ident() if hasattr(self, "_lock") else threading.main_thread().ident
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._sockets: tuple[socket.socket, socket.socket] | None = None
        self._wakeup_number = -1
        self._signals = b""  # Those read during the main thread's call.
        self._is_awake = False
        self._was_used = False

    def add(self, call: _Watched, interrupt: Callable[[], object]) -> int | None:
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

    def remove(self, call: _Watched, previous: int | None) -> None:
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
            time.sleep(self.POLL_SECONDS)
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
