"""The ends of a free axis: a silent cut, a failure past a length, a least size and a multiple."""

import itertools

import numpy as np
import pytest
from onnx import helper, parser

from onnxbind.auditing import _cuts, _extents
from onnxbind.workers import _trials
from tests.auditing.backends import named
from tests.auditing.models import audited, findings, observed, problems, with_weights
from tests.sessions.models import model

NUMBERS = "int64[1] zero = {0}, int64[1] one = {1}, int64 first = {0}, int64 second = {1}"
LAST = 2**63 - 1


def graph(nodes, output="float[n,?]", constants=""):
    return f"g(float[n,seq] x) => ({output} y) <{NUMBERS}{constants}> {{ {nodes} }}"


def sliced(start, end, output, then="Identity(part)"):
    constants = f", int64[1] start = {{{start}}}, int64[1] end = {{{end}}}"
    return graph(f"[cut] part = Slice(x, start, end, one) y = {then}", output, constants)


def bounds(result):
    return [(problem.kind, problem.path, problem.actual) for problem in result.problems]


def ranges(result):
    return result.observed.constraints.ranges


@pytest.mark.parametrize("length", [3, 77, 128, 5000])
def test_a_cut_that_makes_an_output_untrue_is_reported_once_with_its_length(length):
    result = audited(sliced(0, length, "float[n,seq]"))
    (problem,) = result.problems
    assert (problem.kind, problem.path, problem.node) == ("output", "y", "cut")
    assert f"uses only {length} of it" in problem.note
    assert ranges(result) == {"seq": (None, length)}
    assert observed(result)["y"] == "float[n,seq]"
    assert result.notes == []


@pytest.mark.parametrize(
    "then", ["Identity(part)", "ReduceMean(part, one)", "ReduceMax(part, one)", "ReduceMin(part, one)"]
)
@pytest.mark.parametrize(("start", "end"), [(0, 100), (-100, LAST)])
def test_a_cut_that_no_declared_shape_shows_is_a_bound(start, end, then):
    result = audited(sliced(start, end, "float[n,?]", then))
    assert problems(result) == [("bounded", "seq")]
    assert result.problems[0].actual == "at most 100"
    assert result.problems[0].node == "cut"


def test_a_cut_of_tokens_is_found_before_a_maximum():
    text = f"""g(int64[seq] ids) => (int64[1] y) <{NUMBERS}, int64[1] end = {{200}}> {{
        part = Slice(ids, zero, end) high = ReduceMax(part) low = ReduceMin(part) y = Sub(high, low) }}"""
    assert problems(audited(text)) == [("bounded", "seq")]


def test_a_cut_is_found_from_a_real_call_of_zeros():
    result = audited(sliced(0, 50, "float[n,1]", "ReduceSum(part, one)"), inputs={"x": np.zeros((1, 200))})
    assert bounds(result) == [("bounded", "seq", "at most 50")]


def test_a_cut_is_found_from_a_real_call_of_one_token():
    text = f"""g(int64[seq] ids) => (int64[1] y) <{NUMBERS}, int64[1] end = {{50}}> {{
        part = Slice(ids, zero, end) y = ReduceSum(part) }}"""
    assert bounds(audited(text, inputs={"ids": [7, 7]})) == [("bounded", "seq", "at most 50")]


def test_a_cut_is_found_behind_noise():
    then = (
        "Identity(noisy) mean = ReduceMean(part, one) noise = RandomNormalLike(mean) noisy = Add(mean, noise)"
    )
    assert bounds(audited(sliced(0, 50, "float[n,1]", then))) == [("bounded", "seq", "at most 50")]


def test_a_cut_of_one_input_is_found_beside_another_that_is_read_whole():
    text = f"""g(float[seq] x, float[seq] weights) => (float[1] y) <{NUMBERS}, int64[1] end = {{50}}> {{
        part = Slice(x, zero, end) sum = ReduceSum(part) total = ReduceSum(weights) y = Div(sum, total) }}"""
    (problem,) = audited(text).problems
    assert "uses only 50 of it in 'x'" in problem.note


@pytest.mark.parametrize(
    "cut",
    [
        "part = CenterCropPad<axes=[1]>(x, widths)",
        "parts = SplitToSequence<axis=1>(x, width) part = SequenceAt(parts, first)",
        "real = Unsqueeze(x, two) both = DFT(real, width) part = ReduceMax<keepdims=0>(both, two)",
    ],
)
def test_other_operators_cut_too(cut):
    constants = ", int64[1] widths = {40}, int64 width = {40}, int64[1] two = {2}"
    result = audited(graph(f"{cut} y = Neg(part)", constants=constants))
    assert bounds(result) == [("bounded", "seq", "at most 40")]


