"""The stream, and its state as a mapping.

A stream holds one `Held`, and each change is one assignment of another. So whatever stops a change, the
state is that of before or of after it. A call that is stopped after the assignment puts the earlier one back.
"""

import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import attrs
from numpy.typing import NDArray

from onnxbind._util import public
from onnxbind.errors import ExecutionError
from onnxbind.sessions._cancellation import Stop, acquire, in_thread, time_limit
from onnxbind.sessions._stream._rows import checked_order
from onnxbind.sessions._stream._steps import Held, Steps, on_the_host
from onnxbind.values import NamedValues, clone

if TYPE_CHECKING:
    import asyncio

    from onnxbind.sessions._engines import Engines


@public
class Stream:
    """Calls of a model that carry state from each to the next. `Session.stream()` makes one.

    `pairs` maps each state output to the input that it feeds. Calls on one stream take turns. A stream can
    be pickled, which ships its model too.
    """

    def __init__(self, steps: Steps, held: Held | None = None) -> None:
        self.pairs = steps.pairs
        self._steps = steps
        self._held: Held | None = held or Held(steps.constants)
        self._lock = threading.RLock()
        self._queues: weakref.WeakValueDictionary[object, asyncio.Lock] = weakref.WeakValueDictionary()

    @property
    def state(self) -> "State":
        """The state by input name, as it is now.

        Reading a name gives a copy; assign to one name, or to the whole, to change the stream's.
        """
        return State(self)

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        checked = self._checked(values)
        with self._lock:
            held = self._open().values
            if (
                isinstance(values, State) and values._steps is self._steps
            ):  # The constants' rows go back with it.
                held = values._values
            self._held = Held({name: held[name] for name in self._steps.constants} | checked)

    def reset(self) -> None:
        """Go back to the first state, which the next call makes anew, and to the constants as given."""
        with self._lock:
            self._held = Held(self._steps.constants)

    def fork(self) -> "Stream":
        """An independent stream in the same state. It shares the arrays, so it copies nothing."""
        self._steps.engines.loaded()
        with self._lock:
            held = attrs.evolve(self._open(), swapping=None)
            self._held = held
        return Stream(self._steps, held)

    __copy__ = fork

    def reorder(self, order: Sequence[int] | NDArray[Any]) -> None:
        """Make row `i` of the state and of the constants what row `order[i]` was, as a beam search needs.

        A row may be listed several times or not at all, so the batch size may change.
        """
        rows = checked_order(order)
        with self._lock:
            self._held = self._steps.reordered(self._open(), rows)

    def run(
        self, feeds: object, *, timeout: float | None = None, cancel: threading.Event | None = None
    ) -> NamedValues:
        """Run on `feeds` and the state, and give the other outputs. A call that raises changes nothing.

        `feeds`, `timeout` and `cancel` are as in `Session.run`. The wait for a turn counts towards `timeout`.
        """
        move: list[Held] = []
        try:
            return self._advance(
                feeds, None if timeout is None and cancel is None else Stop(timeout, cancel), move
            )
        except BaseException:
            self._take_back(move)
            raise

    async def run_async(self, feeds: object, *, timeout: float | None = None) -> NamedValues:
        """`run`, in a thread of the event loop's executor. Calls run in the order in which they are awaited.

        A cancelled task changes nothing. The waits for a turn and for a thread count towards `timeout`.
        """
        import asyncio

        move: list[Held] = []
        # Waiting here holds no thread. A lock serves one loop, and lasts while a call has it or waits.
        queue = self._queues.setdefault(asyncio.get_running_loop(), asyncio.Lock())
        async with time_limit(timeout), queue:
            try:
                return await in_thread(lambda cancel: self._advance(feeds, Stop(timeout, cancel), move))
            except BaseException:
                self._take_back(move)
                raise

    def close(self) -> None:
        """Release the state. Until `reset`, its use is an `ExecutionError`; the session stays open."""
        with self._lock:
            self._held = None

    def __reduce__(self) -> tuple[Any, ...]:
        steps = self._steps
        values = {name: on_the_host(value) for name, value in self.fork()._open().values.items()}
        return _unpickled, (steps.engines, steps.pairs, steps.constants, steps.layout.stated_rows, values)

    def __repr__(self) -> str:
        return f"Stream(inputs={list(self._steps.fed)}, outputs={list(self._steps.outputs)})"

    def _advance(self, feeds: object, stop: Stop | None, move: list[Held]) -> NamedValues:
        """Make a call. `move` gets what was held before it and after it, for `_take_back`."""
        lock = self._lock
        # `with` has no timeout. The lock is taken inside the `try`, so that Ctrl-C cannot leave it held.
        try:
            if stop is None:
                lock.acquire()
            else:
                stop.check()
                acquire(lock, stop)
            before = self._held or self._open()
            swapping = before.swapping
            outputs = None
            if swapping is not None:
                side = before.values is swapping.sides[1]
                outputs = swapping.step(side, feeds, stop)
                after = Held(swapping.sides[not side], before.ties, swapping=swapping)
            if outputs is None:
                outputs, after = self._steps.step(before, feeds, stop)
            move += before, after
            if stop is not None:  # A task that is cancelled later than this finds the move.
                stop.check()
            self._held = after
            lock.release()
            return outputs
        except BaseException:
            with suppress(RuntimeError):  # It was not held.
                lock.release()
            raise

    def _take_back(self, move: list[Held]) -> None:
        if move:
            with self._lock:
                if self._held is move[1]:
                    self._held = move[0]

    def _open(self) -> Held:
        if self._held is None:
            raise ExecutionError("the stream is closed; reset() opens it again")
        return self._held

    def _checked(self, values: object) -> dict[str, Any]:
        return self._steps.checked(values, "state", self._steps.state_names, "state's inputs")


def _unpickled(engines: "Engines", pairs: object, constants: object, rows: object, values: Any) -> Stream:
    return Stream(Steps(engines, pairs, constants, rows), Held(values))


class State(Mapping[str, Any]):
    """A stream's state at one moment, by input name. It pickles as a `dict`.

    Before the first call it reads as the first state of a batch of one.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._steps = stream._steps
        with stream._lock:
            held = stream._open()
            if held.swapping is not None:
                held.swapping.lend(self)
        self._values = held.values

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        if name in self._values:
            return clone(on_the_host(self._values[name]))
        return self._steps.layout.first_value(name, None, {})

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, values: Mapping[str, Any]) -> None:
        """Assign to several names of the stream's state."""
        stream = self._stream
        checked = stream._checked(values)
        with stream._lock:
            self._values = stream._open().values | checked
            stream._held = Held(self._values)

    def __contains__(self, name: object) -> bool:
        return name in self._steps.state_names

    def __iter__(self) -> Iterator[str]:
        return iter(self._steps.state_names)

    def __len__(self) -> int:
        return len(self._steps.state_names)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __repr__(self) -> str:
        return f"State({list(self)})"
