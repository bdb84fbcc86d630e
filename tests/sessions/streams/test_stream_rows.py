"""Constants, and reordering the rows of a stream."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

from onnxbind import Session, ValidationError
from tests.sessions.models import floats, on_both, session
from tests.training.models import model_of, normal
from tests.training.tuning.exports import path_of

SUMMING = "g(float[R,1] x, float[R,1] h) => (float[R,1] y, float[R,1] hn) { hn = Add(x, h) y = Neg(hn) }"
THREE = floats([1], [2], [3])


def summed(rows="b", calls=1, backend=None, **options):
    stream = session(SUMMING.replace("R", rows), backend).stream(**options)
    for _ in range(calls):
        stream.run({"x": THREE / np.float32(calls)})
    return stream


@on_both
@pytest.mark.parametrize("calls", [1, 4])
@pytest.mark.parametrize("rows", ["b", "?"])
@pytest.mark.parametrize("order", [[2, 0, 0, 1], (1,), np.uint8([1, 2, 0]), range(3)])
def test_each_row_continues_the_one_that_is_listed_for_it(backend, calls, rows, order):
    stream = summed(rows, calls, backend)
    twin = stream.fork()
    stream.reorder(order)
    y = stream.run({"x": np.full((len(order), 1), 10, np.float32)})["y"]
    assert y.ravel().tolist() == [-11 - int(row) for row in order]
    assert twin.state["h"].tolist() == THREE.tolist()


def test_reorderings_in_a_row_add_up():
    stream = summed()
    for order in ([2, 0, 0], [0, 2, 1], [1, 0, 1]):
        stream.reorder(order)
    assert stream.state["h"].ravel().tolist() == [1, 3, 1]


def test_rows_that_were_copies_are_none_after_a_call():
    stream = summed()
    stream.reorder([0, 0, 0])
    read = stream.state  # It keeps the earlier array alive.
    stream.run({"x": THREE})
    stream.reorder([2, 1, 0])
    assert stream.state["h"].ravel().tolist() == [4, 3, 2]
    assert read["h"].ravel().tolist() == [1, 1, 1]


def test_the_earlier_batch_size_is_refused_after_a_reordering():
    stream = summed("?")
    stream.reorder([0])
    with pytest.raises(ValidationError, match="x: expected the state's 1 rows, got 3"):
        stream.run({"x": THREE})


@pytest.mark.parametrize(
    "order", [[], np.int64([]), [-1], [0.0], [True], [[0]], [[0], [0, 1]], 1, None, "0", [3], [0, 2**70]]
)
def test_a_bad_order_is_refused_and_changes_nothing(order):
    stream = summed()
    with pytest.raises(ValidationError, match="order: expected (a list of rows|rows from 0 to 2, got 3)"):
        stream.reorder(order)
    assert stream.state["h"].tolist() == THREE.tolist()


def test_a_batch_of_a_declared_size_is_reordered_and_keeps_that_size():
    stream = summed("3")
    stream.reorder([2, 2, 0])
    with pytest.raises(ValidationError, match="order: expected 3 rows, which h declares, got 2"):
        stream.reorder([0, 1])
    assert stream.state["h"].ravel().tolist() == [3, 3, 1]


def test_a_model_of_one_row_keeps_that_row():
    text = """g(float[?,1,1] x, float[1,1,1] h) => (float[1,1,1] hn) <float[1,1,1] w = {1}>
        { "", hn = RNN<hidden_size = 1>(x, w, w, "", "", h) }"""
    stream = session(text).stream()
    stream.run({"x": [[[1]]]})
    stream.reorder([0])
    with pytest.raises(ValidationError, match="order: expected 1 rows, which h declares, got 2"):
        stream.reorder([0, 0])


def test_a_constant_of_one_declared_row_is_left_as_it_is():
    text = """g(float[?,?,1] x, float[1,1,1] c, float[1,?,1] h) => (float[1,?,1] hn) <float[1,1,1] w = {1}>
        { shifted = Add(x, c) "", hn = RNN<hidden_size = 1>(shifted, w, w, "", "", h) }"""
    stream = session(text).stream(constant={"c": [[[1]]]})
    stream.run({"x": [[[0], [1]]]})
    stream.reorder([1, 1, 0])
    assert_allclose(stream.state["h"].ravel(), np.tanh([2, 2, 1]), rtol=1e-5)


def test_before_the_first_call_all_rows_are_alike():
    stream = summed(calls=0)
    stream.reorder([0, 0])
    assert stream.run({"x": THREE})["y"].ravel().tolist() == [-1, -2, -3]


@pytest.mark.parametrize("dims", ["2,?,2", "2,2,2", "batch,?,2"])
def test_an_lstm_has_its_rows_on_its_second_axis(dims):
    text = f"""(float[?,?,3] x, float[{dims}] a, float[{dims}] b)
        => (float[] y, float[{dims}] p, float[{dims}] q)
        {{ y, p, q = LSTM<hidden_size = 2, direction = "bidirectional">(x, w, r, "", "", a, b) }}"""
    lstm = Session(model_of(text, w=normal(2, 8, 3), r=normal(2, 8, 2)), dims="ignore")
    x = normal(4, 2, 3)
    _, p, q = lstm.run([x, *np.zeros((2, 2, 2, 2))]).values()
    stream = lstm.stream()
    stream.state = {"a": p, "b": q}
    stream.reorder([1, 1])
    assert_allclose(stream.run({"x": x})["y"], lstm.run([x, p[:, [1, 1]], q[:, [1, 1]]])["y"])


@pytest.mark.parametrize("name", ["llama_kv_ts", "llama_genai_fp32"])
def test_the_beams_of_a_decoder_give_the_logits_of_their_whole_texts(name):
    decoder = Session(path_of(name))

    def logits(stream, texts, start):
        feeds = {"input_ids": texts[:, start:], "attention_mask": np.ones_like(texts)}
        if "position_ids" in decoder.signature.inputs:
            feeds["position_ids"] = np.indices(texts.shape)[1, :, start:]
        return stream.run(feeds)["logits"][:, -1]

    stream = decoder.stream()
    texts = np.int64([[3, 1, 4]])
    logits(stream, texts, 0)
    for order in ([0, 0, 0], [2, 0, 0], [1, 2]):
        stream.reorder(order)
        texts = np.column_stack([texts[order], np.arange(len(order)) + 5])
        assert_allclose(logits(stream, texts, -1), logits(decoder.stream(), texts, 0), atol=1e-4)


def beside(declared, value, rows="b", rows_of=None):
    """A stream of three rows, with a second state `c` that the graph tells nothing about."""
    text = f"""g(float[{rows},1] x, float[{rows},1] h, {declared} c) => (float[{rows},1] hn, {declared} cn) {{
        hn = Add(x, h)
        cn = Identity(c)
    }}"""
    stream = session(text).stream(rows=rows_of)
    stream.state = {"h": THREE, "c": value}
    return stream


@pytest.mark.parametrize(
    ("declared", "rows", "value", "expected"),
    [
        ("float[3]", "b", [1, 2, 3], [1, 2, 3]),
        ("float", "b", 7, 7),
        ("float[?]", "b", [1, 2], [1, 2]),
        ("float[2]", "3", [1, 2], [1, 2]),
        ("float[1,b]", "b", [[1, 2, 3]], [[3, 2, 1]]),
        ("float[1,batch_size]", "b", [[1, 2, 3]], [[3, 2, 1]]),
    ],
)
def test_only_a_state_that_has_rows_is_reordered(declared, rows, value, expected):
    stream = beside(declared, value, rows)
    stream.reorder([2, 1, 0])
    assert stream.state["c"].tolist() == expected
    assert stream.state["h"].ravel().tolist() == [3, 2, 1]


@pytest.mark.parametrize(("declared", "rows"), [("float[?,?]", "b"), ("float[3,3]", "3"), ("float[]", "b")])
def test_an_axis_that_may_hold_the_rows_is_asked_for(declared, rows):
    square = np.arange(9).reshape(3, 3)
    stream = beside(declared, square, rows)
    with pytest.raises(ValidationError, match=r"c: .* give session.stream\(rows={'c': AXIS}\)"):
        stream.reorder([2, 1, 0])
    assert stream.state["h"].tolist() == THREE.tolist()
    for axis, expected in [(0, square[::-1]), (1, square[:, ::-1]), (None, square)]:
        stream = beside(declared, square, rows, rows_of={"c": axis})
        stream.reorder([2, 1, 0])
        assert stream.state["c"].tolist() == expected.tolist()


@pytest.mark.parametrize("dims", ["rows,n", "2,2"])
def test_a_state_is_not_reordered_on_a_guess(dims):
    node = "Add(x, h)" if "n" in dims else "Neg(h)"
    stream = session(f"g(float[{dims}] x, float[{dims}] h) => (float[{dims}] hn) {{ hn = {node} }}").stream()
    stream.run({"x": np.eye(2)})
    with pytest.raises(ValidationError, match="h: expected a known axis of rows"):
        stream.reorder([3, 0])


def test_states_with_other_numbers_of_rows_are_refused():
    with pytest.raises(ValidationError, match="c: expected 3 rows on axis 0, as h has, got 2"):
        beside("float[b]", [1, 2]).reorder([0])


def test_the_tensors_of_a_sequence_are_reordered_on_a_stated_axis():
    items = [floats(1, 2, 3), floats(4, 5, 6)]
    with pytest.raises(ValidationError, match="c: expected a known axis"):
        beside("seq(float[?])", items).reorder([2, 0])
    with pytest.raises(ValidationError, match=r"c: expected rows on axis 1, got the shape \[3\]"):
        beside("seq(float[?])", items, rows_of={"c": 1}).reorder([2, 0])
    stream = beside("seq(float[?])", items, rows_of={"c": 0})
    stream.reorder([2, 0])
    assert [item.tolist() for item in stream.state["c"]] == [[3, 1], [6, 4]]


def test_an_absent_optional_stays_absent():
    stream = beside("optional(float[?])", None, rows_of={"c": 0})
    stream.reorder([2, 0])
    assert stream.state["c"] is None


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([0], "rows: expected a mapping"),
        ({"x": 0}, "x: expected one of the state's inputs or the constants"),
        *(({"h": axis}, r"rows\['h'\]: expected None or one of its axes") for axis in (2, -1, True, "0")),
    ],
)
def test_bad_row_axes_are_refused(rows, message):
    with pytest.raises(ValidationError, match=message):
        session(SUMMING.replace("R", "b")).stream(rows=rows)


SCALING = """g(float[R,1] x, float[R,W] c, float gain, float[R,1] h) => (float[R,W] y, float[R,1] hn) {
    hn = Add(x, h)
    scaled = Mul(c, gain)
    y = Mul(hn, scaled)
}"""


def scaling(c, rows="b", backend=None):
    return session(SCALING.replace("R", rows).replace("W", "?"), backend).stream(constant={"c": c, "gain": 2})


@on_both
def test_a_constant_is_fed_at_every_step_as_it_was_given(backend):
    given = THREE.copy()
    stream = scaling(given, backend=backend)
    given[:] = 0
    for calls in range(1, 7):
        feeds = [np.ones((3, 1))] if calls == 5 else {"x": np.ones((3, 1), np.float32)}
        assert stream.run(feeds)["y"].tolist() == (2 * calls * THREE).tolist()
    assert list(stream.state) == ["h"]
    with pytest.raises(KeyError):
        stream.state["c"]


@pytest.mark.parametrize("rows", ["b", "?"])
def test_a_constant_follows_its_rows_until_a_reset(rows):
    stream = scaling(THREE, rows)
    stream.run({"x": THREE})
    stream.reorder([2, 0])
    stream.state = stream.state
    for each in (stream.fork(), pickle.loads(pickle.dumps(stream)), stream):
        assert each.run({"x": floats([0], [0])})["y"].tolist() == [[18], [2]]
        each.reset()
        assert each.run({"x": np.ones((3, 1))})["y"].tolist() == [[2], [4], [6]]


def test_a_constant_goes_back_with_an_earlier_state_of_its_own_stream():
    stream = scaling(THREE)
    stream.run({"x": THREE})
    saved = stream.state
    stream.reorder([2, 0])
    other = scaling(10 * THREE)
    stream.state = other.state = saved
    assert stream.run({"x": 0 * THREE})["y"].tolist() == [[2], [8], [18]]
    assert other.run({"x": 0 * THREE})["y"].tolist() == [[20], [80], [180]]


@pytest.mark.parametrize(
    "save", [lambda state: state, copy.deepcopy, lambda state: pickle.loads(pickle.dumps(state))]
)
@pytest.mark.parametrize(
    "restore",
    [lambda stream, state: setattr(stream, "state", state), lambda stream, state: stream.state.update(state)],
)
def test_the_rows_of_a_constant_travel_with_a_saved_state(save, restore):
    stream = scaling(THREE)
    stream.run({"x": THREE})
    before = save(stream.state)
    stream.reorder([2, 1, 0])
    other = scaling(THREE)
    restore(other, save(stream.state))
    restore(stream, before)
    assert stream.run({"x": 0 * THREE})["y"].tolist() == [[2], [8], [18]]
    assert other.run({"x": 0 * THREE})["y"].tolist() == [[18], [8], [2]]


def delayed(dims, **options):
    text = "g(float[D,1] x, float[D,1] h) => (float[D,1] y, float[D,1] hn) { y = Add(x, h) hn = Identity(x) }"
    stream = session(text.replace("D", dims)).stream(**options)
    stream.run({"x": [[[1], [2]], [[3], [4]]]})
    return stream


@pytest.mark.parametrize("dims", ["seq,2", "?,?", "s77,s27", "2,2"])
def test_rows_that_could_be_first_or_second_are_asked_for(dims):
    with pytest.raises(ValidationError, match="a known axis of rows"):
        delayed(dims).reorder([1, 0])
    stream = delayed(dims, rows={"h": 1})
    stream.reorder([1, 0])
    assert stream.state["h"].ravel().tolist() == [2, 1, 4, 3]


@pytest.mark.parametrize("dims", ["b,?", "?,2", "?,frames"])
def test_rows_are_first_where_the_second_axis_is_no_batch(dims):
    stream = delayed(dims)
    stream.reorder([1, 0])
    assert stream.state["h"].ravel().tolist() == [3, 4, 1, 2]


def test_a_batch_on_a_feeds_second_axis_keeps_its_size():
    stream = session("""g(float[?,?,1] x, float[?,1] h) => (float[?,1] hn) <int64[1] first = {0}> {
        total = ReduceSum<keepdims = 0>(x, first) hn = Add(total, h)
    }""").stream()
    stream.run({"x": np.ones((1, 3, 1))})
    with pytest.raises(ValidationError, match="the state's 3 rows, got 1"):
        stream.run({"x": np.ones((1, 1, 1))})


def test_a_state_from_before_the_first_call_takes_any_batch():
    stream = summed(calls=0)
    first = stream.state
    stream.run({"x": THREE})
    stream.state = first
    assert stream.run({"x": THREE})["y"].tolist() == (-THREE).tolist()


def test_a_constant_is_reordered_before_the_first_call():
    stream = scaling(THREE)
    stream.reorder([2, 2])
    assert stream.run({"x": floats([1], [2])})["y"].tolist() == [[6], [12]]


@pytest.mark.filterwarnings("error")
def test_a_constant_of_one_row_serves_every_row():
    text = """g(float[b,1] x, float[b,1] c, float[b,1] h) => (float[b,1] y, float[b,1] hn)
        { y = Neg(c) hn = Add(x, h) }"""
    stream = session(text).stream(constant={"c": [[5]]})
    assert stream.run({"x": THREE})["y"].tolist() == [[-5]] * 3
    saved = stream.state
    stream.reorder([2, 0])
    assert stream.run({"x": THREE[:2]})["y"].tolist() == [[-5]] * 2
    stream.state = saved
    stream.reorder([2, 0, 1, 1])
    stream.state = saved
    assert stream.run({"x": THREE})["y"].tolist() == [[-5]] * 3


def test_a_constant_with_other_rows_than_the_call_is_refused():
    with pytest.raises(ValidationError, match="x: expected the state's 3 rows, got 1.*give c that size"):
        scaling(THREE).run({"x": [[1]]})


def test_a_constant_may_share_the_name_of_a_length_that_changes():
    text = "g(float[1,n] x, float[1,n] c, float h) => (float[1,n] y, float hn) { y = Neg(x) hn = Neg(h) }"
    stream = session(text).stream(constant={"c": [[1, 2]]})
    stream.run({"x": [[1, 2]]})
    assert stream.run({"x": [[3]]})["y"].tolist() == [[-3]]


def test_a_constant_that_may_have_rows_is_asked_about_before_the_first_call():
    text = "g(float[?] x, float[?] c, float[1] h) => (float[?] y, float[1] hn) { y = Neg(c) hn = Neg(h) }"
    with pytest.raises(ValidationError, match="c: expected a known axis"):
        session(text).stream(constant={"c": [1, 2]}).reorder([1, 0])


@pytest.mark.parametrize("first", [[0], [0, 0, 0]], ids=["one row", "copies"])
def test_rows_that_are_copies_of_one_another_are_not_copied_again(first):
    stream = scaling(np.ones((len(first), 100_000), np.float32))
    stream.run({"x": np.ones((len(first), 1))})
    stream.reorder([0, 0, 0])
    stream.run({"x": THREE})
    tracemalloc.start()
    stream.reorder([2, 0, 1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000
    assert stream.state["h"].ravel().tolist() == [4, 2, 3]


def test_a_constant_may_override_an_initializer():
    text = "g(float[1] x, float[1] a, float[1] h) => (float[1] hn) <float[1] a = {1}> { hn = Sum(x, a, h) }"
    stream = session(text).stream(constant={"a": [10]})
    stream.run({"x": [1]})
    assert stream.state["h"].tolist() == [11]


@pytest.mark.parametrize(
    ("constant", "message"),
    [
        ([1], "constant: expected a mapping"),
        ({"h": THREE}, "h: expected one of the inputs that are no state"),
        ({"c": [1]}, r"c: expected float\[b,1\]"),
    ],
)
def test_a_bad_constant_is_refused(constant, message):
    with pytest.raises(ValidationError, match=message):
        session(SCALING.replace("R", "b").replace("W", "1")).stream(constant=constant)


def test_a_constant_cannot_be_fed():
    with pytest.raises(ValidationError, match="c: .* the stream feeds it as a constant"):
        scaling(THREE).run({"x": THREE, "c": THREE})
