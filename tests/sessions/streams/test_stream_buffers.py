"""Where a stream's state lies: in two buffers that take turns, or wherever the runtime put it."""

import threading
import weakref

import numpy as np
import onnxruntime
import pytest

from onnxbind import Cancelled, ExecutionError, ValidationError
from onnxbind.editing import edit
from onnxbind.sessions import Engine, Resident
from tests.sessions.models import floats, model, session

SUMMING = "g(float[n] x, float[n] h) => (float[n] y, float[n] hn) { hn = Add(x, h) y = Neg(hn) }"


@pytest.fixture
def bindings(monkeypatch):
    """A weak reference to each IOBinding that onnxruntime is asked for."""
    made = []
    original = onnxruntime.InferenceSession.io_binding

    def io_binding(self):
        binding = original(self)
        made.append(weakref.ref(binding))
        return binding

    monkeypatch.setattr(onnxruntime.InferenceSession, "io_binding", io_binding)
    return made


def steady(stream, feeds):
    for _ in range(4):
        stream.run(feeds)
    return stream


def test_a_small_state_alternates_between_two_buffers_that_are_bound_once(bindings):
    stream = session(SUMMING).stream()
    totals = [stream.run({"x": floats(1)})["y"] for _ in range(9)]
    assert np.concatenate(totals).tolist() == [-1, -2, -3, -4, -5, -6, -7, -8, -9]
    assert len(bindings) == 2


def test_a_large_call_is_not_copied_into_buffers(bindings):
    stream = steady(session(SUMMING).stream(), {"x": np.ones(100_000, np.float32)})
    assert stream.state["h"][0] == 4
    assert bindings == []


def test_calls_whose_shapes_keep_changing_bind_nothing(bindings):
    text = "g(float[n] x, float[1] h) => (float[1] hn) { sum = ReduceSum(x) hn = Add(sum, h) }"
    stream = session(text).stream()
    for length in (1, 2, 1, 2, 1):
        stream.run({"x": np.ones(length, np.float32)})
    assert stream.state["h"].tolist() == [7]
    assert bindings == []


def test_a_fork_of_a_steady_stream_binds_buffers_of_its_own(bindings):
    stream = steady(session(SUMMING).stream(), {"x": floats(1)})
    steady(stream.fork(), {"x": floats(10)})
    assert stream.state["h"].tolist() == [4]
    assert len(bindings) == 4


def test_closing_a_stream_releases_its_buffers_and_leaves_the_session_open(bindings):
    summing = session(SUMMING)
    stream = steady(summing.stream(), {"x": floats(1)})
    stream.close()
    assert [binding() for binding in bindings] == [None, None]
    assert summing.run({"x": [1], "h": [2]})["y"].tolist() == [-3]


@pytest.mark.parametrize(
    "feeds",
    [{"x": [1, 2]}, {"x": np.float64([1, 2])}, [[1, 2]], {"x": floats(1, 0, 2)[::2]}],
    ids=["list", "other type", "by position", "strided"],
)
def test_a_steady_stream_converts_what_a_session_converts(feeds):
    stream = steady(session(SUMMING).stream(), {"x": floats(1, 1)})
    assert stream.run(feeds)["y"].tolist() == [-5, -6]
    assert stream.run({"x": floats(1, 1)})["y"].tolist() == [-6, -7]


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"x": floats(1)}, "the state's size"),
        ({"x": np.complex64([1j, 1j])}, "x: expected float"),
        ({"x": floats(1, 1), "z": floats(1, 1)}, "z: expected one of the inputs"),
        ({"x": floats(1, 1), "h": floats(1, 1)}, "h: .* it is part of the state; assign to stream.state"),
        ({"z": floats(1, 1)}, "z: expected one of the inputs"),
        ({"h": floats(1, 1)}, "h: .* it is part of the state"),
        ({}, "x: expected float"),
    ],
)
@pytest.mark.parametrize("calls", [1, 4])
def test_bad_feeds_are_refused_however_steady_the_stream(calls, feeds, message):
    stream = session(SUMMING).stream()
    for _ in range(calls):
        stream.run({"x": floats(1, 1)})
    with pytest.raises(ValidationError, match=message):
        stream.run(feeds)
    assert stream.state["h"].tolist() == [calls, calls]


