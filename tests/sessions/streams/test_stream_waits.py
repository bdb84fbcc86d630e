"""Awaited calls of a stream, and the wait for a turn."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from onnxbind import Cancelled
from onnxbind.sessions import Engine
from tests.sessions.models import FOREVER, floats, session

DIGITS = "g(float[1] x, float[1] h) => (float[1] hn) { hn = Add(x, h) }"


@pytest.fixture
def gate():
    """An event that each call of `stream` waits for."""
    event = threading.Event()
    event.entered = threading.Event()
    yield event
    event.set()


@pytest.fixture
def stream(gate):
    """Each call appends its digit to the state."""

    class Gated(Engine):
        def route(self, inputs, outputs):
            def run(feeds, stop):
                gate.entered.set()
                gate.wait(5)
                return [10 * feeds["h"] + feeds["x"]]

            return run

    return session(DIGITS, Gated).stream()


def digit(number):
    return {"x": floats(number)}


def test_awaited_calls_run_in_their_order_and_hold_one_thread(stream, gate):
    async def scenario():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(2))
        calls = [asyncio.create_task(stream.run_async(digit(number))) for number in (1, 2, 3)]
        await asyncio.sleep(0.01)
        await asyncio.wait_for(loop.run_in_executor(None, gate.set), 2)
        await asyncio.gather(*calls)

    for expected in (123, 123123):  # Each on a loop of its own.
        gate.clear()
        asyncio.run(scenario())
        assert stream.state["h"].tolist() == [expected]


def test_an_awaited_call_that_waits_for_its_turn_ends_at_once(stream, gate):
    async def scenario():
        first = asyncio.create_task(stream.run_async(digit(1)))
        await asyncio.sleep(0)
        with pytest.raises(Cancelled, match="timeout of 0.01 s"):
            await stream.run_async(digit(2), timeout=0.01)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(stream.run_async(digit(3)), 0.01)
        assert not first.done()
        gate.set()
        await stream.run_async(digit(4))

    asyncio.run(scenario())
    assert stream.state["h"].tolist() == [14]


def test_a_call_that_waits_for_another_thread_ends_at_its_timeout_or_its_event(stream, gate):
    cancel = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(stream.run, digit(1))
        gate.entered.wait(5)
        with pytest.raises(Cancelled, match="timeout"):
            stream.run(digit(2), timeout=0.01)
        threading.Timer(0.01, cancel.set).start()
        with pytest.raises(Cancelled, match="was cancelled"):
            stream.run(digit(3), cancel=cancel)
        assert not first.done()
        gate.set()
    assert stream.state["h"].tolist() == [1]


@pytest.mark.parametrize("reset", [False, True])
def test_a_task_that_is_cancelled_after_its_thread_has_ended_changes_nothing(stream, gate, reset):
    async def scenario():
        await stream.run_async(digit(1))
        gate.clear()
        gate.entered.clear()
        call = asyncio.create_task(stream.run_async(digit(2)))
        while not gate.entered.is_set():
            await asyncio.sleep(0.001)
        gate.set()
        while stream.state["h"] != 12:  # The loop stands still, so the task does not learn of it.
            time.sleep(0.001)
        if reset:
            stream.reset()
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call

    gate.set()
    asyncio.run(scenario())
    assert stream.state["h"].tolist() == [0 if reset else 1]


def test_cancelling_the_task_stops_the_runtime():
    counting = session("""g(int64 n, float h) => (float hn) <float one = {1}, bool go = {1}> {
        hn = Loop(n, go, h) <body = step(int64 i, bool again, float sum) => (bool more, float next) {
            more = Identity(again)
            next = Add(sum, one)
        }>
    }""").stream()

    async def scenario():
        await counting.run_async({"n": 2})
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(counting.run_async({"n": FOREVER}), 0.03)
        await counting.run_async({"n": 3}, timeout=60)

    asyncio.run(scenario())
    assert counting.state["h"] == 5


@pytest.mark.parametrize("has_ended", [False, True])
@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda stream: stream.run(digit(3)) or stream, 3),
        (lambda stream: stream.fork(), 0),
        (lambda stream: stream, 0),
    ],
)
def test_nothing_builds_on_the_step_of_a_task_that_was_just_cancelled(stream, gate, has_ended, use, expected):
    async def scenario():
        task = asyncio.create_task(stream.run_async(digit(7)))
        await asyncio.to_thread(gate.entered.wait, 5)
        if has_ended:  # The loop is kept from telling the task so.
            gate.set()
            assert stream.state["h"].tolist() == [7]
        task.cancel()
        gate.set()
        found = use(stream).state["h"].tolist()
        await asyncio.wait([task])
        assert task.cancelled()
        return found

    assert asyncio.run(scenario()) == [expected]
    assert stream.state["h"].tolist() == [expected]


def test_a_task_that_is_cancelled_after_its_step_keeps_it(stream, gate):
    async def scenario():
        gate.set()
        await stream.run_async(digit(7))
        asyncio.current_task().cancel()
        assert stream.state["h"].tolist() == [7]
        with pytest.raises(asyncio.CancelledError):
            await asyncio.sleep(0)
        await stream.run_async(digit(8))

    asyncio.run(scenario())
    assert stream.state["h"].tolist() == [78]
