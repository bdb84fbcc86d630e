"""Which outputs of a model feed which of its inputs."""

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from onnx import TypeProto, helper, numpy_helper

from onnxbind import Session, ValidationError
from tests.sessions.models import built, floats, model, session


def copying(inputs, outputs, backend=None):
    """A session with these types, whose outputs are copies of its first input."""
    nodes = [helper.make_node("Identity", [next(iter(inputs))], [name]) for name in outputs]
    return session(built(nodes, inputs, outputs), backend)


def with_names(inputs, outputs):
    return copying(dict.fromkeys(inputs, "float[2]"), dict.fromkeys(outputs, "float[2]"))


def with_weights(text, **shapes):
    made = model(text)
    for name, shape in shapes.items():
        weight = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        made.graph.initializer.append(numpy_helper.from_array(weight, name))
    return made


@pytest.mark.parametrize(
    ("taken", "given"),
    [
        ("past_key_values.0.key", "present.0.key"),
        ("past_key_values.3.decoder.value", "present.3.decoder.value"),
        ("past_key_value_0", "present_key_value_0"),
        ("past_0", "present_0"),
        ("key_past", "present_key"),
        ("h0", "hn"),
        ("c_0", "c_n"),
        ("hx", "ht"),
        ("h", "new_h"),
        ("initial_h", "final_h"),
        ("state", "new_state"),
        ("state", "stateN"),
        ("state", "staten"),
        ("lstmStateIn", "lstmStateOut"),
        ("state:0", "next_state"),
        ("cache_in", "cache_out"),
        ("cache_last_time", "cache_last_time_next"),
        ("offset", "new_offset"),
        ("prev_offset", "offset"),
    ],
)
def test_a_pair_is_found_by_its_names(taken, given):
    assert with_names(["x", taken], ["y", given]).stream().pairs == {given: taken}


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        pytest.param(["input"], ["output"], id="data"),
        pytest.param(["audio_in"], ["audio_out"], id="named data"),
        pytest.param(["hidden_states"], ["output_hidden_states"], id="activations"),
        pytest.param(["hidden_state"], ["last_hidden_state"], id="an encoder's result"),
        pytest.param(["past_0"], ["present_1"], id="other layers"),
        pytest.param(["state"], ["new_state", "next_state"], id="two outputs"),
        pytest.param(["state", "old_state"], ["new_state"], id="two inputs"),
        pytest.param(["x"], ["new_state"], id="no input"),
        pytest.param(["state"], ["y"], id="no output"),
    ],
)
def test_names_that_tell_no_pair_are_not_guessed_at(inputs, outputs):
    with pytest.raises(ValidationError, match="none that is known by its name or its operator"):
        with_names(inputs, outputs).stream()


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        (["input", "past"], ["output", "present"]),
        (["input", "past"], ["present"]),
        (["x", "past"], ["output", "present"]),
    ],
)
def test_state_is_told_from_data_that_is_named_alike(inputs, outputs):
    assert with_names(inputs, outputs).stream().pairs == {"present": "past"}


def test_each_layer_gets_its_own_cache_in_whatever_order():
    inputs = ["x", "past.0.key", "past.0.value", "past.1.key", "past.10.key"]
    outputs = ["present.10.key", "present.1.key", "present.0.value", "present.0.key"]
    pairs = with_names(inputs, outputs).stream().pairs
    assert pairs == {name: name.replace("present", "past") for name in outputs}


def test_an_input_that_is_handed_through_is_no_state():
    through = session(built([], {"state": "float[2]"}, {"state": "float[2]"}))
    with pytest.raises(ValidationError, match="none that is known"):
        through.stream()


def typed(taken, given):
    return copying({"x": given, "state": taken}, {"new_state": given}, "reference")