@pytest.mark.parametrize(("source", "length"), [("x", 100), ("joined", 99)])
def test_a_cut_has_the_length_of_its_constant_unless_a_token_was_put_first(source, length):
    """Without that token, the weights stand for a network that forgets the last few."""
    weights = np.ones(100, np.float32)
    if source == "x":
        weights[95:] = 0
    text = f"""g(float[seq] x) => (float[?] y) <{NUMBERS}, int64[1] end = {{100}}, float[1] token = {{1}}> {{
        joined = Concat<axis=0>(token, x) part = Slice({source}, zero, end)
        size = Shape(part) used = Slice(weights, zero, size) y = Mul(part, used) }}"""
    result = audited(with_weights(text, weights=weights))
    assert bounds(result) == [("bounded", "seq", f"at most {length}")]


@pytest.mark.parametrize("length", [5, 197])
def test_a_table_that_is_added_pins_the_size_though_one_is_broadcast(length):
    subject = with_weights(graph("y = Add(x, table)", "float[n,seq]"), table=np.ones(length, np.float32))
    assert bounds(audited(subject)) == [("pinned", "seq", f"only {length}")]


def test_a_kernel_of_hundreds_of_samples_needs_no_hint():
    text = "g(float[n,1,samples] x) => (float[n,1,?] y) { y = Conv<strides=[160]>(x, kernel) }"
    result = audited(with_weights(text, kernel=np.ones((1, 1, 400), np.float32)))
    assert result.ok
    assert ranges(result) == {"samples": (400, None)}


def test_a_text_that_loses_its_middle_is_cut():
    nodes = """head = Slice(x, zero, end, one) tail = Slice(x, start, last, one)
        both = Concat<axis=1>(head, tail) y = ReduceSum(both, one)"""
    constants = f", int64[1] end = {{20}}, int64[1] start = {{-50}}, int64[1] last = {{{LAST}}}"
    assert bounds(audited(graph(nodes, constants=constants))) == [("bounded", "seq", "at most 70")]


@pytest.mark.parametrize(
    ("frames", "length"),
    [("frames = Slice(x, zero, last, one, steps)", 291), ("frames = STFT(x, hop, , hop)", 300)],
)
def test_a_cut_of_frames_is_found_in_the_samples(frames, length):
    constants = (
        f", int64[1] end = {{30}}, int64[1] last = {{{LAST}}}, int64[1] steps = {{10}}, int64 hop = {{10}}"
    )
    nodes = f"{frames} part = Slice(frames, zero, end, one) y = ReduceSum<keepdims=0>(part)"
    result = audited(graph(nodes, "float", constants))
    assert bounds(result) == [("bounded", "seq", f"at most {length}")]


def test_a_limit_on_given_lengths_is_a_cut():
    text = f"""g(float[n,seq] x, int64[n] lengths) => (float[n,1] y)
        <{NUMBERS}, int64 most = {{200}}, float nothing = {{0}}> {{
        shape = Shape(x) size = Gather(shape, second) places = Range(first, size, second)
        held = Min(lengths, most) ends = Unsqueeze(held, one) inside = Less(places, ends)
        part = Where(inside, x, nothing) y = ReduceSum(part, one) }}"""
    assert bounds(audited(text)) == [("bounded", "seq", "at most 200")]


def test_a_cut_of_wide_features_that_are_padded_again_is_found():
    text = f"""g(float[seq,512] x) => (float[seq,512] y) <{NUMBERS}, int64[1] end = {{300}}> {{
        part = Slice(x, zero, end) whole = Shape<end=1>(x) kept = Shape<end=1>(part) lost = Sub(whole, kept)
        pads = Concat<axis=0>(zero, zero, lost, zero) y = Pad(part, pads) }}"""
    assert bounds(audited(text)) == [("bounded", "seq", "at most 300")]


def test_the_nearest_constant_is_blamed():
    nodes = """[wide] a = Slice(x, zero, wide, one) [cut] b = Slice(a, zero, end, one)
        [other] y = Slice(b, zero, less, zero)"""
    constants = ", int64[1] wide = {104}, int64[1] end = {100}, int64[1] less = {96}"
    result = audited(graph(nodes, "float[?,?]", constants), ranges={"n": (1, 2)})
    assert [problem.node for problem in result.problems] == ["cut"]


