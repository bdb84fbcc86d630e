"""The state that a stream's first call makes, and the batch size that it fixes."""

import warnings

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from onnx import helper

from onnxbind import SignatureWarning, ValidationError
from onnxbind.sessions import StoredModel
from tests.sessions.models import built, floats, model, session


def first_state(declared, feeds, *, name="s", returned=None):
    """What the first call is fed as its state, by a model whose graph tells nothing about that state.

    `feeds` gives each other input's type and shape.
    """
    inputs = {fed: text for fed, (text, _) in feeds.items()} | {name: declared}
    nodes = [helper.make_node("Identity", [name], ["next"])]
    stream = session(built(nodes, inputs, {"next": returned or declared})).stream(state={"next": name})
    stream.run({fed: np.ones(shape, np.float32) for fed, (_, shape) in feeds.items()})
    return stream.state[name]


THREE_ROWS = {"x": ("float[?,5]", (3, 5))}


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ("float[2]", [0, 0]),
        ("int64", 0),
        ("bool[1]", [False]),
        ("string[2]", ["", ""]),
        ("float[?,2]", [[0, 0]] * 3),
    ],
)
def test_a_first_state_is_zeros(declared, expected):
    assert first_state(declared, THREE_ROWS).tolist() == expected


@pytest.mark.parametrize(
    ("declared", "feeds", "shape"),
    [
        ("float[rows,2]", {"x": ("float[5,rows]", (5, 3))}, (3, 2)),
        ('float[2,"2*rows"]', {"x": ("float[rows]", (3,))}, (2, 6)),
        ('float[2,"a*b"]', {"x": ('float["a*b"]', (3,))}, (2, 3)),
        ("float[?]", THREE_ROWS, (3,)),
        ("float[2,?,4]", THREE_ROWS, (2, 3, 4)),
        ("float[other,4]", THREE_ROWS, (3, 4)),
        ("float[?,4]", {"rate": ("float", ()), **THREE_ROWS}, (3, 4)),
        ("float[?,4]", {"x": ("float[]", (3, 5))}, (3, 4)),
        ("float[?,4]", {"x": ("float[time,batch_size]", (5, 3))}, (3, 4)),
        ("float[?,4]", {"x": ("float[T,N]", (5, 3))}, (3, 4)),
        ("float[?,4]", {"gain": ("float[7]", (7,)), "x": ("float[b,5]", (3, 5))}, (3, 4)),
    ],
)
def test_free_sizes_come_from_the_first_call(declared, feeds, shape):
    assert first_state(declared, feeds).shape == shape


@pytest.mark.parametrize(
    ("declared", "feeds", "cause"),
    [
        ("float[]", THREE_ROWS, "its rank is not declared"),
        ("float[2,width]", THREE_ROWS, r"nothing tells the size of axis 1 \(width\)"),
        ("float[?,?,4]", THREE_ROWS, r"nothing tells the size of axis 1 \(free\)"),
        ("float[layers,batch,4]", {"x": ("float[batch]", (3,))}, r"nothing tells the size of axis 0"),
        ("float[?,4]", {"x": ("float", ())}, r"nothing tells the size of axis 0"),
    ],
)
def test_a_size_that_nothing_tells_is_asked_for(declared, feeds, cause):
    with pytest.raises(ValidationError, match=rf"{cause}.*; assign stream.state\['s'\]"):
        first_state(declared, feeds)


def test_an_assigned_state_settles_what_nothing_tells():
    text = """g(float[1] x, float[2,width] h, float[2] c) => (float[2,width] hn, float[2] cn) {
        hn = Add(x, h)
        cn = Add(x, c)
    }"""
    stream = session(text).stream()
    stream.state["h"] = np.ones((2, 3))
    stream.run({"x": [1]})
    assert stream.state["h"].tolist() == [[2, 2, 2]] * 2
    assert stream.state["c"].tolist() == [1, 1]


def test_a_state_is_empty_along_an_axis_that_is_declared_to_grow():
    assert first_state("float[?,k,2]", THREE_ROWS, returned='float[?,"k + seq",2]').shape == (3, 0, 2)


@pytest.mark.parametrize(
    ("name", "declared", "returned", "axis"),
    [
        ("s", "float[?,past_sequence_length,2]", "float[?,?,2]", 1),
        ("s", "float[1,2,total_length]", "float[1,2,?]", 2),
        ("s", "float[1,past,2]", 'float[1,"Min(past + seq, 4)",2]', 1),
        ("past_key", "float[1,2,?,4]", "float[1,2,?,4]", 2),
    ],
)
def test_a_name_alone_does_not_show_that_a_state_grows(name, declared, returned, axis):
    with pytest.raises(ValidationError, match=f"neither that axis {axis} .* grows.*assign stream.state"):
        first_state(declared, THREE_ROWS, name=name, returned=returned)