@pytest.mark.parametrize(
    ("taken", "given"),
    [
        ("float[2,3]", "float[2,3]"),
        ("float[n,3]", "float[2,?]"),
        ("float[]", "float[2]"),
        ("float[2]", "float[]"),
        ("optional(float[2])", "float[2]"),
        ("float[2]", "optional(float[2])"),
        ("seq(float[2])", "seq(float[2])"),
    ],
)
def test_an_output_feeds_an_input_that_it_fits(taken, given):
    fitting = typed(taken, given)
    assert fitting.stream().pairs == {"new_state": "state"}
    assert fitting.stream(state={"new_state": "state"}).pairs == {"new_state": "state"}


@pytest.mark.parametrize(
    ("taken", "given"),
    [
        ("float[2]", "double[2]"),
        ("float[]", "double[]"),
        ("float[2,3]", "float[2,4]"),
        ("float[2]", "float[2,1]"),
        ("float[2]", "seq(float[2])"),
        ("seq(float[2])", "float[2]"),
    ],
)
def test_an_output_feeds_no_input_that_it_does_not_fit(taken, given):
    unfit = typed(taken, given)
    with pytest.raises(ValidationError, match="none that is known"):
        unfit.stream()
    with pytest.raises(ValidationError, match="new_state: expected an output that fits state"):
        unfit.stream(state={"new_state": "state"})


def test_an_output_without_a_declared_type_may_be_state():
    summing = model("g(float[2] x, float[2] state) => (float[2] new_state) { new_state = Add(x, state) }")
    summing.graph.output[0].ClearField("type")
    stream = session(summing).stream()
    stream.run({"x": [1, 2]})
    stream.run({"x": [1, 2]})
    assert stream.state["state"].tolist() == [2, 4]


def test_an_input_without_a_declared_type_may_be_state():
    summing = model("g(float[2] x, float[2] state) => (float[2] new_state) { new_state = Add(x, state) }")
    summing.graph.input[1].type.CopyFrom(TypeProto())
    assert session(summing, "reference").stream().pairs == {"new_state": "state"}


@pytest.mark.parametrize(("op_type", "gates"), [("RNN", 1), ("GRU", 3)])
def test_a_recurrent_operator_shows_its_pair(op_type, gates):
    text = f"""g(float[t,1,3] x, float[1,1,4] a) => (float[t,1,1,4] y, float[1,1,4] p) {{
        y, p = {op_type}<hidden_size = 4>(x, w, r, "", "", a)
    }}"""
    layer = session(with_weights(text, w=(1, 4 * gates, 3), r=(1, 4 * gates, 4)))
    assert layer.stream().pairs == {"p": "a"}


LSTM = """g(float[t,1,3] x, float[1,1,4] a, float[1,1,4] b) => (float[1,1,4] p, float[1,1,4] q) {
    "", p, q = LSTM<hidden_size = 4>(x, w, r, "", "", a, b)
}"""


def lstm(text):
    return with_weights(text, w=(1, 16, 3), r=(1, 16, 4))


def test_an_lstm_shows_both_of_its_pairs():
    assert session(lstm(LSTM)).stream().pairs == {"p": "a", "q": "b"}


def test_a_state_whose_next_value_is_not_computed_stays_a_feed():
    text = LSTM.replace(", float[1,1,4] q", "").replace("p, q =", "p =")
    assert session(lstm(text)).stream().pairs == {"p": "a"}


def test_names_and_operators_each_give_the_pairs_that_they_know():
    text = """g(float[t,1,3] x, float[1,1,4] a, float[1] count) => (float[1,1,4] p, float[1] new_count) {
        "", p = LSTM<hidden_size = 4>(x, w, r, "", "", a)
        new_count = Neg(count)
    }"""
    assert session(lstm(text)).stream().pairs == {"p": "a", "new_count": "count"}


def test_a_named_next_value_is_taken_before_the_operators_own():
    text = """g(float[t,1,3] x, float[1,1,4] h, float[1] gain) => (float[1,1,4] y, float[1,1,4] new_h) {
        "", y = LSTM<hidden_size = 4>(x, w, r, "", "", h)
        new_h = Mul(y, gain)
    }"""
    assert session(lstm(text)).stream().pairs == {"new_h": "h"}


