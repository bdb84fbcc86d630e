"""A stream's state after an interruption, a close, a restore and a journey."""

import copy
import itertools
import pickle
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnxbind import ExecutionError, ValidationError
from onnxbind.editing import edit
from tests.sessions.models import floats, model, session

SUMMING = "g(float[n] x, float[n] h) => (float[n] y, float[n] hn) { hn = Add(x, h) y = Neg(hn) }"
ONE = {"x": floats(1)}


def after(calls, opened=None, feeds=ONE):
    stream = (opened or session(SUMMING)).stream()
    for _ in range(calls):
        stream.run(feeds)
    return stream


def is_interrupted(place, work):
    """Do `work`, with a Ctrl-C at one of the places where a stream's own code calls or is returned to."""
    places = itertools.count()

    def watch(frame, event, argument):
        caller = frame if event == "c_return" else frame.f_back
        is_ours = "_stream" in caller.f_code.co_filename and "test_" not in caller.f_code.co_filename
        if (
            event != "c_call"
            and is_ours
            and not frame.f_code.co_name.startswith("<")
            and next(places) == place
        ):
            raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("timeout", [None, 60])
@pytest.mark.parametrize("calls", [0, 1, 4], ids=["first", "binding", "steady"])
def test_a_call_that_is_interrupted_anywhere_can_be_made_again(calls, timeout):
    opened = session(SUMMING.replace("[n]", "[1]"))
    with ThreadPoolExecutor(1) as elsewhere:
        for place in itertools.count():
            stream = after(calls, opened)
            if not is_interrupted(place, lambda: stream.run(ONE, timeout=timeout)):  # noqa: B023
                break
            assert elsewhere.submit(stream.run, ONE, timeout=5).result()["y"].tolist() == [-calls - 1]
    assert place > 5


def test_an_interrupted_reordering_moves_no_row():
    text = """g(float[b] x, float[b] h, float[b] c) => (float[b] hn, float[b] cn)
        { hn = Add(x, h) cn = Add(x, c) }"""
    opened = session(text)
    for place in itertools.count():
        stream = after(1, opened, {"x": floats(1, 2)})
        if not is_interrupted(place, lambda: stream.reorder([1, 0])):  # noqa: B023
            break
        assert [value.tolist() for value in stream.state.values()] == [[1, 2], [1, 2]]
    assert place > 5


@pytest.mark.parametrize("calls", [1, 2, 5])
def test_the_state_outlives_the_session(calls):
    with session(SUMMING) as opened:
        stream = after(calls, opened)
    with pytest.raises(ExecutionError, match="the session is closed"):
        stream.run(ONE)
    assert stream.state["h"].tolist() == [calls]


def test_a_closed_session_makes_no_first_state():
    with session(SUMMING.replace("[n]", "[1]")) as opened:
        stream = opened.stream()
    with pytest.raises(ExecutionError, match="the session is closed"):
        stream.state["h"]


def test_a_closed_stream_shows_no_state_until_it_is_reset():
    stream = after(3)
    stream.close()
    for use in (lambda: stream.state, stream.fork, lambda: stream.run(ONE), lambda: stream.reorder([0])):
        with pytest.raises(ExecutionError, match="the stream is closed"):
            use()
    stream.reset()
    assert stream.run(ONE)["y"].tolist() == [-1]


@pytest.mark.parametrize("calls", [1, 4, 5])
def test_a_state_that_was_read_stays_that_of_its_moment(calls):
    stream = after(calls)
    saved = stream.state
    assert stream.state["h"].tolist() == [calls]
    for _ in range(5):
        stream.run(ONE)
    stream.state = saved
    assert stream.run(ONE)["y"].tolist() == [-calls - 1]


def test_a_state_shows_what_is_assigned_through_it():
    state = after(1).state
    state["h"] = [7]
    assert state["h"].tolist() == [7]