def test_a_steady_stream_still_checks_the_ranges_of_its_feeds():
    limited = edit(model(SUMMING), ranges={"x": (0, 5)}, verify=False)
    stream = steady(session(limited).stream(), {"x": floats(5)})
    with pytest.raises(ValidationError, match="expected values of 0 to 5"):
        stream.run({"x": floats(6)})


def test_an_output_may_change_its_shape_after_steady_calls():
    text = """g(int64[1] size, float[1] h) => (float[?] y, float[1] hn) <float one = {1}> {
        hn = Add(h, one)
        y = Expand(hn, size)
    }"""
    stream = steady(session(text).stream(), {"size": np.int64([1])})
    assert stream.run({"size": np.int64([3])})["y"].tolist() == [5, 5, 5]
    assert stream.run({"size": np.int64([1])})["y"].tolist() == [6]


def test_a_state_may_change_its_shape_after_steady_calls():
    text = """g(int64[1] size, float[past] past) => (float[?] present) <float one = {1}> {
        present = Expand(one, size)
    }"""
    stream = session(text).stream()
    stream.state["past"] = [0]
    steady(stream, {"size": np.int64([2])})
    steady(stream, {"size": np.int64([3])})
    assert stream.state["past"].tolist() == [1, 1, 1]


def test_strings_are_carried_too():
    text = "g(string[1] x, string[1] h) => (string[1] hn) { hn = StringConcat(h, x) }"
    stream = steady(session(text).stream(), {"x": np.array(["ab"], object)})
    assert stream.state["h"].tolist() == ["abababab"]


def test_an_output_that_is_no_tensor_is_returned_from_steady_calls():
    text = """g(float[1] x, float[1] h) => (seq(float[1]) y, float[1] hn) {
        hn = Add(x, h)
        y = SequenceConstruct(hn)
    }"""
    stream = steady(session(text).stream(), {"x": floats(1)})
    assert stream.run({"x": floats(1)})["y"][0].tolist() == [5]


def test_a_merged_decoder_of_steady_shapes_is_still_told_of_its_cache(bindings):
    text = """g(float[1] x, float[1] h, bool[1] use_cache_branch) => (bool[1] used, float[1] hn) {
        used = Identity(use_cache_branch)
        hn = Add(x, h)
    }"""
    stream = steady(session(text).stream(), {"x": floats(1)})
    assert stream.run({"x": floats(1)})["used"].tolist() == [True]
    assert bindings == []


class Summing(Engine):
    """The model `SUMMING`, in a runtime that calls `during` in the middle of each call."""

    during = staticmethod(lambda: None)

    def route(self, inputs, outputs):
        def run(feeds, stop):
            self.during()
            total = feeds["x"] + feeds["h"]
            return [{"y": -total, "hn": total}[name] for name in outputs]

        return run

    def fixed_call(self, inputs, outputs):
        def run(stop):
            np.add(inputs["x"], inputs["h"], out=outputs["hn"])
            self.during()
            np.negative(outputs["hn"], out=outputs["y"])

        return run


def test_an_engine_that_binds_no_buffers_is_asked_once(monkeypatch):
    asked = []
    monkeypatch.setattr(Summing, "fixed_call", lambda *arguments: asked.append(arguments))
    stream = steady(session(SUMMING, Summing).stream(), {"x": floats(1)})
    assert stream.state["h"].tolist() == [4]
    assert len(asked) == 1


def interfering(monkeypatch, action):
    monkeypatch.setattr(Summing, "during", staticmethod(action))


@pytest.mark.parametrize("calls", [0, 1, 4])
def test_a_call_that_is_cancelled_while_it_runs_leaves_the_state(monkeypatch, calls):
    stream = session(SUMMING, Summing).stream()
    for _ in range(calls):
        stream.run({"x": floats(1)})
    cancel = threading.Event()
    interfering(monkeypatch, cancel.set)
    with pytest.raises(Cancelled):
        stream.run({"x": floats(1)}, cancel=cancel)
    assert stream.run({"x": floats(1)})["y"].tolist() == [-calls - 1]