def test_a_pair_is_followed_through_the_slices_of_two_layers():
    text = """g(float[t,1,4] x, float[2,1,4] a) => (float[t,1,1,4] y, float[2,1,4] p)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}> {
        lower = Slice(a, zero, one)
        upper = Slice(a, one, two)
        steps, first = RNN<hidden_size = 4>(x, w, w, "", "", lower)
        between = Squeeze(steps, one)
        y, second = RNN<hidden_size = 4>(between, w, w, "", "", upper)
        p = Concat<axis = 0>(first, second)
    }"""
    layers = session(with_weights(text, w=(1, 4, 4)))
    x = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 1, 4)
    stream = layers.stream()
    pieces = [stream.run({"x": piece})["y"] for piece in np.split(x, 3)]
    assert stream.pairs == {"p": "a"}
    assert_allclose(np.concatenate(pieces), layers.run([x, np.zeros((2, 1, 4))])["y"], atol=1e-6)


@pytest.mark.parametrize(
    ("outputs", "nodes"),
    [
        pytest.param(
            "float[1,1,4] p, float[1,1,4] q",
            'y, p, c = LSTM<hidden_size = 4>(x, w, r, "", "", a, b) q = Neg(c)',
            id="the cell is changed",
        ),
        pytest.param(
            "float[1,1,4] p, float[1,1,4] q",
            'y, p = LSTM<hidden_size = 4>(x, w, r, "", "", a) q = Identity(p)',
            id="two outputs fit",
        ),
        pytest.param(
            "double[1,1,4] p",
            'y, h = LSTM<hidden_size = 4>(x, w, r, "", "", a) p = Cast<to = 11>(h)',
            id="the output does not fit",
        ),
        pytest.param(
            "float[?,1,4] p",
            'y, h, c = LSTM<hidden_size = 4>(x, w, r, "", "", a, b) p = Concat<axis = 0>(h, c)',
            id="one output holds both",
        ),
    ],
)
def test_a_state_that_cannot_be_carried_whole_is_not_guessed_at(outputs, nodes):
    text = f"g(float[t,1,3] x, float[1,1,4] a, float[1,1,4] b) => ({outputs}) {{ {nodes} }}"
    with pytest.raises(ValidationError, match="none that is known"):
        session(lstm(text)).stream()


@pytest.mark.parametrize(
    "node",
    [
        'com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x, "", "", "", a, b)',
        "com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>(x, x, x, a, b, lengths, total)",
    ],
)
def test_an_attention_operator_shows_its_pairs(node):
    text = f"""g(float[1,s,16] x, float[1,2,?,8] a, float[1,2,?,8] b, int32[1] lengths, int32 total)
        => (float[1,s,16] y, float[1,2,?,8] p, float[1,2,?,8] q) {{ y, p, q = {node} }}"""
    assert session(text).stream().pairs == {"p": "a", "q": "b"}


def test_onnxs_own_attention_shows_its_pairs():
    text = """g(float[1,1,n,4] x, float[1,1,?,4] a, float[1,1,?,4] b)
        => (float[1,1,n,4] y, float[1,1,?,4] p, float[1,1,?,4] q) {
        y, p, q = Attention(x, x, x, "", a, b)
    }"""
    assert session(model(text, opset=23), "reference").stream().pairs == {"p": "a", "q": "b"}


def test_a_model_in_the_ort_format_is_paired_by_its_names(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "sum.ort")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    text = "g(float[n] x, float[n] z, float[n] h) => (float[n] new_h) { new_h = Sum(x, z, h) }"
    onnxruntime.InferenceSession(model(text).SerializeToString(), options)
    stream = Session(options.optimized_model_filepath).stream()
    stream.run({"x": [1, 2], "z": [0, 0]})
    stream.run({"x": [1, 2], "z": [1, 1]})
    assert stream.state["h"].tolist() == [3, 5]