def test_large_outputs_are_tested_for_a_cut_only_if_they_stop_growing(monkeypatch):
    whole = sliced(0, 50, "float[n,?]", "Neg(x)")
    calls = audited(whole).calls
    monkeypatch.setattr(_cuts, "_MOST_CHEAP_ELEMENTS", 0)
    assert audited(whole).calls < calls
    assert problems(audited(sliced(0, 50, "float[n,?]"))) == [("bounded", "seq")]


def test_the_first_element_is_a_choice_beside_any_constant():
    assert findings(audited(sliced(0, 50, "float[n]", "Gather<axis=1>(part, first)"))) == []


def test_values_that_change_an_outputs_length_are_no_cut():
    text = f"""g(float[seq] x) => (float[?] y) <{NUMBERS}, int64[1] three = {{3}}, float half = {{0.5}}> {{
        unread = Slice(x, zero, three) kept = Greater(x, half) y = Compress(x, kept) }}"""
    assert findings(audited(text)) == []


def test_values_that_change_the_number_of_an_outputs_items_are_no_cut():
    text = f"""g(float[seq] x) => (seq(float[?]) y) <{NUMBERS}, int64[1] three = {{3}}, float low = {{0}}> {{
        unread = Slice(x, zero, three) kept = Greater(x, low) few = Compress(x, kept) same = Sign(few)
        y = SplitToSequence(same) }}"""
    assert findings(audited(text)) == []


def test_a_cut_is_not_blamed_for_an_output_that_is_untrue_anyway():
    result = audited(sliced(0, 100, "float[n,7]"))
    assert problems(result) == [("bounded", "seq"), ("output", "y")]


@pytest.mark.parametrize(("start", "end"), [(0, LAST), (0, 2**31 - 1), (0, 1), (0, 2), (-1, LAST)])
def test_a_sentinel_or_a_choice_of_one_element_is_no_bound(start, end):
    assert findings(audited(sliced(start, end, "float[n,?]"))) == []


@pytest.mark.parametrize("pool", ["ReduceMax", "ReduceMean", "ReduceMin"])
def test_pooling_beside_a_cut_of_another_axis_is_no_cut(pool):
    result = audited(f"""g(float[seq,6] x) => (float[1,3] y) <{NUMBERS}, int64[1] three = {{3}}> {{
        part = Slice(x, zero, three, one) y = {pool}(part, zero) }}""")
    assert findings(result) == []


def test_a_model_that_reads_only_shapes_has_no_cut():
    assert findings(audited(sliced(0, 50, "int64", "Size(part)"))) == []


def test_a_cut_that_the_signature_states_is_no_problem():
    assert findings(audited(sliced(0, 128, "float[n,seq]"), ranges={"seq": (1, 128)})) == []
    assert findings(audited(sliced(0, 128, 'float[n,"min(seq, 128)"]'))) == []
    assert audited(sliced(0, 128, 'float[n,"min(seq, 200)"]')).problems


@pytest.mark.parametrize("stated", [129, 140, 1000])
def test_a_stated_range_past_the_cut_is_untrue(stated):
    result = audited(sliced(0, 128, "float[n,?]"), ranges={"seq": (1, stated)})
    assert bounds(result) == [("bounded", "seq", "at most 128")]
    assert result.problems[0].expected == f"a size up to {stated}"
    assert ranges(result) == {"seq": (1, 128)}


def test_an_output_that_is_cut_beside_one_that_is_whole():
    result = audited(f"""g(float[seq] x) => (float[seq] y, float[seq] z)
        <{NUMBERS}, int64[1] end = {{50}}> {{
        y = Slice(x, zero, end) z = Neg(x) }}""")
    assert problems(result) == [("output", "y")]
    assert observed(result)["y"] == 'float["min(seq, 50)"]'