@pytest.mark.parametrize("calls", [0, 1, 4])
def test_a_call_that_fails_halfway_leaves_the_state(monkeypatch, calls):
    def fail():
        raise ExecutionError("out of memory")

    stream = session(SUMMING, Summing).stream()
    for _ in range(calls):
        stream.run({"x": floats(1)})
    interfering(monkeypatch, fail)
    with pytest.raises(ExecutionError, match="out of memory"):
        stream.run({"x": floats(1)})
    assert stream.state["h"].tolist() == [calls]


@pytest.mark.parametrize("calls", [1, 4])
def test_a_call_whose_time_is_up_does_not_reach_the_runtime(monkeypatch, calls):
    stream = session(SUMMING, Summing).stream()
    for _ in range(calls):
        stream.run({"x": floats(1)})
    interfering(monkeypatch, lambda: pytest.fail("the runtime was called"))
    with pytest.raises(Cancelled, match="timeout"):
        stream.run({"x": floats(1)}, timeout=0)


def test_calls_on_one_stream_take_turns(monkeypatch):
    stream = session(SUMMING, Summing).stream()
    second = threading.Thread(target=stream.run, args=[{"x": floats(10)}])

    def start_another():
        interfering(monkeypatch, lambda: None)
        second.start()
        second.join(0.05)

    interfering(monkeypatch, start_another)
    stream.run({"x": floats(1)})
    second.join()
    assert stream.state["h"].tolist() == [11]


def test_a_fork_does_not_wait_for_its_parent(monkeypatch):
    stream = session(SUMMING, Summing).stream()
    twin = threading.Thread(target=stream.fork().run, args=[{"x": floats(10)}])
    is_waiting = []

    def run_the_fork():
        interfering(monkeypatch, lambda: None)
        twin.start()
        twin.join(5)
        is_waiting.append(twin.is_alive())

    interfering(monkeypatch, run_the_fork)
    stream.run({"x": floats(1)})
    assert is_waiting == [False]


def on_device(fed):
    """An engine for `SUMMING` that claims a GPU, and records in `fed` what it is given as its state."""

    class OnDevice(Summing):
        def device_of(self, name):
            return "cuda:0"

        def adopt(self, value):
            if not isinstance(value, onnxruntime.OrtValue):
                return None
            return Resident(value, np.dtype(np.float32), tuple(value.shape()))

        def bound_route(self, inputs, outputs, on_device):
            def run(feeds, buffers, stop):
                state = feeds["h"]
                fed.append(type(state))
                total = feeds["x"] + (state.handle.numpy() if isinstance(state, Resident) else state)
                results = {"y": -total, "hn": total}
                for name in on_device:
                    results[name] = onnxruntime.OrtValue.ortvalue_from_numpy(results[name])
                return [results[name] for name in outputs]

            return run

    return OnDevice


def test_state_stays_on_the_device_and_only_results_come_back():
    fed = []
    stream = steady(session(SUMMING, on_device(fed)).stream(), {"x": floats(1)})
    assert stream.run({"x": floats(1)})["y"].tolist() == [-5]
    assert fed == [np.ndarray] + [Resident] * 4


def test_state_on_a_device_is_read_as_a_copy():
    stream = steady(session(SUMMING, on_device([])).stream(), {"x": floats(1)})
    stream.state["h"][0] = 100
    assert stream.state["h"].tolist() == [4]


def test_a_state_that_comes_from_an_optional_output_is_carried():
    text = """g(float[1] x, float[1] state) => (float[1] y, optional(float[1]) new_state) {
        y = Add(x, state)
        new_state = Optional(y)
    }"""
    stream = session(text).stream()
    assert [stream.run({"x": floats(1)})["y"].item() for _ in range(4)] == [1, 2, 3, 4]