@pytest.mark.parametrize(
    ("name", "declared", "returned", "shape"),
    [
        ("past_key", "float[?,2,6,4]", "float[?,2,6,4]", (3, 2, 6, 4)),
        ("past_h", "float[2,?,4]", "float[2,?,4]", (2, 3, 4)),
        ("s", "float[2,2,?,4]", "float[2,2,?,4]", (2, 2, 3, 4)),
        ("s", "float[k,2]", "float[k,2]", (3, 2)),
        ("s", "float[k,2]", "float[other,2]", (3, 2)),
        ("s", "float[k,2]", 'float["other + 0",2]', (3, 2)),
    ],
)
def test_a_state_that_does_not_grow_is_not_empty(name, declared, returned, shape):
    assert first_state(declared, THREE_ROWS, name=name, returned=returned).shape == shape


@pytest.mark.parametrize(("axis", "shape"), [(0, (6, 2, 5)), (1, (3, 4, 5)), (-1, (3, 2, 10))])
@pytest.mark.parametrize(
    "nodes",
    [
        "new_s = Concat<axis = AXIS>(s, x)",
        "same = Identity(s) cast = Cast<to = 1>(same) new_s = Concat<axis = AXIS>(x, cast)",
        "inner = Neg(x) new_s = Concat<axis = AXIS>(s, inner)",
    ],
)
def test_a_concat_shows_the_growing_axis_and_the_other_sizes(nodes, axis, shape):
    text = f"g(float[?,?,?] x, float[?,?,?] s) => (float[?,?,?] new_s) {{ {nodes} }}"
    stream = session(text.replace("AXIS", str(axis))).stream()
    stream.run({"x": np.ones((3, 2, 5))})
    stream.run({"x": np.ones((3, 2, 5))})
    assert stream.state["s"].shape == shape


def test_a_concat_along_a_fixed_axis_is_no_growth():
    text = """g(float[?,2] x, float[?,3] h) => (float[?,5] y, float[?,3] hn) {
        y = Concat<axis = 1>(x, h)
        hn = Neg(h)
    }"""
    assert session(text).stream().run({"x": np.ones((2, 2))})["y"].tolist() == [[1, 1, 0, 0, 0]] * 2


TWO_LAYERS = """g(float[1,n,?] x, float[1,?,WIDTH] past_0, float[1,?,WIDTH] past_1)
    => (float[1,?,?] present_0, float[1,?,?] present_1) {
    present_0 = Concat<axis = 1>(past_0, x)
    deeper = Sin(present_0)
    present_1 = Concat<axis = 1>(past_1, deeper)
}"""


def test_a_size_that_one_layer_shows_holds_for_all_that_share_its_name():
    stream = session(TWO_LAYERS.replace("WIDTH", "width")).stream()
    stream.run({"x": np.ones((1, 2, 5))})
    assert stream.state["past_1"].shape == (1, 2, 5)


def test_a_size_that_depends_on_other_state_is_asked_for():
    stream = session(TWO_LAYERS.replace("WIDTH", "?")).stream()
    with pytest.raises(ValidationError, match="past_1: .* nothing tells the size of axis 2"):
        stream.run({"x": np.ones((1, 2, 5))})


@pytest.fixture
def loaded(monkeypatch):
    """Each model that onnxruntime is asked to load."""
    models = []
    original = onnxruntime.InferenceSession.__init__

    def load(self, source, *arguments, **options):
        models.append(source)
        original(self, source, *arguments, **options)

    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", load)
    return models


@pytest.mark.parametrize(
    ("width", "partner", "loads"),
    [("?", "x", 1), ("5", "inner", 1), ("width", "inner", 1), ("?", "inner", 2)],
)
def test_a_part_of_the_model_is_run_only_for_a_size_that_nothing_else_tells(loaded, width, partner, loads):
    text = f"""g(float[1,{width}] x, float[?,?] past) => (float[?,?] present, float[?,?] y) {{
        inner = Sin(x)
        y = Neg(inner)
        present = Concat<axis = 0>(past, {partner})
    }}"""
    stream = session(text).stream()
    stream.run({"x": np.ones((1, 5))})
    assert stream.state["past"].shape == (1, 5)
    assert len(loaded) == loads


