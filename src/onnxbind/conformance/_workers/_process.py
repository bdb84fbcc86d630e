"""One worker process, seen from the outside."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NamedTuple

from onnxbind.conformance._worker import take_output

_BOOTSTRAP = (
    "import sys; parent, captured, *sys.path = sys.argv[1:]; del sys.argv[1:];"
    "from onnxbind.conformance._worker import serve; serve(int(parent), captured == 'True')"
)
_SECONDS_TO_LEAVE = 2.0


class Answer(NamedTuple):
    """What a call raised or returned, what it printed, and when its answer arrived."""

    error: Exception | None
    value: Any
    output: str
    arrived: float


class Process:
    """A fresh interpreter that leads a process group of its own.

    `answers` gets `(owner, answer)` for each call, and then `(owner, None)` when the process has gone.
    """

    def __init__(
        self, environment: Mapping[str, str], capture: bool, answers: SimpleQueue[Any], owner: object
    ) -> None:
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        # Last, the working folder: a backend may be a module of the user's project.
        search_path = [*map(os.fspath, sys.path), os.getcwd()]
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-c", _BOOTSTRAP, str(os.getpid()), str(capture), *search_path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log if capture else None,
            env=environment,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        assert self._process.stdin is not None
        self._calls = self._process.stdin
        threading.Thread(target=self._listen, args=(answers, owner), daemon=True).start()

    def send(self, pickled_call: bytes) -> None:
        with suppress(OSError):  # The listener reports a process that has died.
            self._calls.write(pickled_call)
            self._calls.flush()

    def dismiss(self) -> None:
        """Let the process end in its own way."""
        with suppress(OSError):
            self._calls.close()

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def wait(self) -> str:
        """Give the process a moment to end, and say how it did."""
        try:
            status = self._process.wait(_SECONDS_TO_LEAVE)
        except subprocess.TimeoutExpired:
            return "the process closed its pipe"
        if status >= 0:
            return f"the process exited with status {status}"
        try:
            return f"the process was killed by {signal.Signals(-status).name}"
        except ValueError:
            return f"the process was killed by signal {-status}"

    def kill(self) -> str:
        """End the process and its descendants, and give what it printed after its last answer."""
        with suppress(OSError):
            if sys.platform != "win32":
                os.killpg(self._process.pid, signal.SIGKILL)
            elif not self.has_exited():
                subprocess.run(["taskkill", "/F", "/T", "/PID", str(self._process.pid)], capture_output=True)
        self._process.kill()
        self._process.wait()
        self.dismiss()
        with self._log:
            return take_output(self._log.fileno())

    def _listen(self, answers: SimpleQueue[Any], owner: object) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as pipe, suppress(Exception):  # A dying process cuts a pickle anywhere.
            while True:
                error, value, output = pickle.load(pipe)
                answers.put((owner, Answer(error, value, output, time.monotonic())))
        answers.put((owner, None))
