"""Made-up calls show what a real call would, are valid, and give no pass where they show nothing."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxbind import ExecutionError
from onnxbind.comparing._boundary import Boundary
from onnxbind.comparing._made_up import CallMaker
from onnxbind.conformance import compare_models
from onnxbind.typeinfo import Signature
from onnxbind.workers import Reply, WorkerSession
from tests.comparing.backends import named
from tests.comparing.models import compared
from tests.paths import PIPELINES
from tests.sessions.models import model


def made_up(graph, count=None, **dims):
    subject = model(graph) if isinstance(graph, str) else graph
    signature = Signature.from_model(subject, derive=True)
    with WorkerSession(timeout=None) as session:
        session.load(subject).raise_failure()
        maker = CallMaker(
            Boundary(signature, signature), dict.fromkeys("ab", subject), session.probe, dims, 0
        )
        return maker.calls(count)


def unary(nodes, declared="float[n,4]", weights=""):
    return f"g({declared} x) => ({declared} y) <float zero = {{0}}{weights}> {{ {nodes} }}"


MIXED = "flipped = Transpose(x) square = MatMul(flipped, x) mixed = MatMul(x, square)"


@pytest.mark.parametrize(
    ("ours", "theirs", "constant"),
    [
        ("y = Relu(x)", "y = Clip(x, zero, c)", "6"),
        ("y = Relu(x)", "y = Clip(x, zero, c)", "3e7"),
        ("h = Sub(x, c) y = Log(h)", "h = Sub(x, c) y = Sqrt(h)", "50"),
        (f"{MIXED} y = Abs(mixed)", f"{MIXED} size = Abs(mixed) y = Min(size, c)", "1e9"),
        ("size = Abs(x) h = Add(size, c) y = Log(h)", "size = Abs(x) y = Log(size)", "1e-7"),
    ],
    ids=["relu6", "far bound", "domain", "bound after a product", "small numbers"],
)
def test_floats_reach_where_two_models_part(ours, theirs, constant):
    weights = f", float c = {{{constant}}}"
    assert compared(unary(ours, weights=weights), unary(theirs, weights=weights)).verdict == "different"


@pytest.mark.parametrize(
    ("declared", "ours", "theirs"),
    [
        ("int64[n]", "y = Mul(x, x)", "y = Identity(x)"),
        ("int32[n]", "y = Abs(x)", "y = Identity(x)"),
        ("uint8[n,4]", "y = Sign(x)", "y = Identity(x)"),
    ],
)
def test_integers_are_more_than_0_and_1(declared, ours, theirs):
    assert compared(unary(ours, declared), unary(theirs, declared)).verdict == "different"


@pytest.mark.parametrize(
    "nodes",
    [
        "same = Identity(x) y = Gather(data, same)",
        "half = Cast<to=3>(x) twice = Add(half, half) y = Cast<to=1>(twice)",
        "y = Expand(one, x)",
    ],
    ids=["index", "narrow sum", "size"],
)
def test_integers_with_rules_of_their_own_stay_small(nodes):
    graph = f"g(int64[2] x, float[300] data) => (float[] y) <float one = {{1}}> {{ {nodes} }}"
    assert {number for call in made_up(graph) for number in call["x"]} == {0, 1}


def test_floats_that_set_a_size_stay_small():
    graph = """g(float[1] x) => (float[?] y) {
        size = Abs(x) count = Cast<to=7>(size) y = ConstantOfShape(count) }"""
    assert max(abs(call["x"][0]) for call in made_up(graph)) <= 1


def test_floats_stay_where_half_precision_holds_them():
    calls = made_up(unary("half = Cast<to=10>(x) y = Cast<to=1>(half)"))
    largest = [np.abs(call["x"]).max() for call in calls]
    assert 4 < max(largest) <= 8
    assert min(largest) > 0.5


@pytest.mark.parametrize("declared", ["int64", "float", "bool"])
def test_a_model_that_ignores_its_mask_is_different(declared):
    head = f"g(float[b,s] x, {declared}[b,s] attention_mask) => (float[b,s] y)"
    masked = head + "{ kept = Cast<to=1>(attention_mask) y = Mul(x, kept) }"
    assert compared(head + "{ y = Identity(x) }", masked, samples=2).verdict == "different"


def masks_of(nodes):
    graph = f"g(int64[b,s] mask, float[b,s,4] x) => (int64[b,s] y) {{ y = Identity(mask) {nodes} }}"
    return [call["mask"] for call in made_up(graph)]


def has_gaps(mask):
    return (np.diff(mask) > 0).any()


def test_a_mask_is_full_or_ends_in_padding_or_has_gaps():
    masks = masks_of("")
    assert all(mask[:, 0].all() for mask in masks)
    assert masks[0].all()
    assert masks[1][0].all()
    assert not masks[1][1:, -1].any()
    assert not has_gaps(masks[1])
    assert has_gaps(masks[5])


def test_a_fused_attention_gets_no_gaps():
    masks = masks_of("attended = com.microsoft.MultiHeadAttention<num_heads=1>(x, x, x)")
    assert not any(map(has_gaps, masks))


def test_a_causal_model_that_ignores_its_mask_is_different():
    graph = """g(float[b,s] x, int64[b,s] mask) => (float[b,s] y) <int64 along = {{1}}> {{
        kept = Cast<to=1>(mask) seen = Mul(x, kept) so_far = CumSum({}, along) y = Mul(so_far, kept) }}"""
    assert compared(graph.format("x"), graph.format("seen")).verdict == "different"


def test_lengths_are_shortened_where_a_mask_would_be_padded():
    graph = "g(float[b,s] x, int64[b] lengths) => (int64[b] y) { y = Gather<axis=0>(lengths, lengths) }"
    padded = made_up(graph)[1]
    lengths = padded["lengths"].tolist()
    assert lengths == sorted(lengths, reverse=True)
    assert lengths[0] == padded["x"].shape[1]
    assert lengths[-1] == 1


def test_lengths_are_full_where_a_mask_would_be():
    graph = "g(float[b,s] x, int64[b] lengths) => (float[b] y) { y = Gather<axis=0>(x, lengths) }"
    assert len(set(made_up(graph.replace("float[b] y", "float[] y"), b=9, s=5)[0]["lengths"])) == 1


def test_a_length_in_a_table_is_not_shortened():
    graph = "g(int64[n] length) => (float[n] y) { y = Cast<to=1>(length) }"
    assert np.diff(made_up(graph)[1]["length"]).max() > 0


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("lifted = Add(x, c) y = Floor(lifted)", "same = Neg(x) back = Neg(same) y = Round(back)"),
        ("s = ReduceL2(x, across) y = Div(x, s)", "s = ReduceL2(x, across) t = Max(s, tiny) y = Div(x, t)"),
    ],
    ids=["halves", "row of zeros"],
)
def test_two_models_get_round_numbers(ours, theirs):
    weights = ", float c = {0.5}, float tiny = {1e-12}, int64[1] across = {1}"
    assert compared(unary(ours, weights=weights), unary(theirs, weights=weights)).verdict == "different"


def test_a_copy_in_half_precision_gets_no_row_of_zeros():
    ours = unary("half = Cast<to=10>(x) back = Cast<to=1>(half) y = Div(back, back)")
    theirs = unary("nothing = Sub(x, x) y = Exp(nothing)")
    assert compared(ours, theirs, backend="reference").outputs[0].verdict == "same"


def test_integers_near_the_bounds_of_a_graph_are_not_drawn_again():
    graph = "g(int64[n] x) => (int64[n] y) <int64 far = {5000}> { y = Min(x, far) }"
    assert made_up(graph)[1]["x"].max() > 255


def test_a_graph_with_many_thresholds_gets_many_rows():
    assert len(made_up(onnx.load(PIPELINES / "xgboost_gaps.onnx"), 2)[1]["X"]) == 4096


def counted(graph, reply):
    """The calls that are tried on a side which answers each with `reply`."""
    subject = model(graph)
    signature = Signature.from_model(subject)
    tried = []
    maker = CallMaker(
        Boundary(signature, signature),
        dict.fromkeys("ab", subject),
        lambda call: tried.append(call) or reply,
        {},
        0,
    )
    assert maker.calls(None) == []
    return tried


def test_no_call_is_tried_after_one_that_ran_out_of_time():
    assert len(counted(unary("y = Neg(x)", "float[2]"), Reply(failure="late", timed_out=True))) == 1


def test_sizes_that_are_refused_are_not_tried_again_with_other_values():
    refusal = Reply(failure="bad shape", error=ExecutionError("bad shape"))
    assert len(counted(unary("y = Neg(x)", "float[2]"), refusal)) == 2  # One is the search's.


def test_sizes_that_must_go_together_are_searched_for():
    graph = (
        """g(float[n,a] x, float[n,b] w) => (float[] y) { both = Concat<axis=1>(x, x, x) y = Add(both, w) }"""
    )
    assert all(call["w"].shape[1] in (1, 3 * call["x"].shape[1]) for call in made_up(graph))
    assert len(made_up(graph)[1]["x"]) == 64


def test_one_model_gets_no_round_numbers():
    assert all(call["x"].all() for call in made_up(unary("y = Neg(x)")))


def test_rows_are_drawn_between_the_examples_that_a_model_stores():
    graph = """g(float[n,2] x) => (float[n,2] y) <float[2,2] rows = {700, 3, 800, 4}> {
        y = com.microsoft.CDist<metric="euclidean">(x, rows) }"""
    x = made_up(graph)[2]["x"]
    assert len(x) == 256
    assert ((x[:, 0] >= 700) & (x[:, 0] <= 800) & (x[:, 1] >= 3)).sum() == 128


def test_an_image_stays_small_enough_for_attention_over_its_pixels():
    assert max(call["x"][0, 0].size for call in made_up(unary("y = Neg(x)", "float[n,1,h,w]"))) == 1024


def test_sound_is_long_enough_for_a_wide_kernel():
    subject = model("g(float[n,1,t] x) => (float[n,1,?] y) { y = Conv(x, kernel) }")
    subject.graph.initializer.append(numpy_helper.from_array(np.ones((1, 1, 400), np.float32), "kernel"))
    assert compare_models(subject).verdict == "same"


def test_a_row_of_booleans_is_never_all_true_where_it_is_padded():
    masks = [call["mask"] for call in made_up("g(bool[b,s] mask) => (bool[b,s] y) { y = Not(mask) }")]
    assert all(mask.all() or not mask.all(axis=1).any() for mask in masks)


@pytest.mark.parametrize("name", ["wears_mask", "position"])
def test_a_column_of_a_table_is_no_mask_and_no_position(name):
    graph = f"g(int64[n,1] {name}) => (float[n,1] y) {{ y = Cast<to=1>({name}) }}"
    assert len({number for call in made_up(graph) for number in call[name].flat}) > 2


def decoder(new="seq", past="past", total="total"):
    """It takes any sizes, as a runtime that checks little does."""
    inputs = f"""int64[batch,{new}] input_ids, int64[batch,{total}] attention_mask,
        int64[batch,{new}] position_ids, float[batch,1,{past},1] past_key, bool[1] use_cache_branch"""
    return f"""g({inputs}) => (float[] present) <int64[2] axes = {{1, 3}}> {{
        embedded = Cast<to=1>(input_ids) fresh = Unsqueeze(embedded, axes)
        present = Concat<axis=2>(past_key, fresh) }}"""


@pytest.mark.parametrize(
    "names",
    [
        ("seq", "past", "total"),
        ("s1", "s2", "s3"),
        ("seq", "seq", "seq"),
        ("seq", "p", '"p + 1"'),
        ("1", "p", "t"),
    ],
)
def test_a_cache_its_mask_and_its_positions_agree(names):
    calls = made_up(decoder(*names))
    for call in calls:
        past = call["past_key"].shape[2]
        new = call["input_ids"].shape[1]
        assert call["attention_mask"].shape[1] == past + new
        assert call["position_ids"][-1].tolist() == list(range(past, past + new))
        assert call["use_cache_branch"][0] == (past > 0)
        assert call["attention_mask"][:, 0].all()
    assert sum(call["past_key"].size > 0 for call in calls) == 2


def test_a_fused_attention_gets_no_padding_after_a_cache():
    fused = "r = Squeeze(fresh, first) unread = com.microsoft.MultiHeadAttention<num_heads=1>(r, r, r)"
    graph = (
        decoder()
        .replace("{1, 3}", "{1, 3}, int64[1] first = {1}")
        .replace("present = ", f"{fused} present = ")
    )
    assert all(call["attention_mask"].all() for call in made_up(graph) if call["past_key"].size)


def test_a_backend_is_not_blamed_for_holding_a_call_to_untrue_names():
    assert compared(decoder("seq", "seq", "seq"), backend=named("HoldsToNames")).verdict == "same"
    assert compared(decoder(), backend=named("HoldsToNames")).verdict == "different"


def test_a_given_length_of_a_mask_is_kept():
    assert {call["attention_mask"].shape[1] for call in made_up(decoder(), total=9)} == {9}


def test_the_tokens_tell_the_new_length_though_another_input_comes_first():
    graph = decoder().replace("g(", "g(float[batch,frames] sound, ")
    for call in made_up(graph):
        assert call["attention_mask"].shape[1] == call["past_key"].shape[2] + call["input_ids"].shape[1]


def test_a_mask_of_another_input_keeps_that_length_beside_a_cache():
    graph = decoder().replace("g(", "g(float[batch,frames,2] states, int64[batch,frames] source_mask, ")
    calls = made_up(graph)
    assert any(call["source_mask"].shape[1] != call["attention_mask"].shape[1] for call in calls)


def test_a_cache_that_nothing_joins_to_new_tokens_is_never_empty():
    graph = "g(float[batch,1,frames,2] cache, int64[batch,seq] input_ids) => (float[] y) { y = Neg(cache) }"
    assert all(call["cache"].size for call in made_up(graph))


def test_a_size_that_a_cache_does_not_grow_along_is_kept_in_the_long_call():
    graph = decoder().replace("float[batch,1,past,1] past_key", "float[batch,1,past,width] past_key")
    assert max(call["input_ids"].shape[1] for call in made_up(graph)) == 160


@pytest.mark.parametrize(("declared", "is_mask"), [("float[b,s]", True), ("float[b,1,s]", False)])
def test_floats_of_a_higher_rank_are_no_mask(declared, is_mask):
    calls = made_up(f"g({declared} mask) => ({declared} y) {{ y = Neg(mask) }}")
    assert all(np.isin(call["mask"], (0, 1)).all() for call in calls) == is_mask


def test_a_text_is_no_mask():
    calls = made_up("g(string[b,s] mask) => (string[b,s] y) { y = Identity(mask) }")
    assert len(set(calls[1]["mask"].flat)) > 2


def test_a_mask_of_one_token_has_no_padding():
    calls = made_up("g(int64[b,s] mask) => (int64[b,s] y) { y = Neg(mask) }", s=1)
    assert all(call["mask"].all() for call in calls)


def test_a_given_size_of_a_cache_counts_in_its_mask():
    for call in made_up(decoder(), past=9):
        assert call["attention_mask"].shape[1] == 9 + call["input_ids"].shape[1]


def test_one_call_is_long_and_some_have_many_rows():
    shapes = [call["x"].shape for call in made_up(unary("y = Neg(x)", "float[b,s]"))]
    assert (1, 160) in shapes
    assert sum(rows == 64 for rows, _ in shapes) == 3


def test_a_long_call_is_shortened_until_the_model_takes_it():
    graph = """g(float[b,s] x) => (float[b,?] y) <int64[4] pads = {0, 0, 0, 0}, int64[1] most = {50}> {
        length = Shape<start=1>(x) room = Sub(most, length) spare = ConstantOfShape(room)
        total = ReduceSum<keepdims=0>(spare) y = Add(x, total) }"""
    assert max(call["x"].shape[1] for call in made_up(graph)) == 40


def test_calls_stay_small_where_a_row_is_large():
    calls = made_up(unary("y = Neg(x)", "float[n,100000]"))
    assert max(len(call["x"]) for call in calls) == 10


def test_calls_stay_small_where_the_weights_are_many():
    subject = model(unary("y = Neg(x)"))
    subject.graph.initializer.append(numpy_helper.from_array(np.zeros(1, np.float32), "unread"))
    subject.graph.initializer[-1].dims[:] = [1 << 28]
    signature = Signature.from_model(subject)
    with WorkerSession(timeout=None) as session:
        session.load(model(unary("y = Neg(x)")))
        maker = CallMaker(Boundary(signature, signature), dict.fromkeys("ab", subject), session.run, {}, 0)
        assert max(len(call["x"]) for call in maker.calls(None)) == 15


def test_a_model_that_takes_one_row_gets_its_rows_as_calls():
    assert compared(unary("y = Neg(x)", "float[1,4]")).made_up == 64
    assert compared(unary("y = Neg(x)"), dims={"n": 1}).made_up == 64
    assert compared(unary("y = Neg(x)"), samples=11).made_up == 11


def test_an_optional_input_is_sometimes_left_out():
    graph = "g(optional(float[1]) x) => (bool y) { y = OptionalHasElement(x) }"
    assert {call["x"] is None for call in made_up(graph)} == {True, False}


def scoring(categories, weights):
    return f"""g(string[n] city) => (float[n,1] y) <float[2,1] w = {{{weights}}}> {{
        hot = ai.onnx.ml.OneHotEncoder<cats_strings=[{categories}], zeros=0>(city) y = MatMul(hot, w) }}"""


def test_known_categories_are_tried():
    theirs = scoring('"Oslo", "Rome"', "5, -5")
    assert compared(scoring('"Oslo", "Rome"', "5, -4"), theirs).verdict == "different"
    assert compared(scoring('"Rome", "Oslo"', "-5, 5"), theirs).verdict == "same"


def test_a_real_call_with_a_category_that_b_refuses_is_its_failure():
    result = compared(
        scoring('"Oslo", "Bern"', "1, 2"), scoring('"Oslo", "Rome"', "1, 2"), inputs={"city": ["Bern"]}
    )
    assert result.failure.startswith("B fails")


def embedding(changed=None, ids="ids"):
    subject = model(f"g(int64[n] ids) => (float[n,1] y) {{ size = Abs(ids) y = Gather(table, {ids}) }}")
    table = np.arange(200_000, dtype=np.float32)[:, None]
    if changed is not None:
        table[changed] = -1
    subject.graph.initializer.append(numpy_helper.from_array(table, "table"))
    return subject


def test_the_row_of_a_table_that_changed_is_asked_for():
    assert compare_models(embedding(123_456), embedding()).verdict == "different"


def test_a_changed_row_that_no_call_reaches_gives_no_pass():
    result = compare_models(embedding(123_456, "size"), embedding(None, "size"))
    assert result.verdict == "undecided"
    assert result.doubts == ("B has other values or settings in 'y', but no made-up call showed that",)
    assert compare_models(embedding(123_456, "size"), embedding(None, "size"), atol=1e6).verdict == "same"


@pytest.mark.parametrize(("value", "verdict"), [("8.0", "undecided"), ("7.00001", "same")])
def test_a_changed_entry_of_an_encoder_that_no_call_reaches_gives_no_pass(value, verdict):
    graph = """g(float[n] x) => (float[n] y) {{ count = Shape(x)
        extra = ai.onnx.ml.LabelEncoder<keys_int64s=[9999], values_floats=[{}], default_float=0.0>(count)
        y = Add(x, extra) }}"""
    assert compared(graph.format(value), graph.format("7.0")).verdict == verdict


@pytest.mark.parametrize(
    ("nodes", "ours", "theirs"),
    [
        ("far = Constant<value_int={}>() y = Mod(size, far)", 100_000, 102_400),
        ("far = Constant<value = int64[1] {{{}}}>() y = Slice(size, start, far)", 5000, 6000),
        ("far = Constant<value_int=5000>() y = Mod{}(size, far)", "<fmod=1>", ""),
    ],
    ids=["operand", "end of a slice", "default of an attribute"],
)
def test_a_changed_setting_that_no_call_reaches_gives_no_pass(nodes, ours, theirs):
    def graph(setting):
        head = "g(int64[n] x) => (int64[?] y) <int64[1] start = {0}>"
        return f"{head} {{ size = Abs(x) {nodes.format(setting)} }}"

    assert compared(graph(ours), graph(theirs)).verdict == "undecided"


@pytest.mark.parametrize(
    ("nodes", "ours", "theirs"),
    [
        ("y = Softmax<axis={}>(x)", -1, 1),
        ("y = LeakyRelu{}(x)", "<alpha=0.01>", ""),
        ("shape = Constant<value_ints=[{}, 4]>() y = Reshape(x, shape)", 0, -1),
        ("end = Constant<value_ints=[{}]>() y = Slice(x, start, end)", 2**31 - 1, 2**63 - 1),
        ("axis = Constant<value_ints=[{}]>() y = Slice(x, start, all, axis)", -1, 1),
        ("c = Constant<value_float={}>() lifted = Add(x, c) y = Sub(lifted, c)", "1.0", "1.5"),
    ],
    ids=["axis", "default", "shape", "to the end", "axis of a slice", "rounding that shows"],
)
def test_another_spelling_of_a_setting_is_no_doubt(nodes, ours, theirs):
    weights = ", int64[1] start = {0}, int64[1] all = {9}"
    result = compared(
        unary(nodes.format(ours), weights=weights), unary(nodes.format(theirs), weights=weights)
    )
    assert result.verdict in ("same", "rounding")


def test_an_input_that_a_ignores_and_b_reads_gives_no_pass():
    graph = "g(float[n] x, float heat) => (float[n] y) <float heat = {{1}}> {{ y = {} }}"
    result = compared(graph.format("Identity(x)"), graph.format("Div(x, heat)"))
    assert result.verdict == "undecided"
    assert result.doubts[0].startswith("A ignores the input 'heat' and B reads it")
    assert compared(graph.format("Div(x, heat)"), graph.format("Identity(x)")).verdict == "same"


def test_a_weight_that_was_folded_away_is_no_ignored_input():
    graph = "g(float[2] x, float[2] w) => (float[2] y) <float[2] w = {{1, 1}}> {{ y = {} }}"
    assert compared(graph.format("Identity(x)"), graph.format("Mul(x, w)")).verdict == "same"


@pytest.mark.parametrize(
    ("outputs", "nodes"),
    [
        ("float[n] y", "size = Shape(x) y = Expand(half, size)"),
        ("bool[n] y", 'y = RegexFullMatch<pattern="[0-9]+">(x)'),
        ("string[n] y", "size = Shape(x) y = Expand(word, size)"),
    ],
)
def test_outputs_that_do_not_answer_give_no_pass(outputs, nodes):
    graph = f'g(string[n] x) => ({outputs}) <float half = {{0.5}}, string word = {{"a"}}> {{ {nodes} }}'
    result = compared(graph)
    assert result.verdict == "undecided"
    assert result.doubts == ("no output answered to the made-up inputs",)
    assert compared(graph, inputs={"x": ["1"]}).verdict == "same"


@pytest.mark.parametrize(
    "graph",
    [
        "g(string[n] x) => (string[n] y) { y = Identity(x) }",
        "g(float[n] x) => (int64[1] y) { y = Shape(x) }",
        "g(float[n] x) => (float[n] y, float[n] z) { y = Sub(x, x) z = Neg(x) }",
        "g() => (float y) { y = Constant<value_float=1.0>() }",
    ],
    ids=["text", "size", "one of two", "no inputs"],
)
def test_what_counts_as_an_answer(graph):
    assert compared(graph).verdict == "same"


def test_one_call_is_enough_to_see_an_answer():
    assert compared(unary("y = Neg(x)"), samples=1).verdict == "same"


def test_an_output_that_is_never_finite_gives_no_pass():
    graph = "g(float[n] x) => (float[n] y, float[n] z) { h = Sub(x, x) y = Div(h, h) z = Neg(x) }"
    for inputs in (None, {"x": [1.0]}):
        result = compared(graph, inputs=inputs)
        assert result.verdict == "undecided"
        assert result.doubts == ("'y': no finite number was compared",)


def test_outputs_that_are_all_empty_give_no_pass():
    result = compared(unary("y = Neg(x)", "float[n]"), inputs={"x": []})
    assert result.doubts == ("every output is empty",)


def test_a_difference_stands_beside_a_doubt():
    graph = "g(float[n] x) => (float[n] y) <float c = {{{}}}> {{ h = Sub(x, x) y = Add(h, c) }}"
    result = compared(graph.format(1), graph.format(2))
    assert result.verdict == "different"
    assert result.doubts == ()


def test_a_backend_is_not_blamed_where_the_trusted_side_overflows():
    growing = unary(f"{MIXED} y = Exp(mixed)")
    assert compared(growing, backend=named("OverflowsQuietly")).verdict in ("same", "rounding")
    assert compared(growing, against=named("OverflowsQuietly")).verdict == "different"


@pytest.mark.parametrize("low", ["value = float {-inf}", "value_float = -inf"])
def test_an_infinity_that_a_mask_gives_on_purpose_is_no_overflow(low):
    head = "g(float[b,s] x, int64[b,s] mask) => (float[b,s] y) { kept = Cast<to=9>(mask)"
    masked = f"{head} low = Constant<{low}>() y = Where(kept, x, low) }}"
    assert compared(f"{head} y = Where(kept, x, x) }}", masked).verdict == "different"


def test_nan_is_outside_the_domain_of_a_model_that_stores_infinity():
    weights = ", float low = {-inf}, float far = {50}"
    roomy = f"{MIXED} size = Abs(mixed) room = Sub(far, size) "
    ours = unary(roomy + "held = Abs(room) y = Sqrt(held)", weights=weights)
    theirs = unary(roomy + "held = Max(room, low) y = Sqrt(held)", weights=weights)
    assert compared(ours, theirs).verdict == "same"


def test_nan_in_every_call_excuses_nothing():
    head = "g(float[n,4] x) => (float[n,4] y, float[n,4] z) <float far = {50}> { z = Sqrt(x) "
    theirs = head + "y = Neg(x) }"
    ours = (
        head + "size = Abs(x) room = Sub(far, size) root = Sqrt(room) no = Sub(root, root) y = Sub(no, x) }"
    )
    assert compared(ours, theirs).verdict == "different"


def test_a_call_that_the_trusted_side_refuses_is_left_out():
    assert compared(unary("y = Neg(x)", "float[1]"), against=named("RaisesOnLarge")).verdict == "same"


PAST_THE_END = "g(float[2] x) => (float[] y) { size = Shape(x) y = Gather(x, size) }"


def test_a_trusted_model_that_takes_no_made_up_call_is_not_blamed():
    result = compared("g(float[2] x) => (float[] y) { y = Neg(x) }", PAST_THE_END, locate=True)
    assert result.verdict == "undecided"
    assert result.doubts == ("B takes none of the made-up calls",)
    assert result.failure.startswith("B fails")
    assert result.cause is None


def test_a_trusted_side_that_does_not_load_is_different():
    assert compared(unary("y = Neg(x)"), against=named("RaisesAtNeg")).verdict == "different"


def test_a_failure_that_is_not_about_sizes_is_a_difference_on_the_default_backend_too():
    graph = """g(float[n] x) => (float[] y) { whole = Cast<to=7>(x) size = Abs(whole)
        y = ai.onnx.ml.OneHotEncoder<cats_int64s=[0], zeros=0>(size) }"""
    assert compared(graph, against=named("IgnoresUnknowns")).verdict == "different"


def test_two_models_do_not_disagree_on_what_is_valid():
    ours = UNCHECKED.replace("y = Add(x, total)", "y = Add(total, x)")
    assert (
        compared(ours, UNCHECKED, optimization="disable", against=named("WrapsIndices")).verdict
        == "different"
    )


def test_a_model_that_takes_no_made_up_call_is_an_error():
    with pytest.raises(ExecutionError, match="give real ones"):
        compared(PAST_THE_END)


UNCHECKED = """g(float[n,a] x, float[n,b] weights) => (float[n,a] y) <int64 first = {0}, int64 step = {1}> {
    sizes = Shape(x) count = Gather(sizes, step) more = Add(count, count) places = Range(first, more, step)
    taken = Gather<axis=1>(weights, places) total = ReduceSum(taken) y = Add(x, total) }"""


def test_the_default_backend_is_not_blamed_for_sizes_that_another_does_not_check():
    result = compared(UNCHECKED, optimization="disable", against=named("WrapsIndices"))
    assert result.verdict == "undecided"
    assert result.doubts[0].startswith("the backends disagree on which sizes are valid. A fails")
    assert result.outputs[0].verdict == "same"
    result = compared(UNCHECKED, backend=named("WrapsIndices"), against_optimization="disable")
    assert result.verdict in ("same", "rounding")
