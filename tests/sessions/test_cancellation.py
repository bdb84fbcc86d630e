import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnxbind import Cancelled, ExecutionError, ValidationError
from tests.sessions.models import (
    AFFINE,
    COUNTER,
    FOREVER,
    assert_same,
    floats,
    needs_onnxruntime,
    on_both,
    session,
)


@on_both
def test_a_timeout_stops_the_call_and_leaves_the_session_usable(backend):
    counter, threads = session(COUNTER, backend), threading.active_count()
    for out in (None, {"total": np.zeros((), np.float32)}):
        with pytest.raises(Cancelled, match="timeout of 0.05 s"):
            counter.run([FOREVER], timeout=0.05, out=out)
    assert counter.run([3], timeout=float("inf"))["total"] == 3
    assert threading.active_count() <= threads + 1  # The one watcher.


@on_both
def test_cancelling_stops_one_call_and_no_other(backend):
    plan, first, second = session(COUNTER, backend).plan(), threading.Event(), threading.Event()
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(plan, FOREVER, cancel=event) for event in (first, second)]
        try:
            time.sleep(0.03)
            first.set()
            assert isinstance(calls[0].exception(30), Cancelled)
            assert plan(3) == (3,)
            assert not calls[1].done()
        finally:
            first.set(), second.set()
        assert str(calls[1].exception(30)) == "the call was cancelled"


@needs_onnxruntime
@pytest.mark.parametrize(
    ("graph", "feeds"),
    [
        (COUNTER.replace("int64 n", "int64 n, bfloat16 unused"), [FOREVER, 1]),
        (COUNTER.replace("int64 n", "int64 n, optional(float) unused"), [FOREVER]),
        (COUNTER.replace("int64 n", "int64 n, map(int64, double) unused"), [FOREVER, {}]),
    ],
)
def test_every_route_through_onnxruntime_can_be_stopped(graph, feeds):
    with pytest.raises(Cancelled):
        session(graph).run(feeds, timeout=0.2)


class Slow:
    """A Backend API object whose first call waits to be released."""

    def __init__(self):
        self.release, self.calls, self.prepared = threading.Event(), 0, 0

    def prepare(self, model, device):
        self.prepared += 1
        return self

    def run(self, inputs):
        self.calls += 1
        if self.calls == 1:
            self.release.wait(30)
        return inputs


def test_a_backend_that_cannot_be_interrupted_is_left_behind():
    slow = Slow()
    hanging = session(AFFINE, slow)
    with pytest.raises(Cancelled):
        hanging.run([[[1, 2, 3]]], timeout=0.2)
    assert_same(hanging.run([[[4, 5, 6]]], timeout=30)["y"], floats([4, 5, 6]))
    assert slow.prepared == 2
    slow.release.set()


def test_calls_to_a_backend_api_module_take_turns():
    slow = Slow()
    shared = session(AFFINE, slow)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(shared.run, [[[1, 2, 3]]])
        while not slow.calls:
            time.sleep(0.005)
        with pytest.raises(Cancelled):
            shared.run([[[1, 2, 3]]], timeout=0.05)
        assert slow.calls == 1
        slow.release.set()
        assert_same(first.result()["y"], floats([1, 2, 3]))


def test_a_call_that_is_cancelled_already_does_not_start():
    slow, cancel = Slow(), threading.Event()
    cancel.set()
    for control in ({"cancel": cancel}, {"timeout": 0}):
        with pytest.raises(Cancelled):
            session(AFFINE, slow).run([[[1, 2, 3]]], **control)
    assert slow.calls == 0


@pytest.mark.parametrize("control", [{"timeout": -1}, {"timeout": float("nan")}, {"cancel": True}])
def test_unusable_controls_are_refused(control):
    with pytest.raises(ValidationError, match=next(iter(control))):
        session(COUNTER).run([1], **control)


@on_both
def test_threads_share_a_session(backend):
    shared = session("g(float[n] x) => (float[n] a, float[n] b) { a = Neg(x) b = Add(x, x) }", backend)

    def call(number):
        x = np.full(number % 7, number, np.float32)
        name, expected = (("a", -x), ("b", 2 * x))[number % 2]
        out = {name: np.empty_like(x)} if number % 3 == 0 else None
        assert_same(shared.run([x], outputs=[name] if number % 5 else None, out=out)[name], expected)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call, range(400)))


@on_both
def test_closing_under_running_calls_gives_results_or_the_clear_error(backend):
    shared = session(COUNTER, backend)

    def call_until_closed():
        while True:
            assert shared.run([np.array(5)])["total"] == 5

    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(call_until_closed) for _ in range(3)]
        time.sleep(0.05)
        shared.close()
    assert [(type(c.exception()), str(c.exception())) for c in calls] == 3 * [
        (ExecutionError, "the session is closed")
    ]


AWAITED = {
    "session": lambda opened, **options: opened.run_async([[[4, 5, 6]]], **options),
    "plan": lambda opened, **options: opened.plan().run_async([[4, 5, 6]], **options),
}


@pytest.mark.parametrize("way", AWAITED)
def test_an_awaited_call_that_waits_for_a_thread_ends_at_once_and_never_starts(way):
    slow = Slow()
    opened = session(AFFINE, slow)
    free = threading.Event()

    async def scenario():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(1))
        busy = loop.run_in_executor(None, free.wait, 10)
        with pytest.raises(Cancelled, match="timeout of 0.02 s"):
            await AWAITED[way](opened, timeout=0.02)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(AWAITED[way](opened), 0.02)
        free.set()
        return await busy

    assert asyncio.run(scenario()) is True
    assert slow.calls == 0


def test_an_awaited_plan_gives_its_results_or_stops_at_its_timeout():
    plan = session(COUNTER).plan()
    assert asyncio.run(plan.run_async(3, timeout=float("inf"))) == (3,)
    with pytest.raises(Cancelled, match="timeout of 0.05 s"):
        asyncio.run(plan.run_async(FOREVER, timeout=0.05))
    with pytest.raises(ValidationError, match="timeout"):
        asyncio.run(plan.run_async(3, timeout=-1))
