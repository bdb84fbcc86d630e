"""A stream's members, and streams of real models."""

import threading

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose

from onnxbind import Cancelled, ExecutionError, Session, SignatureWarning, ValidationError
from onnxbind.typeinfo import parse
from onnxbind.values import to_ort
from tests.paths import EXPORTED_MODELS
from tests.sessions.models import floats, model, on_both, session
from tests.training.models import model_of, normal
from tests.training.tuning.exports import path_of

SUMMING = """g(float[batch,2] x, float[batch,2] state) => (float[batch,2] y, float[batch,2] new_state) {
    new_state = Add(state, x)
    y = Neg(new_state)
}"""
ONE = floats([1, 2])


@pytest.mark.parametrize("backend", ["onnxruntime", "reference", "openvino", "tract"])
def test_state_is_carried_on_every_backend(backend):
    pytest.importorskip("onnx" if backend == "reference" else backend)
    stream = session(SUMMING, backend).stream()
    results = [stream.run({"x": ONE}) for _ in range(6)]
    assert [dict(each).keys() for each in results] == [{"y"}] * 6
    assert [each["y"].tolist() for each in results] == [[[-n, -2 * n]] for n in range(1, 7)]
    assert stream.state["state"].tolist() == [[6, 12]]


@on_both
@pytest.mark.parametrize("calls", [0, 1, 5])
def test_a_fork_is_independent(backend, calls):
    stream = session(SUMMING, backend).stream()
    for _ in range(calls):
        stream.run({"x": ONE})
    twin = stream.fork()
    for _ in range(4):
        twin.run({"x": 10 * ONE})
    assert stream.run({"x": ONE})["y"][0, 0] == -calls - 1
    assert twin.run({"x": ONE})["y"][0, 0] == -calls - 41


PAIRS = """g(float[1] x, float[1] h, float[1] c) => (float[1] y, float[1] hn, float[1] cn) {
    hn = Add(h, x)
    cn = Sub(c, x)
    y = Neg(x)
}"""


@pytest.fixture(params=[1, 5], ids=["fresh", "steady"])
def two_states(request):
    """A stream whose `h` is 5 and whose `c` is -5."""
    stream = session(PAIRS).stream()
    for _ in range(request.param):
        stream.run({"x": floats(5 / request.param)})
    return stream


def listed(state):
    return {name: value.tolist() for name, value in state.items()}


def test_the_state_is_a_mapping_by_input_name(two_states):
    assert listed(two_states.state) == {"h": [5], "c": [-5]}
    assert len(two_states.state) == 2
    assert "h" in two_states.state
    assert "hn" not in two_states.state
    with pytest.raises(KeyError, match="x"):
        two_states.state["x"]


def test_a_stream_and_its_state_print_their_names(two_states):
    assert repr(two_states) == "Stream(inputs=['x'], outputs=['y'])"
    assert repr(two_states.state) == "State(['h', 'c'])"


def test_reading_the_state_gives_a_copy(two_states):
    read = two_states.state["h"]
    read += 100
    two_states.run({"x": floats(1)})
    two_states.run({"x": floats(1)})
    assert two_states.state["h"].tolist() == [7]
    assert read.tolist() == [105]


def test_assigning_to_one_name_keeps_the_others(two_states):
    two_states.state["h"] = [100]
    two_states.run({"x": floats(1)})
    assert listed(two_states.state) == {"h": [101], "c": [-6]}


def test_several_names_are_assigned_at_once_or_not_at_all(two_states):
    two_states.state.update({"h": [1], "c": [2]})
    with pytest.raises(ValidationError, match="c: expected"):
        two_states.state.update({"h": [3], "c": [4, 4]})
    assert listed(two_states.state) == {"h": [1], "c": [2]}


def test_a_whole_state_that_lacks_a_name_is_refused(two_states):
    with pytest.raises(ValidationError, match="state: expected a value for 'c' too.*stream.state.update"):
        two_states.state = {"h": [100]}
    assert listed(two_states.state) == {"h": [5], "c": [-5]}


def test_one_streams_state_can_be_assigned_to_another(two_states):
    other = session(PAIRS).stream()
    other.state = two_states.state
    two_states.reset()
    assert listed(other.state) == {"h": [5], "c": [-5]}
    assert listed(two_states.state) == {"h": [0], "c": [0]}


def test_an_assigned_array_is_copied(two_states):
    given = floats(100)
    two_states.state["h"] = given
    given[:] = 0
    assert two_states.state["h"].tolist() == [100]


def test_the_runtimes_own_values_are_taken_as_feeds_and_as_state(two_states):
    two_states.state["h"] = to_ort(floats(100))
    two_states.run({"x": to_ort(floats(1))})
    assert two_states.state["h"].tolist() == [101]