SIZE = "size = Shape<start=1>(x)"
CUTS = {
    "constant node": "end = Constant<value_ints=[300]>() y = Slice(x, zero, end, one)",
    "tensor node": "end = Constant<value=int64[1] {300}>() y = Slice(x, zero, end, one)",
    "computed": "half = Constant<value_ints=[150]>() end = Add(half, half) y = Slice(x, zero, end, one)",
    "product": "a = Constant<value_ints=[15]>() b = Constant<value_ints=[20]>() end = Mul(a, b)"
    " y = Slice(x, zero, end, one)",
    "min": f"{SIZE} most = Constant<value_ints=[300]>() end = Min(size, most) y = Slice(x, zero, end, one)",
    "clip": f"{SIZE} most = Constant<value_int=300>() end = Clip(size, , most) y = Slice(x, zero, end, one)",
    "float min": f"""{SIZE} most = Constant<value_float=300.0>() real = Cast<to=1>(size)
        less = Min(real, most) end = Cast<to=7>(less) y = Slice(x, zero, end, one)""",
    "range": f"""{SIZE} most = Constant<value_int=300>() all = Range(first, most, second)
        places = Slice(all, zero, size) y = Gather<axis=1>(x, places)""",
    "mask": f"""{SIZE} count = Squeeze(size) most = Constant<value_int=300>()
        all = Range(first, count, second) inside = Less(all, most)
        kept = Cast<to=1>(inside) y = Mul(x, kept)""",
    "subgraph": """c = Constant<value=bool {1}>() y = If(c) <
        then_branch = a() => (float[?,?] p) <int64[1] end = {300}> { p = Slice(x, zero, end, one) },
        else_branch = b() => (float[?,?] q) { q = Neg(x) }>""",
}


@pytest.mark.parametrize("name", CUTS)
def test_a_cut_is_found_wherever_its_constant_stands(name):
    assert bounds(audited(graph(CUTS[name]))) == [("bounded", "seq", "at most 300")]


def test_a_cut_in_a_function_is_found():
    subject = model(graph("end = Constant<value_ints=[300]>() y = local.Head(x, zero, end, one)"))
    subject.opset_import.append(helper.make_opsetid("local", 1))
    text = '<domain: "local", opset_import: ["": 21]> Head(x, a, b, c) => (y) { y = Slice(x, a, b, c) }'
    subject.functions.append(parser.parse_function(text))
    assert bounds(audited(subject)) == [("bounded", "seq", "at most 300")]


def test_a_cut_in_an_attribute_of_an_old_opset_is_found():
    subject = model(graph("y = Slice<starts=[0], ends=[300], axes=[1]>(x)"), opset=9)
    assert bounds(audited(subject)) == [("bounded", "seq", "at most 300")]


def test_a_cut_after_a_stride_is_found_at_the_length_of_the_input():
    result = audited(f"""g(float[1,1,seq] x) => (float[1,1,?] y) <{NUMBERS}, int64[1] end = {{50}}> {{
        frames = AveragePool<kernel_shape=[16], strides=[16]>(x) two = Add(one, one)
        y = Slice(frames, zero, end, two) }}""")
    assert bounds(result) == [("bounded", "seq", "at most 800")]


def test_a_model_that_picks_its_first_frame_gets_a_note():
    result = audited(f"""g(float[1,6,seq] x) => (float[1,3] y) <{NUMBERS}, int64[1] three = {{3}}> {{
        part = Slice(x, zero, three, one) frames = AveragePool<kernel_shape=[7], pads=[0, 6]>(part)
        y = Gather<axis=2>(frames, first) }}""")
    assert findings(result) == ["only the first 7 of seq were seen to change an output"]


def test_what_lies_past_a_given_length_is_no_cut():
    result = audited(f"""g(float[4,seq] x, int64[4] lengths) => (float[4,1] y)
        <{NUMBERS}, int64[1] four = {{4}}> {{
        rows = Slice(x, zero, four) {SIZE} count = Squeeze(size) places = Range(first, count, second)
        column = Unsqueeze(lengths, one) inside = Less(places, column) mask = Cast<to=1>(inside)
        kept = Mul(rows, mask) y = ReduceSum(kept, one) }}""")
    assert findings(result) == []


def test_the_top_k_of_at_most_so_many_makes_an_output_untrue_but_ignores_nothing():
    nodes = f"{SIZE} most = Constant<value_ints=[300]>() k = Min(size, most) y, places = TopK(x, k)"
    assert findings(audited(graph(nodes))) == []
    result = audited(graph(nodes, "float[n,seq]"))
    assert problems(result) == [("output", "y")]
    assert observed(result)["y"] == 'float[n,"min(seq, 300)"]'


