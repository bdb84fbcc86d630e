"""A blocking call as a coroutine whose cancellation stops it."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

_T = TypeVar("_T")


async def in_thread(call: Callable[[threading.Event], _T]) -> _T:
    """Run `call(cancel)` in the loop's executor."""
    cancel = threading.Event()
    running = asyncio.ensure_future(asyncio.to_thread(call, cancel))
    running.add_done_callback(lambda done: done.cancelled() or done.exception())  # Marks it as seen.
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        cancel.set()
        with suppress(Exception):  # Until it has ended, it may read the feeds and write to `out`.
            await asyncio.shield(running)
        raise
