"""The inside of a worker process: calls arrive on standard input and answers leave on standard output."""

import atexit
import faulthandler
import gc
import os
import pickle
import signal
import sys
import threading
import time
import traceback

from onnxbind.errors import OnnxBindError

_OUTPUT_BYTES = 16_000


def serve(parent: int, captured: bool) -> None:
    """Answer each call with `(error, value, output)` until the pipe is closed. The first call sets up.

    With `captured`, standard error is a file. Each answer empties it, so it holds only a lost call's output.
    """
    # A runtime may print or read. The pipes are only these copies, which its children do not inherit.
    calls, answers = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable(all_threads=False)  # A crash then prints its Python stack.
    if sys.platform != "win32":
        atexit.register(_end_group)  # Registered first, so it runs after the backend's own clean-up.
        threading.Thread(target=_follow, args=(parent,), daemon=True).start()

    gc.disable()  # Setting up imports a great deal, and none of it is garbage.
    while True:
        try:
            call = pickle.load(calls)
        except EOFError:
            return
        try:
            answer: tuple[Exception | None, object] = None, call()
        except (OnnxBindError, OSError) as error:
            answer = error, None
        except BaseException as error:  # Leave at once: an orderly exit would lose the status.
            os._exit(_last_words(error))
        answers.write(pickle.dumps((*answer, take_output(2) if captured else "")))
        answers.flush()
        if not gc.isenabled():
            gc.freeze()
            gc.enable()


def take_output(log: int) -> str:
    """Empty the file with this descriptor, and give the end of its text."""
    size = os.lseek(log, 0, os.SEEK_END)
    if not size:
        return ""
    os.lseek(log, max(0, size - _OUTPUT_BYTES), os.SEEK_SET)
    text = os.read(log, _OUTPUT_BYTES).decode(errors="replace")
    os.lseek(log, 0, os.SEEK_SET)
    os.ftruncate(log, 0)
    return text.strip()


def _last_words(error: BaseException) -> int:
    """Say why the process ends, and give its exit status."""
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return error.code or 0
    traceback.print_exception(error)
    return 1


def _follow(parent: int) -> None:
    """End with the parent, which cannot tell us when it is killed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    _end_group()


def _end_group() -> None:
    if sys.platform != "win32":
        os.killpg(os.getpid(), signal.SIGKILL)