@pytest.mark.parametrize("declared", ["", "<float[] inner>"])
def test_a_size_is_found_behind_an_operator_that_onnx_does_not_know(declared):
    text = f"""g(float[1,5] x, float[?,?] past) => (float[?,?] present) {declared} {{
        inner = com.microsoft.Gelu(x)
        present = Concat<axis = 0>(past, inner)
    }}"""
    stream = session(text).stream()
    stream.run({"x": np.ones((1, 5))})
    assert stream.state["past"].shape == (1, 5)


def test_a_size_that_the_graph_records_needs_no_run():
    text = (
        TWO_LAYERS.replace("WIDTH", "?")
        .replace("[1,n,?]", "[1,n,5]")
        .replace("[1,?,?] present_0", "[1,?,5] present_0")
    )
    stream = session(text).stream()
    stream.run({"x": np.ones((1, 2, 5))})
    assert stream.state["past_1"].shape == (1, 2, 5)


@pytest.mark.parametrize(
    ("node", "width", "shape"),
    [
        ('MultiHeadAttention<num_heads = 2>(x, x, x, "", "", "", k, v)', 16, (3, 2, 1, 8)),
        (
            "GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(x, z, z, k, v, lens, total)",
            16,
            (3, 1, 1, 8),
        ),
        (
            'GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(x, "", "", k, v, lens, total)',
            64,
            (3, 2, 1, 8),
        ),
    ],
)
def test_an_attention_operator_shows_the_heads_and_their_size(node, width, shape):
    text = f"""g(float[?,1,?] x, float[?,1,8] z, float[?,?,?,?] k, float[?,?,?,?] v,
        int32[?] lens, int32 total)
        => (float[?,1,?] y, float[?,?,?,?] p, float[?,?,?,?] q) {{ y, p, q = com.microsoft.{node} }}"""
    stream = session(text).stream()
    stream.run({"x": np.ones((3, 1, width)), "z": np.ones((3, 1, 8)), "lens": [0] * 3, "total": 1})
    assert stream.state["k"].shape == shape


def test_onnxs_own_attention_shows_the_heads_and_their_size():
    text = """g(float[?,1,?] x, float[?,1,?] z, float[?,?,?,?] past_k, float[?,?,?,?] past_v)
        => (float[?,1,?] y, float[?,?,?,?] present_k, float[?,?,?,?] present_v) {
        y, present_k, present_v = Attention<q_num_heads = 4, kv_num_heads = 2>(x, z, z, "", past_k, past_v)
    }"""
    stream = session(model(text, opset=23), "reference").stream()
    stream.run({"x": np.ones((3, 1, 20)), "z": np.ones((3, 1, 10))})
    assert stream.state["past_k"].shape == (3, 2, 1, 5)


def recurrent(inputs, nodes, backend=None):
    weights = "<float[1,2,1] w = {1, 2}, float[1,2,2] r = {1, 0, 0, 1}, int64[1] zero = {0}>"
    text = f"g({inputs}) => (float[?,?,?] hn) {weights} {{ {nodes} }}"
    return session(text, backend)


@pytest.mark.parametrize(
    ("before", "x_shape"),
    [("steps = Identity(x)", (5, 3, 1)), ("steps = Transpose<perm = [1, 0, 2]>(x)", (3, 5, 1))],
)
def test_a_recurrent_operator_shows_the_batch_and_the_hidden_size(before, x_shape):
    nodes = f'{before} same = Identity(h) "", hn = RNN<hidden_size = 2>(steps, w, r, "", "", same)'
    stream = recurrent("float[?,?,1] x, float[1,?,?] h", nodes).stream()
    stream.run({"x": np.ones(x_shape)})
    assert stream.state["h"].shape == (1, 3, 2)


def test_a_recurrent_operator_may_take_the_batch_first():
    nodes = 'y, hn = RNN<hidden_size = 2, layout = 1>(x, w, r, "", "", h)'
    stream = recurrent("float[?,?,1] x, float[?,1,?] h", nodes, "reference").stream()
    stream.run({"x": np.ones((3, 5, 1))})
    assert stream.state["h"].shape == (3, 1, 2)
    with pytest.raises(ValidationError, match="x: expected the state's 3 rows, got 2"):
        stream.run({"x": np.ones((2, 5, 1))})


