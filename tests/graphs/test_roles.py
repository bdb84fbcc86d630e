"""What a model's inputs are for, and that made-up values and training go by it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx import ValueInfoProto, load

from onnxbind import FormatError, ValidationError
from onnxbind.graphs import GraphIndex, InputRoles, may_be_batch
from onnxbind.typeinfo import Constraints, NameHint, Signature, parse
from onnxbind.values import sample
from tests.paths import ARCHITECTURES
from tests.sessions.models import built, model
from tests.training.models import model_of, normal, session_on
from tests.training.tuning.exports import path_of


def roles_of(inputs, nodes=""):
    return InputRoles(GraphIndex(model(f"g({inputs}) => () {{ {nodes} }}").graph))


def declaring(**inputs):
    return InputRoles(GraphIndex(built([], inputs, {}).graph))


@pytest.mark.parametrize(
    ("name", "declared", "purpose", "evidence"),
    [
        ("ids", "int64[b,s]", "tokens", "shape"),
        ("ids", "int32[b,s]", "tokens", "shape"),
        ("input_ids", "int64[]", "tokens", "name"),
        ("attention_mask", "int64[b,s]", "mask", "name"),
        ("PadMask", "float[b,1,s,s]", "mask", "name"),
        ("position_ids", "int64[b,s]", "positions", "name"),
        ("cache_position", "int64[s]", "positions", "name"),
        ("decoder_position_ids", "int64[b,s]", "positions", "name"),
        ("token_type_ids", "int64[b,s]", "segments", "name"),
        ("segment_ids", "int32[b,s]", "segments", "name"),
        ("input_lengths", "int64[b]", "length", "name"),
        ("seq_len", "int32[b,1]", "length", "name"),
        ("use_cache_branch", "bool[1]", "cache switch", "name"),
        ("past_key_values.0.key", "float[b,2,p,4]", "cache", "name"),
    ],
)
def test_a_declaration_suggests_a_purpose(name, declared, purpose, evidence):
    assert declaring(**{name: declared}).purpose(name) == (purpose, evidence, None)


@pytest.mark.parametrize(
    ("name", "declared"),
    [
        ("x", "float[b,s]"),
        ("x", "int64[b]"),
        ("x", "uint8[b,s]"),
        ("x", "seq(int64[b,s])"),
        ("start_positions", "int64[b]"),
        ("audio_segment", "float[b,1,t]"),
        ("petal_length", "float[b,1]"),
        ("pollen", "int64[b]"),
        ("past_values", "float[b,t,3]"),
    ],
)
def test_any_other_input_has_no_known_purpose(name, declared):
    assert declaring(**{name: declared}).purpose(name) is None


@pytest.mark.parametrize(
    ("node", "purpose"),
    [
        ('LSTM(x, w, r, "", "", "", s)', "recurrent state"),
        ('GRU(x, w, r, "", "", s)', "recurrent state"),
        ('Attention(x, x, x, "", s)', "cache"),
        ('com.microsoft.Attention(x, w, b, "", s)', "cache"),
        ("com.microsoft.GroupQueryAttention(x, x, x, k, s)", "cache"),
        ('com.microsoft.MultiHeadAttention(x, x, x, "", "", "", s)', "cache"),
    ],
)
def test_the_node_that_reads_an_input_counts_before_its_name(node, purpose):
    reading = roles_of("float[b,s] mask", f"s = Unsqueeze(mask, axes) y = {node}").purpose("mask")
    assert reading.value == purpose
    assert reading.evidence == "node"
    assert reading.node.output == ["y"]


@pytest.mark.parametrize(
    "nodes",
    [
        "y = LSTM(s, w, r)",
        "y = Attention(s, s, s)",
        'y = other.LSTM(x, w, r, "", "", s)',
        'changed = Neg(s) y = LSTM(x, w, r, "", "", changed)',
        'picked = Gather(table, s) y = LSTM(x, w, r, "", "", picked)',
    ],
)
def test_an_input_that_is_read_in_another_place_is_no_state(nodes):
    assert roles_of("float[1,b,4] s", nodes).purpose("s") is None


def test_an_initializer_and_an_input_without_a_type_have_no_role():
    graph = model("g(int64[1,1] mask, int64[b,s] ids) => () <int64[1,1] mask = {1}> {}").graph
    graph.input.append(ValueInfoProto(name="untyped"))
    roles = InputRoles(GraphIndex(graph))
    assert roles.padding_mask() is None
    assert roles.tokens() == "ids"


@pytest.mark.parametrize(
    ("inputs", "tokens"),
    [
        ("int64[b,s] mask, int64[b,s] positions, int64[b,s] segments, int64[b,s] text", "text"),
        ("int64[b,s] first, int64[b,s] second", "first"),
        ("int64[b,s] speaker, int64[b,s] input_ids", "input_ids"),
        ("float[b,s] x, int64[b,s] mask", None),
    ],
)
def test_the_tokens_are_found_by_their_shape_and_a_name_breaks_a_tie(inputs, tokens):
    assert roles_of(inputs).tokens() == tokens


def test_the_padding_mask_has_an_element_for_each_token():
    assert roles_of("bool[b,1,s,s] causal_mask, bool[b,s] key_mask").padding_mask() == "key_mask"
    assert roles_of("bool[b,1,s,s] causal_mask").padding_mask() is None


@pytest.mark.parametrize(
    ("declared", "nodes", "axis", "evidence"),
    [
        ("float[?,past,?,?] s", 'y = Attention(x, x, x, "", s)', 2, "node"),
        ("float[?,past,?] s", "y = Concat<axis = -1>(s, x)", 2, "node"),
        ("float[b,past] s", "", 1, "name"),
        ("float[total,b] s", "", 0, "name"),
        ("float[?,?,?,?] s_cache", "", 2, "name"),
    ],
)
def test_the_strongest_evidence_gives_the_growing_axis(declared, nodes, axis, evidence):
    reading = roles_of(declared, nodes).growing_axis(declared.split()[1])
    assert reading.value == axis
    assert reading.evidence == evidence


@pytest.mark.parametrize(
    "nodes",
    [
        "",
        "y = Concat<axis = 3>(s, x)",
        "y = Concat<axis = 0>(s, s)",
        "y = Add(s, x)",
        'y = LSTM(x, w, r, "", "", s)',
        'turned = Transpose(s) y = Attention(x, x, x, "", turned)',
    ],
)
def test_without_evidence_no_axis_grows(nodes):
    assert roles_of("float[?,?,?,4] s", nodes).growing_axis("s") is None


def test_a_name_alone_does_not_make_a_state_of_few_axes_grow():
    assert roles_of("float[2,?,4] past_h").growing_axis("past_h") is None


@pytest.mark.parametrize(
    ("dims", "open_axes", "axis"),
    [("?", [0], 0), ("2,?,?", [1, 2], 1), ("2,?", [1], None), ("?,batch,4", [0], None), ("n,4", [0], 0)],
)
def test_the_first_open_axis_of_a_state_is_its_batch_unless_it_is_the_width(dims, open_axes, axis):
    assert roles_of(f"float[{dims}] s").state_batch_axis("s", open_axes) == axis


@pytest.mark.parametrize(
    ("nodes", "sizes"),
    [
        ("y = Concat<axis = 0>(s, x)", ["x[0]", "x[1]", "x[2]"]),
        ('y = GRU<hidden_size = 8>(x, w, r, "", "", s)', [None, "x[1]", 8]),
        ("y = com.microsoft.GroupQueryAttention<kv_num_heads = 2>(x, x, x, s)", [2, None]),
        ("y = Neg(s)", [None, None, None]),
    ],
)
def test_the_reader_of_a_state_tells_its_sizes(nodes, sizes):
    roles = roles_of("float[?,?,?] s", nodes)
    for axis, size in enumerate(sizes):
        assert roles.state_size("s", axis, "{}[{}]".format, is_batch=axis == 1) == size


def test_a_states_next_value_is_followed_through_what_only_moves_it():
    nodes = """y, h = GRU(x, w, r, "", "", s)
        turned = Transpose(h)
        both = Concat<axis = 0>(x, turned)
        changed = Neg(h)"""
    roles = roles_of("float[?,?,?] x, float[?,?,?] s", nodes)
    assert roles.next_values("s") == {"h", "turned", "both"}
    assert roles.next_values("x") is None


@pytest.mark.parametrize(
    ("node", "width", "size"),
    [
        ("com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(q, k, v, s)", 64, 16),
        ('com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(q, "", "", s)', 64, 8),
        ('com.microsoft.MultiHeadAttention<num_heads = 4>(q, "", "", "", "", "", s)', 64, 16),
        ('com.microsoft.MultiHeadAttention<num_heads = 4>(q, "", "", "", "", "", s)', None, None),
    ],
)
def test_the_size_of_a_head_follows_from_the_width_of_the_query(node, width, size):
    widths = {("q", -1): width}
    roles = roles_of("float[?,?,?,?] s", f"y = {node}")
    assert roles.state_size("s", 3, lambda *place: widths[place]) == size


@pytest.mark.parametrize(
    ("dim", "expected"), [("rows", True), ("Batch_size", True), ("n", False), ("samples", False)]
)
def test_a_dimension_may_be_a_batch_by_its_place_or_its_name(dim, expected):
    inputs = [parse("float[rows,n,Batch_size]"), parse("float[samples]"), parse("seq(float[n,2])"), None]
    assert may_be_batch(dim, inputs) is expected


def test_scores_are_known_by_the_names_that_exporters_give_them():
    names = ["logits", "output_probability", "Scores", "embedding", "last_hidden_state"]
    assert list(filter(NameHint.SCORES.fits, names)) == ["logits", "output_probability", "Scores"]


@pytest.mark.parametrize("name", ["llama_genai_fp32", "llama_kv_ts"])
def test_the_inputs_of_a_real_decoder(name):
    roles = InputRoles(GraphIndex(load(ARCHITECTURES / name / "model.onnx", load_external_data=False).graph))
    caches = [each for each in roles.inputs if each.startswith("past_key_values")]
    assert roles.tokens() == "input_ids"
    assert roles.padding_mask() == "attention_mask"
    assert roles.having("cache") == caches
    assert {roles.growing_axis(each)[:2] for each in caches} == {(2, "node")}


def sampled(name, declared, limits=None):
    """The made-up value of an input, beside another of 9 rows of 7."""
    constraints = Constraints(ranges={name: limits} if limits else {})
    inputs = {"other": parse("float[9,7]"), name: parse(declared)}
    return sample(Signature(inputs, {}, constraints=constraints))[name]


@pytest.mark.parametrize(
    ("name", "declared", "expected"),
    [
        ("attention_mask", "int64[9,7]", [[1] * 7] * 9),
        ("position_ids", "int64[9,7]", [list(range(7))] * 9),
        ("cache_position", "int32[7]", list(range(7))),
        ("input_lengths", "int64[9]", [7] * 9),
    ],
)
def test_a_made_up_value_suits_its_name(name, declared, expected):
    assert sampled(name, declared).tolist() == expected


def test_a_name_still_counts_inside_a_range():
    assert sampled("mask", "int64[9,7]", (0, 1)).all()


@pytest.mark.parametrize(
    ("limits", "drawn"),
    [((5, None), {5, 6, 7}), ((None, -5), {-7, -6, -5}), ((0.5, 2.5), {1, 2}), ((126, 999), {126, 127})],
)
def test_made_up_integers_stay_in_their_range_and_near_its_stated_end(limits, drawn):
    assert set(sampled("x", "int8[99]", limits).tolist()) == drawn


def test_a_range_that_holds_no_value_of_the_type_is_refused():
    with pytest.raises(FormatError, match="no uint8 lies in the range"):
        sampled("x", "uint8[2]", (300, 400))


def test_a_made_up_factor_is_near_one_unless_it_has_a_range():
    assert_allclose(sampled("noise_scale", "float[50]"), 1, atol=0.25)
    assert_allclose(sampled("noise_scale", "float[50]", (-9, 9)), sampled("x", "float[50]", (-9, 9)))


@pytest.mark.parametrize(
    ("name", "declared", "limits"),
    [
        ("mask", "float[9,7]", None),
        ("position_ids", "float[9,7]", None),
        ("position_ids", "int64", None),
        ("start_positions", "int64[9]", None),
        ("petal_length", "float[9]", None),
        ("rate", "int64[9]", None),
        ("position_ids", "int64[9,7]", (0, 3)),
        ("position_ids", "int64[9,7]", (2, 30)),
    ],
)
def test_a_name_does_not_overrule_a_type_or_a_range(name, declared, limits):
    assert sampled(name, declared, limits).tolist() == sampled("x", declared, limits).tolist()


TOKENS = np.int64([[1, 2, 3], [4, 5, 6]])


def test_training_averages_the_tokens_that_the_mask_keeps():
    text = "(int64[n,s] ids, int64[n,s] pad_mask) => (float[n,s,4] y) { y = Gather(table, ids) }"
    session = session_on(model_of(text, table=normal(9, 4)), loss="cross_entropy", new_head=3)

    def loss(ids, mask):
        return session.eval_step({"ids": ids, "pad_mask": mask, "labels": [0, 1]}).at(0)

    unpadded = loss(TOKENS[:, :2], [[1, 1]] * 2)
    assert_allclose(loss(TOKENS, [[1, 1, 0]] * 2), unpadded, rtol=1e-6)
    assert not np.isclose(loss(TOKENS, [[1, 1, 1]] * 2), unpadded)


def language_model(extra, loss="causal_lm"):
    """A model whose scores depend on each element of the input `extra`, and on its shape."""
    name = extra.split()[1]
    text = f"""(int64[n,s] text, {extra}) => (float[n,s,9] y) <int64[1] flat = {{-1}}, int64 axis = {{0}}> {{
        numbers = Cast<to = 1>({name})
        row = Reshape(numbers, flat)
        sums = CumSum(row, axis)
        total = ReduceSum<keepdims = 0>(sums)
        shape = Shape({name})
        sizes = Cast<to = 1>(shape)
        size = ReduceSumSquare<keepdims = 0>(sizes)
        factor = Add(total, size)
        scores = Gather(table, text)
        y = Mul(scores, factor)
    }}"""
    return session_on(model_of(text, table=normal(9, 9) / 9), loss=loss)


@pytest.mark.parametrize(
    ("extra", "value"),
    [
        ("int64[n,s] attention_mask", np.ones((2, 3), int)),
        ("int64[n,s] decoder_position_ids", [[0, 1, 2]] * 2),
        ("int64[n,s] token_type_ids", np.zeros((2, 3), int)),
        ("bool[1] use_cache_branch", [False]),
        ("float[n,5,p,4] past_key", np.zeros((2, 5, 0, 4))),
        ("float[2,n,5,p,4] past_0", np.zeros((2, 2, 5, 0, 4))),
    ],
)
def test_a_language_models_step_may_leave_out_what_goes_with_its_tokens(extra, value):
    session = language_model(extra)
    feeds = {"text": TOKENS, "labels": TOKENS}
    assert session.eval_step(feeds).at(0) == session.eval_step(feeds | {extra.split()[1]: value}).at(0)


@pytest.mark.parametrize(
    "extra",
    [
        "float[n,s] gains",
        "int64[n,s] speakers",
        "int64[n,s,s] attention_mask",
        "float[n,5,8,4] past_key",
        "float[n,5,p,d] past_key",
    ],
)
def test_a_step_must_give_an_input_that_has_no_sure_value(extra):
    with pytest.raises(ValidationError, match=extra.split()[1]):
        language_model(extra).eval_step({"text": TOKENS, "labels": TOKENS})


def test_training_takes_the_head_size_of_an_empty_cache_from_the_graph():
    session = session_on(load(path_of("llama_genai_fp32")), loss="causal_lm")
    feeds = {"input_ids": TOKENS, "labels": TOKENS}
    names = [f"past_key_values.{layer}.{part}" for layer in (0, 1) for part in ("key", "value")]
    cache = dict.fromkeys(names, np.zeros((2, 2, 0, 16)))
    assert session.eval_step(feeds).at(0) == session.eval_step(feeds | cache).at(0)


def test_an_encoders_step_must_give_its_mask():
    with pytest.raises(ValidationError, match="attention_mask"):
        language_model("int64[n,s] attention_mask", "contrastive").eval_step({"text": TOKENS})