@pytest.mark.parametrize("calls", [1, 4])
def test_reading_the_state_is_one_copy(calls):
    sides = "(float[1] x, float[100000] h, float[100000] c) => (float[100000] hn, float[100000] cn)"
    stream = after(calls, session(f"g{sides} {{ hn = Add(x, h) cn = Add(x, c) }}"))
    tracemalloc.start()
    read = stream.state["h"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert read[0] == calls
    assert peak < 1.1 * read.nbytes


@pytest.mark.parametrize("calls", [0, 1, 4])
def test_a_state_pickles_as_a_dict(calls):
    shipped = pickle.loads(pickle.dumps(after(calls).state))
    assert type(shipped) is dict
    other = after(2)
    other.state = shipped
    assert other.run(ONE)["y"].tolist() == [-calls - 1]


@pytest.mark.parametrize("calls", [0, 4])
@pytest.mark.parametrize("travel", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_of_a_stream_goes_its_own_way(travel, calls):
    stream = after(calls)
    twin = travel(stream)
    for _ in range(3):
        stream.run({"x": floats(10)})
    assert twin.run(ONE)["y"].tolist() == [-calls - 1]


@pytest.mark.parametrize(("kept", "fed"), [(1, 3), (3, 1), (2, 3)])
@pytest.mark.parametrize(
    ("dims", "nodes"),
    [
        ("rows,2", "hn = Neg(h)"),
        ("?,2", "hn = Add(x, h)"),
        ("?,2", "a = MatMul(x, w) b = Gemm(h, w) c = Add(a, b) hn = Tanh(c)"),
    ],
)
def test_a_restored_state_with_other_rows_than_the_call_is_refused(dims, nodes, kept, fed):
    sides = f"(float[{dims}] x, float[{dims}] h) => (float[{dims}] hn)"
    stream = session(f"g{sides} <float[2,2] w = {{1, 0, 0, 1}}> {{ {nodes} }}").stream()
    stream.state = {"h": np.ones((kept, 2))}
    with pytest.raises(ValidationError, match=f"{kept}.*, got {fed}; reset the stream"):
        stream.run({"x": np.ones((fed, 2))})
    stream.run({"x": np.ones((kept, 2))})


HIDDEN = """g(float[?,2] x, float[?,2] h) => (float[?,2] hn) <int64[2] same = {-1, 2}> {
    shaped = Reshape(h, same)
    hn = Add(x, shaped)
}"""


def test_a_broadcast_that_the_graph_hides_is_seen_in_the_result():
    stream = session(HIDDEN).stream()
    stream.state = {"h": [[1, 1]]}
    with pytest.raises(ValidationError, match="h: .* got 1, which became 3"):
        stream.run({"x": np.ones((3, 2))})
    assert stream.state["h"].tolist() == [[1, 1]]


def test_rows_that_the_graph_hides_are_held_to_the_first_call():
    stream = after(1, session(HIDDEN), {"x": np.ones((3, 2))})
    with pytest.raises(ValidationError, match="x: expected the state's 3 rows, got 1"):
        stream.run({"x": np.ones((1, 2))})


def test_a_session_that_ignores_dimensions_broadcasts_a_restored_state():
    stream = session(HIDDEN, dims="ignore").stream()
    stream.state = {"h": [[1, 1]]}
    stream.run({"x": np.ones((3, 2))})
    assert stream.state["h"].tolist() == [[2, 2]] * 3


CACHES = """g(float[?,1] x, float[b,past] past_k, float[b,past] past_v)
    => (float[b,total] present_k, float[b,total] present_v) {
    present_k = Concat<axis = 1>(past_k, x)
    present_v = Concat<axis = 1>(past_v, x)
}"""


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (
            {"past_k": [[1, 2]], "past_v": [[1]]},
            r"past_v: expected a size of 2 on axis 1 \(past\), as past_k has",
        ),
        ({"past_k": [[1, 2]]}, "past_v: expected a size of 2 on axis 1 .* got 0"),
        ({"past_k": [[1]], "past_v": [[1], [2]]}, r"past_v: expected a size of 1 on axis 0 \(b\)"),
    ],
)
def test_a_restored_state_whose_parts_disagree_is_refused(state, message):
    stream = session(CACHES).stream()
    stream.state.update(state)
    with pytest.raises(ValidationError, match=message):
        stream.run({"x": [[1]]})


def test_a_state_is_a_mapping():
    with pytest.raises(ValidationError, match="state: expected a mapping of inputs to values, got None"):
        after(0).state = None


def test_a_cache_grows_to_the_end_of_its_stated_range_and_no_further():
    stream = after(4, session(edit(model(CACHES), ranges={"past": (0, 3)}, verify=False)), {"x": floats([1])})
    with pytest.raises(ValidationError, match="a size of 0 to 3 for past, got 4"):
        stream.run({"x": floats([1])})
    assert stream.state["past_k"].shape == (1, 4)


def test_the_stated_range_of_a_states_values_holds_at_every_step():
    stream = after(6, session(edit(model(SUMMING), ranges={"h": (0, 5)}, verify=False)))
    with pytest.raises(ValidationError, match="expected values of 0 to 5"):
        stream.run(ONE)
    with pytest.raises(ValidationError, match="expected values of 0 to 5"):
        stream.state = {"h": [9]}


def test_a_reader_in_another_thread_sees_only_whole_states():
    text = """g(float[1] x, float[999] h, float[999] c) => (float[999] hn, float[999] cn)
        { hn = Add(x, h) cn = Add(x, c) }"""
    stream = after(1, session(text))
    runner = threading.Thread(target=lambda: [stream.run(ONE) for _ in range(300)])
    runner.start()
    while runner.is_alive():
        state = stream.state
        assert state["h"].tolist() == state["c"].tolist()
    assert stream.state["h"][0] == 301


@pytest.mark.parametrize("short", ["h", "c"])
def test_each_part_of_a_restored_state_is_held_to_the_call(short):
    text = """g(float[?] x, float[?] h, float[?] c) => (float[?] hn, float[?] cn)
        { hn = Add(x, h) cn = Add(x, c) }"""
    stream = session(text).stream()
    stream.state = {"h": [1], "c": [1]} | {"h" if short == "c" else "c": [1, 2]}
    with pytest.raises(ValidationError, match="x: expected the state's 2 rows, got 1"):
        stream.run(ONE)


def test_a_restored_window_may_be_shorter_than_a_cache_that_shares_its_name():
    text = """g(float[1,1] x, float[1,past] past_k, float[1,past] past_v)
        => (float[1,?] y, float[1,?] present_k, float[1,?] present_v)
        <int64[1] last = {-1}, int64[1] end = {999999}> {
        present_k = Concat<axis = 1>(past_k, x)
        seen = Concat<axis = 1>(past_v, x)
        y = MatMul(x, seen)
        present_v = Slice(seen, last, end, last)
    }"""
    stream = after(3, session(text), {"x": [[2]]})
    stream.state = dict(stream.state)
    assert stream.run({"x": [[3]]})["y"].tolist() == [[6, 9]]
