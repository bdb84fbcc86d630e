"""One worker process, seen from the outside."""

import os
import pickle
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NamedTuple

from onnxbind._util import Child
from onnxbind.workers._worker import take_output

_BOOTSTRAP = (
    "import sys; parent, captured, *sys.path = sys.argv[1:]; del sys.argv[1:];"
    "from onnxbind.workers._worker import serve; serve(int(parent), captured == 'True')"
)
_SECONDS_TO_LEAVE = 2.0


class Arrival(NamedTuple):
    """What a call raised or returned, what it printed, and when its answer arrived."""

    error: Exception | None
    value: Any
    output: str
    arrived: float


class Process(Child):
    """A fresh interpreter that leads a process group of its own.

    `answers` gets `(owner, answer)` for each call, and then `(owner, None)` when the process has gone.
    """

    def __init__(
        self, environment: Mapping[str, str], capture: bool, answers: SimpleQueue[Any], owner: object
    ) -> None:
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        # Last, the working folder: a backend may be a module of the user's project.
        search_path = [*map(os.fspath, sys.path), os.getcwd()]
        super().__init__(
            [sys.executable, "-u", "-c", _BOOTSTRAP, str(os.getpid()), str(capture), *search_path],
            own_group=True,
            stderr=self._log if capture else None,
            env=environment,
        )
        threading.Thread(target=self._listen, args=(answers, owner), daemon=True).start()

    def wait(self) -> str:
        """Give the process a moment to end, and say how it did."""
        return f"the process {self.how_it_ended(_SECONDS_TO_LEAVE)}"

    def end(self) -> str:
        """End the process and its descendants, and give what it printed after its last answer."""
        self.kill()
        with self._log:
            return take_output(self._log.fileno())

    def _listen(self, answers: SimpleQueue[Any], owner: object) -> None:
        with self.output as pipe, suppress(Exception):  # A dying process cuts a pickle anywhere.
            while True:
                error, value, output = pickle.load(pipe)
                answers.put((owner, Arrival(error, value, output, time.monotonic())))
        answers.put((owner, None))