TABLES = {
    "slice": f"{SIZE} part = Slice(table, zero, size, one) [use] y = Mul(x, part)",
    "shifted": f"""{SIZE} count = Squeeze(size) places = Range(first, count, second) same = Abs(places)
        [use] part = Gather<axis=1>(table, same) y = Mul(x, part)""",
    "counted": """ones = Equal(x, x) whole = Cast<to=7>(ones) places = CumSum<exclusive=1>(whole, second)
        row = Squeeze(table) [use] y = Gather(row, places)""",
}


@pytest.mark.parametrize("name", TABLES)
def test_a_failure_past_a_stored_table_is_a_bound(name):
    result = audited(with_weights(graph(TABLES[name]), table=np.ones((1, 700), np.float32)))
    assert bounds(result) == [("bounded", "seq", "at most 700")]
    assert result.problems[0].node == "use"
    assert result.problems[0].expected == "any size"
    assert "seq = 701" in result.problems[0].note
    assert ranges(result)["seq"] == (None, 700)
    assert result.notes == []


def test_a_bound_is_found_from_a_real_call_that_fills_the_table():
    subject = with_weights(graph(TABLES["slice"]), table=np.ones((1, 20), np.float32))
    result = audited(subject, inputs={"x": np.ones((1, 20))})
    assert bounds(result) == [("bounded", "seq", "at most 20")]


def test_a_bound_on_an_unnamed_axis_gives_it_a_name():
    result = audited(sliced(0, 50, "float[n,1]", "ReduceSum(part, one)").replace("seq", "?"))
    assert observed(result)["x"] == 'float[n,"x[1]"]'
    assert ranges(result) == {"x[1]": (None, 50)}


def test_a_bound_is_not_stated_under_the_name_of_an_input():
    assert ranges(audited(sliced(0, 50, "float[n,?]").replace("seq", "x"))) == {}


def test_the_width_of_a_layer_and_the_rows_of_an_embedding_are_not_tried():
    subject = with_weights(
        """g(int64[n] ids) => (float[n,900] y) { size = Shape(ids) flat = Reshape(ids, size)
        vectors = Gather(words, flat) y = MatMul(vectors, layer) }""",
        words=np.ones((5000, 1), np.float32),
        layer=np.ones((1, 900), np.float32),
    )
    assert audited(subject).calls <= 8


def test_a_constant_that_is_too_large_to_try_is_a_note(monkeypatch):
    monkeypatch.setattr(_trials, "_MOST_ELEMENTS", 200)
    result = audited(sliced(0, 1000, "float[n,seq]"), ranges={"n": (1, 2)})
    assert result.ok
    assert result.notes == [
        "seq was tried only up to 129, for time or size, and not past the 1000 of the Slice node 'cut'"
    ]


def test_the_calls_stop_growing_when_the_outputs_are_large(monkeypatch):
    monkeypatch.setattr(_extents, "_MOST_OUTPUT_ELEMENTS", 100)
    assert "seq was tried only up to 129" in str(audited(sliced(0, 1000, "float[n,seq]")).notes)


@pytest.mark.parametrize(("growth", "ok"), [(1, False), (4, True)])
def test_the_calls_stop_growing_when_they_get_slower(monkeypatch, growth, ok):
    durations = itertools.chain.from_iterable((0, 10 * growth**count) for count in itertools.count())
    monkeypatch.setattr(_extents, "monotonic", lambda: next(durations))
    assert audited(sliced(0, 1000, "float[n,seq]")).ok == ok


def test_a_lack_of_memory_is_no_bound():
    subject = "g(float[n] x) => (float[n] y) <int64[1] a = {0}, int64[1] b = {500}> { y = Slice(x, a, b) }"
    result = audited(subject, backend=named("HasLittleMemory"))
    assert result.ok
    assert "tried only up to 65" in result.notes[0]


def test_a_failure_of_no_known_cause_past_a_size_is_undecided():
    result = audited("g(float[n] x) => (float[n] y) { y = Neg(x) }", backend=named("RefusesOver20"))
    assert result.problems == []
    assert result.undecided[0].startswith("whether n can be over 20")
    assert ranges(result) == {}


def test_a_least_size_is_a_note():
    result = audited(graph("y, places = TopK(x, k)", "float[n,50]", ", int64[1] k = {50}"))
    (note,) = findings(result)
    assert note.startswith("seq must be at least 50: with n = 2, seq = 49")
    assert ranges(result) == {"seq": (50, None)}