def test_the_time_axis_of_a_recurrent_operator_is_not_taken_for_the_batch():
    layer = recurrent("float[?,?,1] x, float[1,?,2] h", '"", hn = RNN<hidden_size = 2>(x, w, r, "", "", h)')
    x = np.linspace(-1, 1, 10, dtype=np.float32).reshape(5, 2, 1)
    stream = layer.stream()
    stream.run({"x": x[:2]})
    stream.run({"x": x[2:]})
    assert_allclose(stream.state["h"], layer.run([x, np.zeros((1, 2, 2))])["hn"], atol=1e-6)


def test_a_recurrent_operator_does_not_tell_the_number_of_layers():
    nodes = '"", hn = RNN<hidden_size = 2>(x, w, r, "", "", h)'
    stream = recurrent("float[?,batch,1] x, float[?,batch,2] h", nodes).stream()
    with pytest.raises(ValidationError, match="nothing tells the size of axis 0"):
        stream.run({"x": np.ones((5, 3, 1))})


def test_a_sequence_starts_empty():
    text = """g(float[1] x, seq(float[1]) state) => (seq(float[1]) new_state) {
        new_state = SequenceInsert(state, x)
    }"""
    stream = session(text).stream()
    for number in range(4):
        stream.run({"x": floats(number)})
    assert [item.tolist() for item in stream.state["state"]] == [[0], [1], [2], [3]]


def test_an_optional_starts_absent():
    text = """g(float[1] x, optional(float[1]) state) => (bool had, float[1] new_state) {
        had = OptionalHasElement(state)
        new_state = Neg(x)
    }"""
    stream = session(text).stream()
    assert [stream.run({"x": floats(1)})["had"].item() for _ in range(4)] == [False, True, True, True]


def test_a_map_starts_empty():
    nodes = [helper.make_node("Identity", ["state"], ["new_state"])]
    counts = built(nodes, {"state": "map(int64,float)"}, {"new_state": "map(int64,float)"})
    assert session(counts, "reference").stream().state["state"] == {}


def test_before_the_first_call_the_state_reads_as_that_of_one_row():
    text = """g(float[b,1] x, float[b,2] h, float[b,past] past) => (float[b,2] hn, float[b,total] present) {
        hn = Add(x, h)
        present = Concat<axis = 1>(past, x)
    }"""
    stream = session(text).stream()
    assert stream.state["h"].tolist() == [[0, 0]]
    assert stream.state["past"].shape == (1, 0)
    stream.run({"x": np.ones((3, 1))})
    assert stream.state["h"].shape == (3, 2)


def summing(rows, **options):
    text = f"""g(float[{rows},?] x, float[{rows},1] h) => (float[{rows},1] hn) <int64[1] one = {{1}}> {{
        sum = ReduceSum(x, one)
        hn = Add(sum, h)
    }}"""
    return session(text, **options).stream()


@pytest.mark.parametrize("calls", [1, 4])
@pytest.mark.parametrize(
    ("rows", "message"),
    [("rows", "rows: expected the state's size, 1, got 3"), ("?", "x: expected the state's 1 rows, got 3")],
)
def test_another_batch_size_is_refused_until_a_reset(rows, message, calls):
    stream = summing(rows)
    for _ in range(calls):
        stream.run({"x": floats([1, 1])})
    for each in (stream, stream.fork()):
        with pytest.raises(ValidationError, match=f"{message}.*reset the stream"):
            each.run({"x": np.ones((3, 2), np.float32)})
    stream.reset()
    stream.run({"x": np.ones((3, 2), np.float32)})
    assert stream.state["h"].tolist() == [[2]] * 3


@pytest.mark.parametrize("rows", ["rows", "?"])
def test_another_length_is_let_through(rows):
    stream = summing(rows)
    for length in (1, 3, 2):
        stream.run({"x": np.ones((1, length), np.float32)})
    assert stream.state["h"].tolist() == [[6]]


@pytest.mark.parametrize("rows", ["rows", "?"])
def test_an_assigned_state_brings_its_own_batch_size(rows):
    stream = summing(rows)
    stream.run({"x": [[1]]})
    stream.state["h"] = [[10], [20]]
    stream.run({"x": [[1], [2]]})
    assert stream.state["h"].tolist() == [[11], [22]]


@pytest.mark.parametrize("rows", ["rows", "?"])
def test_a_session_that_ignores_dimensions_lets_the_runtime_broadcast(rows):
    stream = summing(rows, dims="ignore")
    stream.run({"x": floats([1])})
    stream.run({"x": floats([1], [2])})
    assert stream.state["h"].tolist() == [[2], [3]]


