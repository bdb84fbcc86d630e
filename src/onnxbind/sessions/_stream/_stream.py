"""The stream, and its state as a mapping.

A stream has one `Position`, and each change is one assignment of another. So whatever stops a change, the
state is that of before or of after it. A call that is stopped after the assignment puts the earlier one back.
"""

import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from onnxbind._util import public
from onnxbind.errors import ExecutionError
from onnxbind.sessions._cancellation import Stop, acquire, in_thread, time_limit
from onnxbind.sessions._stream._held import Held
from onnxbind.sessions._stream._rows import checked_order
from onnxbind.sessions._stream._steps import Position, Steps, on_the_host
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
        self._position: Position | None = (held or Held(steps.constants), None)
        self._lock = threading.RLock()
        # The move of a task that has not had its outputs yet, with the event of its cancellation.
        self._awaited: tuple[threading.Event, list[Position]] | None = None
        self._queues: weakref.WeakValueDictionary[object, asyncio.Lock] = weakref.WeakValueDictionary()

    @property
    def state(self) -> "State":
        """The state by input name, as it is now.

        Reading a name gives a copy; assign to one name, or to the whole, to change the stream's.
        The whole needs every name.
        """
        return State(self)

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        if isinstance(values, State):  # A first state that no call has made yet stays to be made.
            checked = self._checked(values._saved([name for name in values if name in values._values]))
        else:
            checked = self._checked(values)
            self._steps.require_names(checked)
        with self._lock:
            held = self._open()[0].values
            self._hold(Held({name: held[name] for name in self._steps.constants} | checked))

    def reset(self) -> None:
        """Go back to the first state, which the next call makes anew, and to the constants as given."""
        with self._lock:
            self._hold(Held(self._steps.constants))

    def fork(self) -> "Stream":
        """An independent stream in the same state. It shares the arrays, so it copies nothing."""
        self._steps.engines.loaded()
        with self._lock:
            held = self._open()[0]
            self._hold(held)
        return Stream(self._steps, held)

    __copy__ = fork

    def reorder(self, order: Sequence[int] | NDArray[Any]) -> None:
        """Make row `i` of the state and of the constants what row `order[i]` was, as a beam search needs.

        A row may be listed several times or not at all, so the batch size may change.
        """
        rows = checked_order(order)
        move: list[Position] = []
        try:
            with self._lock:
                before = self._open()
                move += before, (self._steps.reordered(before[0], rows), None)
                self._position = move[1]
        except BaseException:
            self._take_back(move)
            raise

    def run(
        self, feeds: object, *, timeout: float | None = None, cancel: threading.Event | None = None
    ) -> NamedValues:
        """Run on `feeds` and the state, and give the other outputs. A call that raises changes nothing.

        `feeds`, `timeout` and `cancel` are as in `Session.run`. The wait for a turn counts towards `timeout`.
        """
        stop = None if timeout is None and cancel is None else Stop(timeout, cancel)
        move: list[Position] = []
        try:
            return self._advance(feeds, stop, move)
        except BaseException:
            self._take_back(move)
            raise

    async def run_async(self, feeds: object, *, timeout: float | None = None) -> NamedValues:
        """`run`, in a thread of the event loop's executor. Calls run in the order in which they are awaited.

        A cancelled task changes nothing, unless another call has built on its step by then. The waits for a
        turn and for a thread count towards `timeout`.
        """
        import asyncio

        move: list[Position] = []
        # Waiting here holds no thread. A lock serves one loop, and lasts while a call has it or waits.
        queue = self._queues.setdefault(asyncio.get_running_loop(), asyncio.Lock())

        def advance(cancel: threading.Event) -> NamedValues:
            self._awaited = cancel, move
            return self._advance(feeds, Stop(timeout, cancel), move)

        async with time_limit(timeout), queue:
            try:
                return await in_thread(advance)
            except BaseException:
                self._take_back(move)
                raise
            finally:
                self._awaited = None
                move.clear()

    def close(self) -> None:
        """Release the state. Until `reset`, its use is an `ExecutionError`; the session stays open."""
        with self._lock:
            self._position = None

    def __reduce__(self) -> tuple[Any, ...]:
        steps = self._steps
        values = {name: on_the_host(value) for name, value in self.fork()._open()[0].values.items()}
        return _unpickled, (steps.engines, steps.pairs, steps.constants, steps.layout.stated_rows, values)

    def __repr__(self) -> str:
        return f"Stream(inputs={list(self._steps.fed)}, outputs={list(self._steps.outputs)})"

    def _advance(self, feeds: object, stop: Stop | None, move: list[Position]) -> NamedValues:
        """Make a call. `move` gets the position before it and after it, for `_take_back`."""
        lock = self._lock
        # `with` has no timeout. The lock is taken inside the `try`, so that Ctrl-C cannot leave it held.
        try:
            if stop is None:
                lock.acquire()
            else:
                stop.check()
                acquire(lock, stop)
            before = self._position
            if before is None or self._awaited is not None:
                before = self._open()
            held, swapping = before
            outputs = None
            if swapping is not None:
                side = held is swapping.sides[1]
                outputs = swapping.step(side, feeds, stop)
                after: Position = (swapping.sides[not side], swapping)
            if outputs is None:
                outputs, after = self._steps.step(held, feeds, stop)
            move += before, after
            if stop is not None:  # A task that is cancelled later than this finds the move.
                stop.check()
            self._position = after
            lock.release()
            return outputs
        except BaseException:
            with suppress(RuntimeError):  # It was not held.
                lock.release()
            raise

    def _take_back(self, move: list[Position]) -> None:
        positions = move[:]
        if positions:
            with self._lock:
                if self._position is positions[1]:
                    self._position = positions[0]

    def _hold(self, held: Held) -> None:
        """Any swapping steps end here, so that nothing writes to its arrays."""
        self._position = (held, None)

    def _open(self) -> Position:
        awaited = self._awaited
        if awaited is not None and awaited[0].is_set():  # Nothing may build on a cancelled task's step.
            self._take_back(awaited[1])
        if self._position is None:
            raise ExecutionError("the stream is closed; reset() opens it again")
        return self._position

    def _checked(self, values: object) -> dict[str, Any]:
        steps = self._steps
        checked = steps.checked(values, "state", steps.state_names, "state's inputs")
        if not isinstance(values, SavedState):
            return checked
        moved = {name: value for name, value in values.moved.items() if name in steps.constants}
        return steps.constants | steps.checked(moved, "state", moved, "constants") | checked