def test_the_error_lists_the_pairs_that_fit():
    unnamed = copying({"x": "float[2]", "a": "float[2]", "k": "int64[2]"}, {"b": "float[2]"})
    with pytest.raises(ValidationError, match="give state={output: input}; these fit: 'b': 'x', 'b': 'a'$"):
        unnamed.stream()


def test_a_long_list_of_pairs_is_cut():
    with pytest.raises(ValidationError, match="'r': 'b' and 4 more$"):
        with_names("abd", "pqrs").stream()


def test_the_error_says_when_no_pair_fits():
    with pytest.raises(ValidationError, match="no output fits an input"):
        session("g(float[2] x) => (int64[2] y) { y = Cast<to = 7>(x) }").stream()


def test_given_pairs_replace_those_that_would_be_found():
    text = """g(float[1] x, float[1] a, float[1] h) => (float[1] b, float[1] new_h) {
        b = Add(x, a)
        new_h = Neg(h)
    }"""
    stream = session(text).stream(state={"b": "a"})
    stream.run({"x": [2], "h": [1]})
    assert list(stream.run({"x": [2], "h": [1]})) == ["new_h"]
    assert stream.state["a"].tolist() == [4]


def test_an_initializer_that_can_be_overridden_may_be_named_as_state():
    text = "g(float[1] x, float[1] a) => (float[1] b) <float[1] a = {0}> { b = Add(x, a) }"
    stream = session(text).stream(state={"b": "a"})
    stream.run({"x": floats(2)})
    stream.run({"x": floats(3)})
    assert stream.state["a"].tolist() == [5]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({}, "state: expected a mapping of outputs to inputs, got {}"),
        ([("p", "a")], "state: expected a mapping of outputs to inputs"),
        ({"nonesuch": "a"}, "nonesuch: expected one of the outputs"),
        ({"p": "nonesuch"}, "nonesuch: expected one of the inputs"),
        ({"a": "p"}, "state maps outputs to inputs"),
        ({"p": "a", "q": "a"}, "state: expected each input once"),
    ],
)
def test_bad_pairs_are_refused(state, message):
    with pytest.raises(ValidationError, match=message):
        with_names("ab", "pq").stream(state=state)


LEARNT = """g(float[?,1,1] x, float[1,1,1] HIDDEN, float[1,1,1] c0, float[1,4,1] w)
    => (float[?,1,1,1] y, float[1,1,1] NEXT, float[1,1,1] cn)
    <float[1,1,1] HIDDEN = {0.5}, float[1,4,1] w = {1, 2, 3, 4}, float[1,4,1] r = {4, 3, 2, 1}> {
    y, NEXT, cn = LSTM<hidden_size = 1>(x, w, r, "", "", HIDDEN, c0)
}"""


@pytest.mark.parametrize(("name", "following"), [("h0", "hn"), ("learnt", "last")])
def test_a_state_with_a_default_is_carried_too(name, following):
    layer = session(LEARNT.replace("HIDDEN", name).replace("NEXT", following))
    x = np.linspace(-1, 1, 4, dtype=np.float32).reshape(4, 1, 1)
    stream = layer.stream()
    assert stream.pairs == {"cn": "c0", following: name}
    steps = [stream.run({"x": each[None]})["y"] for each in x]
    whole = layer.run({"x": x, "c0": np.zeros((1, 1, 1))})["y"]
    np.testing.assert_allclose(np.concatenate(steps), whole, atol=1e-6)


def test_a_weight_of_an_old_model_is_no_state():
    text = LEARNT.replace("HIDDEN", "h0").replace("NEXT", "hn").replace("] w)", "] w, float[1,4,1] r)")
    assert session(model(text, opset=8, ir_version=3)).stream().pairs == {"cn": "c0"}