@pytest.mark.parametrize(("declared", "shape"), [("float[2]", (2,)), ("float[?]", (5,))])
def test_a_state_without_a_batch_fixes_none(declared, shape):
    text = f"""g(float[?] x, {declared} h) => ({declared} hn) {{
        sum = ReduceSum(x)
        hn = Add(sum, h)
    }}"""
    stream = session(text).stream()
    stream.state["h"] = np.zeros(shape)
    stream.run({"x": [1, 1]})
    stream.run({"x": [1, 1, 1]})
    assert stream.state["h"][0] == 5


def test_a_feed_that_gave_the_batch_size_may_be_absent_later():
    text = """g(optional(float[?]) x, float[?] h) => (bool given, float[?] hn) {
        given = OptionalHasElement(x)
        hn = Neg(h)
    }"""
    stream = session(text).stream()
    stream.run({"x": floats(1, 2)})
    assert stream.run({})["given"].item() is False
    assert stream.state["h"].shape == (2,)


def test_a_model_that_takes_only_its_state_is_run_on_no_feeds():
    text = "g(float[?] h) => (float[?] hn) <float one = {1}> { hn = Add(h, one) }"
    stream = session(text).stream()
    stream.state["h"] = [1, 2]
    for _ in range(4):
        stream.run({})
    assert stream.state["h"].tolist() == [5, 6]


def test_a_growing_length_that_an_exporter_tied_to_another_gets_no_warning():
    text = "g(float[1,n] x, float[1,n] past) => (float[1,n] present) { present = Concat<axis = 1>(past, x) }"
    stream = session(text).stream()
    with warnings.catch_warnings(action="error"):
        for length in (2, 1, 3):
            stream.run({"x": np.ones((1, length), np.float32)})
        stream.state = {"past": np.ones((1, 7))}
        stream.run({"x": np.ones((1, 1), np.float32)})
    assert stream.state["past"].shape == (1, 8)


def test_an_untrue_output_gets_its_warning_in_the_first_call():
    text = """g(float[n] x, float[1] h) => (float[n] y, float[1] hn) {
        y = Concat<axis = 0>(x, x)
        hn = Neg(h)
    }"""
    with pytest.warns(SignatureWarning, match="y: expected"):
        session(text).stream().run({"x": [1]})


MERGED = """g(float[1,n] x, float[1,frames] heard, float[1,past] past_own, float[1,past_heard] past_cross,
        bool[1] use_cache_branch)
    => (bool[1] used, float[1,total] present_own, float[1,?] present_cross) <float[1,0] none = {}> {
    used = Identity(use_cache_branch)
    present_own = Concat<axis = 1>(past_own, x)
    present_cross = If(use_cache_branch) <
        then_branch = cached() => (float[1,?] nothing) { nothing = Identity(none) },
        else_branch = first() => (float[1,?] keys) { keys = Neg(heard) }>
}"""
HEARD = {"x": floats([1]), "heard": floats([1, 2])}


def test_a_merged_decoder_is_told_whether_it_has_a_cache():
    stream = session(MERGED).stream()
    assert [stream.run(HEARD)["used"].item() for _ in range(4)] == [False, True, True, True]
    assert stream.fork().run(HEARD)["used"].item() is True
    stream.reset()
    assert stream.run(HEARD)["used"].item() is False


def test_a_merged_decoder_keeps_the_encoders_cache_of_its_first_call():
    stream = session(MERGED).stream()
    for _ in range(3):
        stream.run(HEARD)
    assert stream.state["past_cross"].tolist() == [[-1, -2]]
    assert stream.state["past_own"].tolist() == [[1, 1, 1]]


def test_the_caller_may_set_the_switch_of_a_merged_decoder():
    stream = session(MERGED).stream()
    stream.run(HEARD)
    assert stream.run(HEARD | {"use_cache_branch": [False]})["used"].item() is False


def test_any_other_model_may_empty_its_state():
    text = "g(float[?] x, float[past] past) => (float[?] present) { present = Neg(x) }"
    stream = session(text).stream()
    stream.state["past"] = [1]
    stream.run({"x": floats(1)})
    stream.run({"x": floats()})
    assert stream.state["past"].shape == (0,)


def test_a_merged_decoder_is_told_that_a_restored_empty_cache_is_none():
    stream = session(MERGED).stream()
    stream.state = stream.state
    assert stream.run(HEARD)["used"].item() is False
    stream.state = stream.state
    assert stream.run(HEARD)["used"].item() is True


