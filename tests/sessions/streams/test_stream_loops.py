"""A stream gives what a loop by hand over a bare onnxruntime session gives, whatever is done to it."""

import functools

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from onnxbind import ValidationError
from tests.sessions.models import model, session

FIXED = """g(float[ROWS,?,2] x, float[ROWS,1,2] h, int64[1] count)
    => (float[ROWS,?,2] y, float[ROWS,1,2] hn, int64[1] new_count) <int64[1] one = {1}> {
    y = Add(x, h)
    sum = ReduceSum(x, one)
    hn = Sub(sum, h)
    new_count = Add(count, one)
}"""
GROWING = """g(float[ROWS,?,2] x, float[ROWS,?,2] past, int64[1] count)
    => (float[ROWS,?,2] y, float[ROWS,?,2] present, int64[1] new_count) <int64[1] one = {1}> {
    present = Concat<axis = 1>(past, x)
    y = CumSum(present, one)
    new_count = Add(count, one)
}"""
FIRST_LENGTH = {"h": 1, "past": 0}

# Repeats are common, as a stream changes its way of running once the shapes are steady.
RUNS = st.tuples(st.just("run"), st.integers(1, 3), st.integers(1, 4))
OTHERS = st.tuples(st.sampled_from(["reset", "fork", "restore", "other batch"]), st.just(1), st.just(1))
ACTIONS = st.lists(
    st.tuples(st.integers(0, 3), st.integers(1, 3), RUNS | RUNS | OTHERS), min_size=4, max_size=14
)


@functools.cache
def sessions(text):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return session(text), onnxruntime.InferenceSession(model(text).SerializeToString(), options)


class HandLoop:
    def __init__(self, peer, state=None):
        self.peer = peer
        self.name = peer.get_inputs()[1].name
        self.state = state

    def rows(self):
        return None if self.state is None else len(self.state[self.name])

    def run(self, x):
        if self.state is None:
            zeros = np.zeros((len(x), FIRST_LENGTH[self.name], 2), np.float32)
            self.state = {self.name: zeros, "count": np.int64([0])}
        y, carried, count = self.peer.run(None, {"x": x, **self.state})
        self.state = {self.name: carried, "count": count}
        return y


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", ["batch", "?"])
@pytest.mark.parametrize("text", [FIXED, GROWING], ids=["fixed", "growing"])
@given(actions=ACTIONS)
def test_a_stream_equals_a_loop_by_hand(text, rows, actions):
    ours, peer = sessions(text.replace("ROWS", rows))
    rng = np.random.default_rng(0)
    twins = [(ours.stream(), HandLoop(peer))]
    results = []

    def step(stream, loop, batch, length):
        x = rng.normal(size=(loop.rows() or batch, length, 2)).astype(np.float32)
        results.append((stream.run({"x": x})["y"], loop.run(x)))

    for which, batch, (action, length, repeats) in actions:
        stream, loop = twins[which % len(twins)]
        if action == "run":
            for _ in range(repeats):
                step(stream, loop, batch, length)
        elif action == "reset":
            stream.reset()
            loop.state = None
        elif action == "fork":
            twins.append((stream.fork(), HandLoop(peer, loop.state)))
        elif action == "restore" and loop.state is not None:
            saved = dict(stream.state)
            stream.reset()
            stream.state = saved
            step(stream, loop, batch, length)
        elif action == "other batch" and loop.state is not None:
            with pytest.raises(ValidationError, match="reset the stream"):
                stream.run({"x": np.ones((loop.rows() + batch, 1, 2), np.float32)})

    # Results are compared last, so that one which a later call overwrote is noticed.
    for actual, expected in results:
        assert_array_equal(actual, expected, strict=True)
    for stream, loop in twins:
        for name, expected in (loop.state or {}).items():
            assert_array_equal(stream.state[name], expected, strict=True)
