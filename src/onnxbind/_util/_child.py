"""A child process that is spoken to through its standard input and output."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any


class Child:
    """With `own_group` it leads a process group, and `kill` also ends what it has started."""

    def __init__(self, command: Sequence[str], *, own_group: bool = False, **options: Any) -> None:
        if own_group:
            options["start_new_session"] = True
            options["creationflags"] = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
        self._own_group = own_group
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._input = self._process.stdin
        self.output = self._process.stdout
        self.errors = self._process.stderr

    def send(self, data: bytes) -> None:
        with suppress(OSError):  # If it has died, the end of its output says so.
            self._input.write(data)
            self._input.flush()

    def dismiss(self) -> None:
        """Close its input, so that it can end in its own way."""
        with suppress(OSError):
            self._input.close()

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def how_it_ended(self, seconds: float) -> str:
        """Wait up to `seconds` for its end, and describe that: "exited with status 3"."""
        try:
            status = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return "closed its pipe"
        if status >= 0:
            return f"exited with status {status}"
        try:
            return f"was killed by {signal.Signals(-status).name}"
        except ValueError:
            return f"was killed by signal {-status}"

    def kill(self, grace_seconds: float = 0) -> None:
        """End it, after giving it `grace_seconds` to end by itself."""
        if grace_seconds:
            self.dismiss()
            self.how_it_ended(grace_seconds)
        if self._own_group:
            self._kill_group()
        self._process.kill()
        self._process.wait()
        self.dismiss()

    def _kill_group(self) -> None:
        with suppress(OSError):
            if sys.platform != "win32":
                os.killpg(self._process.pid, signal.SIGKILL)
            elif not self.has_ended():
                subprocess.run(["taskkill", "/F", "/T", "/PID", str(self._process.pid)], capture_output=True)