def test_a_constant_tells_sizes_as_a_feed_does():
    text = """g(float[1] x, float[2,d] c, float[1,?] z, float[1,d] h, float[?,?] past)
        => (float[1,d] hn, float[?,?] present) { hn = Neg(h) present = Concat<axis = 0>(past, z) }"""
    stream = session(text).stream(constant={"c": np.ones((2, 3)), "z": np.ones((1, 5))})
    stream.run({"x": [1]})
    assert stream.state["h"].shape == (1, 3)
    assert stream.state["past"].shape == (1, 5)


def test_an_assigned_value_tells_the_sizes_of_those_that_share_its_names():
    text = """g(float[1] x, float[2,d] h, float[2,d] c) => (float[2,d] hn, float[2,d] cn)
        { hn = Neg(h) cn = Neg(c) }"""
    stream = session(text).stream()
    stream.state["h"] = np.ones((2, 3))
    stream.run({"x": [1]})
    assert stream.state["c"].shape == (2, 3)


def test_a_size_that_the_first_call_disproves_is_asked_for():
    text = """g(float[1,?] x, float[?,1] h) => (float[?,1] hn) <int64[2] column = {-1, 1}> {
        flat = Flatten<axis = 0>(h)
        joined = Concat<axis = 1>(flat, x)
        hn = Reshape(joined, column)
    }"""
    stream = session(text).stream()
    with pytest.raises(ValidationError, match="h: .* got 1, which became 4; assign stream.state"):
        stream.run({"x": [[1, 2, 3]]})
    stream.state["h"] = np.zeros((0, 1))
    stream.run({"x": [[1]]})
    stream.state = stream.state
    stream.run({"x": [[2, 3, 4]]})
    assert stream.state["h"].ravel().tolist() == [1, 2, 3, 4]


def test_the_graph_is_read_once_for_all_streams_of_a_session(monkeypatch):
    opened = session(TWO_LAYERS.replace("WIDTH", "5"))
    opened.stream().run({"x": np.ones((1, 2, 5))})
    monkeypatch.setattr(StoredModel, "parse", lambda self: pytest.fail("the model was read again"))
    stream = opened.stream()
    stream.run({"x": np.ones((1, 2, 5))})
    assert stream.state["past_0"].shape == (1, 2, 5)


def test_an_axis_has_the_size_of_the_feeds_that_it_meets():
    text = "g(float[?] gain, float[1,?,?] x, float[1,?,?] h) => (float[1,?,?] hn) { hn = Sum(gain, x, h) }"
    stream = session(text).stream()
    stream.run({"gain": [1], "x": np.ones((1, 3, 5))})
    assert stream.state["h"].shape == (1, 3, 5)


@pytest.mark.parametrize(
    ("node", "rows"), [("Concat<axis = 0>(x, x)", 8), ("Slice(x, zero, two, zero)", 2)], ids=["joined", "cut"]
)
def test_rows_that_are_joined_or_cut_before_they_meet_the_state_are_not_its_rows(node, rows):
    text = f"""g(float[?,1] x, float[?,1] h) => (float[?,1] hn) <int64[1] zero = {{0}}, int64[1] two = {{2}}>
        {{ other = {node} hn = Add(other, h) }}"""
    stream = session(text).stream()
    stream.state["h"] = np.ones((rows, 1))
    stream.run({"x": np.ones((4, 1))})
    assert stream.state["h"].tolist() == [[2]] * rows


def test_stated_rows_settle_the_first_state():
    text = "g(float[?] x, float[2,?] h) => (float[2,?] hn) { hn = Neg(h) }"
    stream = session(text).stream(rows={"h": 1})
    stream.run({"x": [1, 2, 3]})
    assert stream.state["h"].shape == (2, 3)
    with pytest.raises(ValidationError, match="nothing tells the size of axis 0"):
        session(text.replace("2,?", "?,2")).stream(rows={"h": None}).run({"x": [1]})


def test_a_merged_decoder_starts_with_an_empty_cache_for_an_encoder_of_unknown_length():
    assert session(MERGED).stream().state["past_cross"].shape == (1, 0)


@pytest.mark.parametrize("backend", [None, "reference"])
def test_a_state_with_a_default_starts_from_it(backend):
    text = "g(float[2] x, float[2] h) => (float[2] hn) <float[2] h = {5, 6}> { hn = Add(x, h) }"
    stream = session(text, backend).stream(state={"hn": "h"})
    for _ in range(2):
        stream.state["h"][0] = 0
        stream.run({"x": [1, 1]})
        assert stream.state["h"].tolist() == [6, 7]
        stream.reset()
