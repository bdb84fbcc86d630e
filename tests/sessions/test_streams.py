import threading

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose

from onnxbind import Cancelled, ExecutionError, Session, ValidationError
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


def test_state_is_read_assigned_and_reset():
    stream = session(SUMMING).stream()
    for _ in range(5):
        stream.run({"x": ONE})
    saved = dict(stream.state)
    stream.state["state"] = [[100, 100]]
    assert stream.run({"x": ONE})["y"].tolist() == [[-101, -102]]
    stream.state = saved
    assert stream.run({"x": ONE})["y"].tolist() == [[-6, -12]]
    stream.reset()
    assert stream.run({"x": np.ones((3, 2))})["y"].tolist() == [[-1, -1]] * 3
    with pytest.raises(ValidationError, match="state"):
        stream.state["state"] = [1, 2, 3]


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


def test_another_batch_size_is_not_broadcast_against_the_state():
    stream = session(SUMMING).stream()
    stream.run({"x": ONE})
    with pytest.raises(ValidationError, match="reset the stream"):
        stream.run({"x": np.ones((3, 2))})


@pytest.mark.parametrize(
    ("taken", "given"),
    [
        ("h0", "hn"),
        ("state", "stateN"),
        ("initial_h", "final_h"),
        ("cache_in", "cache_out"),
        ("past_0", "present_0"),
    ],
)
def test_pairs_are_found_by_name(taken, given):
    text = SUMMING.replace("new_state", given).replace(" state", f" {taken}").replace("(state", f"({taken}")
    assert session(text).stream().pairs == {given: taken}


def test_unknown_names_list_the_candidates_and_can_be_given():
    unnamed = session(SUMMING.replace("new_state", "b").replace("state", "a"))
    with pytest.raises(ValidationError, match="these fit: .*'b': 'a'"):
        unnamed.stream()
    assert unnamed.stream(state={"b": "a"}).run({"x": ONE})["y"].tolist() == [[-1, -2]]
    with pytest.raises(ValidationError, match="maps outputs to inputs"):
        unnamed.stream(state={"a": "b"})


def test_a_recurrent_layer_is_found_by_its_operator_and_takes_time_first():
    text = """(float[?,?,3] x, float[1,?,4] a, float[1,?,4] b)
        => (float[?,1,?,4] y, float[1,?,4] p, float[1,?,4] q)
        { y, p, q = LSTM<hidden_size=4>(x, w, r, "", "", a, b) }"""
    lstm = Session(model_of(text, w=normal(1, 16, 3), r=normal(1, 16, 4)))
    x, zeros = normal(6, 2, 3), np.zeros((1, 2, 4), np.float32)
    stream = lstm.stream()
    pieces = [stream.run({"x": piece})["y"] for piece in np.split(x, [1, 2, 3, 4])]
    assert stream.pairs == {"p": "a", "q": "b"}
    assert_allclose(np.concatenate(pieces), lstm.run([x, zeros, zeros])["y"], atol=1e-6)


@pytest.mark.filterwarnings("error", "ignore:attention_mask")  # One of them gives two lengths one name.
@pytest.mark.parametrize("name", ["torch_dynamo_kv_cache", "torchscript_kv_reused_symbol"])
def test_a_growing_cache_gives_what_a_loop_by_hand_gives(name):
    path = EXPORTED_MODELS / name / "model.onnx"
    stream, peer = Session(path).stream(), onnxruntime.InferenceSession(path)
    key = value = np.zeros((2, 2, 0, 4), np.float32)
    for length in range(1, 5):
        feeds = {"input_ids": np.int64([[length], [7]]), "attention_mask": np.ones((2, length), np.int64)}
        cache = {"past_key_values.0.key": key, "past_key_values.0.value": value}
        logits, key, value = peer.run(None, feeds | cache)
        assert_allclose(stream.run(feeds)["logits"], logits, atol=1e-6)


@pytest.mark.parametrize("name", ["llama_kv_ts", "llama_genai_fp32"])
def test_decoding_token_by_token_gives_the_logits_of_the_whole_text(name):
    decoder, ids = Session(path_of(name)), np.int64([[3, 1, 4, 1, 5, 9, 2]])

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