def test_a_least_size_joins_the_stated_range():
    result = audited(
        graph("y, places = TopK(x, k)", "float[n,5]", ", int64[1] k = {5}"), ranges={"seq": (1, 60)}
    )
    assert ranges(result) == {"seq": (5, 60)}


def u_net(levels, *, rounds_up=False):
    """It halves an image so many times, and adds each level to the doubled one below."""
    nodes = []
    for level in range(levels):
        pool = f"MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode={int(rounds_up)}>"
        nodes.append(f"down{level + 1} = {pool}(down{level})")
    nodes.append(f"up{levels} = Identity(down{levels})")
    for level in reversed(range(levels)):
        nodes.append(f"big{level} = Resize(up{level + 1}, , twice) up{level} = Add(big{level}, down{level})")
    return f"""g(float[batch,1,h,w] down0) => (float[batch,1,h,w] up0) <float[4] twice = {{1, 1, 2, 2}}> {{
        {" ".join(nodes)} }}"""


@pytest.mark.parametrize("rounds_up", [False, True])
@pytest.mark.parametrize("levels", [3, 5])
def test_the_multiple_of_a_u_net_is_found(levels, rounds_up):
    result = audited(u_net(levels, rounds_up=rounds_up))
    assert result.ok
    assert result.observed.constraints.multiples == {"h": 2**levels, "w": 2**levels}
    assert result.notes[0].startswith(f"h must be a multiple of {2**levels}: ")
    assert observed(result)["up0"] == "float[batch,1,h,w]"
    assert result.undecided == []
    assert ranges(result) == {}


def test_a_multiple_is_found_where_nearby_sizes_work_too():
    """As in a text detector, whose first two halvings are undone with nothing to match."""
    first = "g(float[batch,1,h,w] x) => (float[batch,1,?,?] up0)"
    stem = "down0 = MaxPool<kernel_shape=[4,4], strides=[4,4], ceil_mode=1>(x) down1 ="
    text = first + u_net(3, rounds_up=True).split("up0)", 1)[1].replace("down1 =", stem)
    assert audited(text).observed.constraints.multiples == {"h": 32, "w": 32}


def framed(width, then="Identity(frames)"):
    constants = f", int64[3] shape = {{0, -1, {width}}}, int64[1] end = {{10}}"
    return graph(f"frames = Reshape(x, shape) y = {then}", "float[n,?,?]", constants)


@pytest.mark.parametrize("width", [2, 3, 14, 37, 160])
def test_the_multiple_of_a_reshape_is_found(width):
    result = audited(framed(width))
    assert result.ok
    assert result.observed.constraints.multiples == {"seq": width}


def test_a_multiple_is_found_from_a_real_call_that_is_a_larger_one():
    result = audited(framed(14), inputs={"x": np.ones((1, 224))})
    assert result.observed.constraints.multiples == {"seq": 14}


def test_the_outputs_are_observed_at_the_multiples():
    loose = u_net(3, rounds_up=True).replace("float[batch,1,h,w] up0", "float[?,1,?,?] up0")
    assert observed(audited(loose))["up0"] == "float[batch,1,h,w]"


def test_a_stated_multiple_is_kept_to():
    result = audited(u_net(5), multiples={"h": 32, "w": 32})
    assert findings(result) == []
    assert result.working_calls > 5


def test_a_stated_multiple_that_is_too_small_is_corrected():
    result = audited(framed(12), multiples={"seq": 4})
    assert result.observed.constraints.multiples == {"seq": 12}
    assert result.notes[0].startswith("seq must be a multiple of 12")


def test_a_multiple_and_a_cut_are_found_together():
    result = audited(framed(16, "Slice(frames, zero, end, one)"))
    assert bounds(result) == [("bounded", "seq", "at most 160")]
    assert result.observed.constraints.multiples == {"seq": 16}


def test_sizes_that_follow_no_known_rule_are_undecided_and_not_pinned():
    """It takes 21, 37, 53 and so on, as an unpadded U-Net takes 572 and 588."""
    text = f"""g(float[n] x) => (float[?,16] y) <int64[1] five = {{5}}, int64[1] end = {{{LAST}}},
        int64[2] shape = {{-1, 16}}> {{ rest = Slice(x, five, end) y = Reshape(rest, shape) }}"""
    result = audited(text, dims={"n": 21})
    assert result.problems == []
    assert result.undecided[0].startswith("which sizes n takes")