def test_a_sequence_of_the_runtime_is_taken_as_state():
    text = "g(float[1] x, seq(float[1]) h) => (seq(float[1]) hn) { hn = SequenceInsert(h, x) }"
    stream = session(text).stream()
    stream.state["h"] = to_ort([floats(1)], parse("seq(float[1])"))
    stream.run({"x": floats(2)})
    assert [item.tolist() for item in stream.state["h"]] == [[1], [2]]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"hn": [1]}, "hn: expected one of the state's inputs"),
        ({"h": [1, 2]}, r"h: expected float\[1\]"),
        ({"h": ["one"]}, "h: expected float"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(two_states, state, message):
    with pytest.raises(ValidationError, match=message):
        two_states.state = state
    assert listed(two_states.state) == {"h": [5], "c": [-5]}


def test_a_strict_session_converts_neither_feeds_nor_state():
    stream = session(SUMMING, strict=True).stream()
    with pytest.raises(ValidationError, match="x: expected"):
        stream.run({"x": np.float64([[1, 2]])})
    with pytest.raises(ValidationError, match="state: expected"):
        stream.state["state"] = np.float64([[1, 2]])


def test_feeds_whose_sizes_disagree_get_a_sessions_warning_in_any_call():
    text = "g(float[n] x, float[n] z, float[1] h) => (float[?] y, float[1] hn) { y = Add(x, z) hn = Neg(h) }"
    stream = session(text).stream()
    stream.run({"x": floats(1), "z": floats(1)})
    with pytest.warns(SignatureWarning, match="n is 2, set by input 'x'"):
        stream.run({"x": floats(1, 2), "z": floats(1)})


def test_a_call_that_ends_in_time_gives_its_result(two_states):
    assert two_states.run({"x": floats(1)}, timeout=60, cancel=threading.Event())["y"].tolist() == [-1]


@pytest.mark.parametrize("calls", [1, 5])
def test_a_failed_call_leaves_the_state(calls):
    stream = session(
        """g(int64[1] at, float[1] h) => (float[1] y, float[1] new_h) <float[2] table = {1, 2}> {
            y = Gather(table, at) new_h = Add(h, y) }"""
    ).stream()
    for _ in range(calls):
        stream.run({"at": np.int64([0])})
    stopped = threading.Event()
    stopped.set()
    with pytest.raises(ExecutionError):
        stream.run({"at": np.int64([9])})
    with pytest.raises(Cancelled):
        stream.run({"at": np.int64([1])}, cancel=stopped)
    with pytest.raises(ValidationError):
        stream.run({"at": ["one"]})
    assert stream.state["h"].tolist() == [calls]


def test_a_recurrent_layer_is_found_by_its_operator_and_takes_time_first():
    text = """(float[?,?,3] x, float[1,?,4] a, float[1,?,4] b)
        => (float[?,1,?,4] y, float[1,?,4] p, float[1,?,4] q)
        { y, p, q = LSTM<hidden_size=4>(x, w, r, "", "", a, b) }"""
    lstm = Session(model_of(text, w=normal(1, 16, 3), r=normal(1, 16, 4)))
    x = normal(6, 2, 3)
    zeros = np.zeros((1, 2, 4), np.float32)
    stream = lstm.stream()
    pieces = [stream.run({"x": piece})["y"] for piece in np.split(x, [1, 2, 3, 4])]
    assert stream.pairs == {"p": "a", "q": "b"}
    assert_allclose(np.concatenate(pieces), lstm.run([x, zeros, zeros])["y"], atol=1e-6)


@pytest.mark.filterwarnings("error", "ignore:attention_mask")  # One of them gives two lengths one name.
@pytest.mark.parametrize("name", ["torch_dynamo_kv_cache", "torchscript_kv_reused_symbol"])
def test_a_growing_cache_gives_what_a_loop_by_hand_gives(name):
    path = EXPORTED_MODELS / name / "model.onnx"
    stream = Session(path).stream()
    peer = onnxruntime.InferenceSession(path)
    key = value = np.zeros((2, 2, 0, 4), np.float32)
    for length in range(1, 5):
        feeds = {"input_ids": np.int64([[length], [7]]), "attention_mask": np.ones((2, length), np.int64)}
        cache = {"past_key_values.0.key": key, "past_key_values.0.value": value}
        logits, key, value = peer.run(None, feeds | cache)
        assert_allclose(stream.run(feeds)["logits"], logits, atol=1e-6)


@pytest.mark.parametrize("name", ["llama_kv_ts", "llama_genai_fp32"])
def test_decoding_token_by_token_gives_the_logits_of_the_whole_text(name):
    decoder = Session(path_of(name))
    ids = np.int64([[3, 1, 4, 1, 5, 9, 2]])

    def logits(stream, start, stop):
        feeds = {"input_ids": ids[:, start:stop], "attention_mask": np.ones((1, stop), np.int64)}
        if "position_ids" in decoder.signature.inputs:
            feeds["position_ids"] = np.arange(start, stop)[None]
        return stream.run(feeds)["logits"]

    stream = decoder.stream()
    pieces = [logits(stream, 0, 3), *(logits(stream, at, at + 1) for at in range(3, 7))]
    assert_allclose(np.concatenate(pieces, axis=1), logits(decoder.stream(), 0, 7), atol=1e-4)
    assert {value.shape[2] for value in stream.state.values()} == {7}


def test_a_closed_session_ends_its_streams():
    with Session(model(SUMMING)) as summing:
        stream = summing.stream()
        for _ in range(5):
            stream.run({"x": ONE})
    with pytest.raises(ExecutionError, match="closed"):
        stream.run({"x": ONE})
    with pytest.raises(ExecutionError, match="closed"):
        stream.fork()
    with pytest.raises(ExecutionError, match="closed"):
        summing.stream()