def _unpickled(engines: "Engines", pairs: object, constants: object, rows: object, values: Any) -> Stream:
    return Stream(Steps(engines, pairs, constants, rows), Held(values))


class SavedState(dict[str, Any]):
    """The state of a stream that has constants. `moved` are those whose rows `reorder` has changed."""

    moved: dict[str, Any]


class State(Mapping[str, Any]):
    """A stream's state at one moment, by input name. It pickles as a `dict`.

    Before the first call it reads as the first state of a batch of one.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._steps = stream._steps
        with stream._lock:
            held, swapping = stream._open()
            if swapping is not None:
                swapping.lend(self)
        self._values = held.values

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        if name in self._values:
            return clone(on_the_host(self._values[name]))
        self._steps.engines.loaded()  # Zeros from a closed session would pass for a result.
        return self._steps.first_value(name, None, {})

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, values: Mapping[str, Any]) -> None:
        """Assign to several names of the stream's state."""
        stream = self._stream
        checked = stream._checked(values._saved(values) if isinstance(values, State) else values)
        with stream._lock:
            self._values = stream._open()[0].values | checked
            stream._hold(Held(self._values))

    def _saved(self, names: Iterable[str]) -> dict[str, Any]:
        values = {name: self[name] for name in names}
        if not self._steps.constants:
            return values
        saved = SavedState(values)
        saved.moved = self._steps.moved_constants(self._values)
        return saved

    def __contains__(self, name: object) -> bool:
        return name in self._steps.state_names

    def __iter__(self) -> Iterator[str]:
        return iter(self._steps.state_names)

    def __len__(self) -> int:
        return len(self._steps.state_names)

    def __reduce__(self) -> tuple[Any, ...]:
        saved = self._saved(self)
        return type(saved), (dict(saved),), getattr(saved, "__dict__", None)

    def __repr__(self) -> str:
        return f"State({list(self)})"
