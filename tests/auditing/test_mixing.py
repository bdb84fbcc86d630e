"""Whether the rows of a batch change one another."""

import numpy as np
import pytest
from onnx import helper, parser, save_model

from onnxbind.auditing import audit
from tests.auditing.models import audited, findings, problems, with_weights
from tests.sessions.models import model
from tests.training.tuning.exports import path_of

NUMBERS = """int64[1] zero = {0}, int64[1] one = {1}, int64[1] back = {-1}, int64 first = {0},
    int64[1] far = {-9223372036854775807}, float little = {0.002},
    int64[2] pairs = {-1, 2}, int64[2] fours = {-1, 4}"""


def graph(nodes, output="float[batch,4] y", inputs="float[batch,4] x"):
    return f"g({inputs}) => ({output}) <{NUMBERS}> {{ {nodes} }}"


def mixers(result):
    return [(problem.path, problem.node) for problem in result.problems if problem.kind == "mixed"]


CENTRED = "h = Tanh(x) [mix] mean = ReduceMean(h, zero) c = Sub(h, mean) y = Neg(c)"
MIXING = {
    "mean": CENTRED,
    "softmax": "h = Neg(x) [mix] s = Softmax<axis=0>(h) y = Neg(s)",
    "maximum": "[mix] top = ReduceMax(x) y = Div(x, top)",
    "minimum": "[mix] low = ReduceMin(x, zero) y = Sub(x, low)",
    "running sum": "[mix] y = CumSum(x, first)",
    "running sum backwards": "[mix] y = CumSum<reverse=1>(x, first)",
    "reversal": "[mix] y = Slice(x, back, far, zero, back)",
    "first row": "[mix] head = Gather(x, zero) y = Add(x, head)",
    "slight": "[mix] mean = ReduceMean(x, zero) part = Mul(mean, little) y = Add(x, part)",
    "merged axis": "h = Reshape(x, pairs) [mix] s = Softmax<axis=0>(h) y = Reshape(s, fours)",
    "floor under the loudest": """[mix] top = ReduceMax(x) gap = Constant<value_float=8.0>()
        floor = Sub(top, gap) y = Max(x, floor)""",
    "number of rows": "[mix] rows = Shape<end=1>(x) count = Cast<to=1>(rows) y = Div(x, count)",
}


@pytest.mark.parametrize("name", MIXING)
def test_rows_that_mix_are_found_with_the_node(name):
    result = audited(graph(MIXING[name]))
    assert problems(result) == [("mixed", "batch")]
    assert result.problems[0].node == "mix"
    assert "node 'mix'" in result.problems[0].note
    assert ("the number of rows" in result.problems[0].note) == (name == "number of rows")
    assert result.notes == []


INDEPENDENT = {
    "softmax": "y = Softmax<axis=1>(x)",
    "merged axis": "h = Reshape(x, pairs) s = Softmax<axis=1>(h) y = Reshape(s, fours)",
    "shift that cancels": "top = ReduceMax(x) h = Sub(x, top) y = Softmax<axis=1>(h)",
    "not a number": "y = Log(x)",
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_pass(name):
    assert findings(audited(graph(INDEPENDENT[name]))) == []


@pytest.mark.parametrize(
    ("dim", "ok"), [("batch_size", False), ("input_batch", False), ("n", True), ("?", True)]
)
def test_only_an_axis_that_is_named_as_a_batch_is_held_to_it(dim, ok):
    assert audited(graph(CENTRED).replace("batch", dim)).ok == ok


def test_an_input_that_is_called_batch_names_no_axis():
    assert audited("g(float[?] batch) => (float[?] y) { y = Softmax(batch) }").ok


def test_a_denotation_names_a_batch():
    subject = model(graph(CENTRED).replace("batch", "n"))
    subject.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    assert mixers(audited(subject)) == [("n", "mix")]


def test_an_axis_that_is_tied_to_the_batch_has_its_rows_too():
    inputs = "float[batch,4] x, float[?,4] w"
    assert mixers(audited(graph("y = Add(x, w)", inputs=inputs))) == []
    assert mixers(audited(graph("[mix] s = Softmax<axis=0>(w) y = Add(x, s)", inputs=inputs))) == [
        ("batch", "mix")
    ]


@pytest.mark.parametrize(("axis", "expected"), [(0, []), (1, [("batch", "mix")])])
def test_the_batch_need_not_come_first(axis, expected):
    text = graph(f"t = Transpose(x) [mix] y = Softmax<axis={axis}>(t)", "float[4,batch] y")
    assert mixers(audited(text)) == expected
    text = graph(f"[mix] y = Softmax<axis={axis}>(x)", "float[4,batch] y", "float[4,batch] x")
    assert mixers(audited(text)) == expected


def test_an_output_with_no_batch_axis_may_sum_the_rows():
    assert (
        findings(
            audited(graph("y = Neg(x) total = ReduceSum(x, zero)", "float[batch,4] y, float[1,4] total"))
        )
        == []
    )


def test_a_table_of_pairs_of_rows_is_no_mixing():
    assert findings(audited(graph("t = Transpose(x) y = MatMul(x, t)", "float[batch,batch] y"))) == []


def test_what_the_rows_share_stays_the_same():
    assert findings(audited(graph("y = Add(x, w)", inputs="float[batch,4] x, float[4] w"))) == []


def test_padding_to_the_longest_row_is_no_mixing():
    nodes = """size = Abs(x) top = ReduceMax(size) whole = Cast<to=7>(top) flat = Reshape(whole, one)
        pads = Concat<axis=0>(zero, zero, zero, flat) y = Pad(x, pads)"""
    assert findings(audited(graph(nodes, "float[batch,?] y"))) == []


@pytest.mark.parametrize("order", ["Identity", "Transpose"])
def test_an_output_may_merge_the_batch_with_another_axis(order):
    merged = f"t = {order}(s) y = Reshape(t, back)"
    assert findings(audited(graph(f"s = Softmax<axis=1>(x) {merged}", "float[?] y"))) == []
    assert mixers(audited(graph(f"[mix] s = Softmax<axis=0>(x) {merged}", "float[?] y"))) == [
        ("batch", "mix")
    ]


@pytest.mark.parametrize("width", [1, 2, 3])
def test_an_output_whose_length_follows_the_values_has_no_rows(width):
    nodes = "flat = Reshape(x, back) kept = Greater(flat, little) y = Compress(flat, kept)"
    assert findings(audited(graph(nodes, "float[?] y", f"float[batch,{width}] x"))) == []


@pytest.mark.parametrize("given", ["int64[batch,4] mask", "int64[batch,1] lengths"])
def test_a_row_that_takes_the_padding_of_another_is_found(given):
    nodes = f"[mix] head = Gather({given.split()[1]}, zero) w = Cast<to=1>(head) y = Mul(x, w)"
    text = graph(nodes, inputs=f"float[batch,4] x, {given}").replace("int64[batch,1]", "int64[batch]")
    assert mixers(audited(text)) == [("batch", "mix")]


def test_labels_that_mix_are_found():
    nodes = "[mix] mean = ReduceMean(x, zero) y = Greater(x, mean)"
    assert mixers(audited(graph(nodes, "bool[batch,4] y"))) == [("batch", "mix")]


def test_the_rows_of_a_zipmap_are_compared():
    nodes = "[mix] s = Softmax<axis=0>(x) y = ai.onnx.ml.ZipMap<classlabels_int64s=[1,2,3,4]>(s)"
    assert mixers(audited(graph(nodes, "seq(map(int64, float)) y"))) == [("batch", "mix")]


@pytest.mark.parametrize(("axis", "count"), [(0, 1), (1, 0)])
def test_the_items_of_sequences_have_rows(axis, count):
    nodes = f"h = SequenceAt(x, first) s = Softmax<axis={axis}>(h) y = SequenceConstruct(s)"
    assert len(audited(graph(nodes, "seq(float[batch,4]) y", "seq(float[batch,4]) x")).problems) == count


def test_a_random_output_is_a_note_and_hides_no_other():
    noise = "noise = RandomNormalLike(x) z = Add(x, noise)"
    outputs = "float[batch,4] z, float[batch,4] y"
    result = audited(graph(f"{noise} y = Neg(x)", outputs))
    assert findings(result) == ["the rows of 'z' are random, and were compared without the noise"]
    assert mixers(audited(graph(f"{noise} {CENTRED}", outputs))) == [("batch", "mix")]


@pytest.mark.parametrize(
    "noise",
    [
        "n = RandomNormalLike<scale=2.0>(h) y = Add(h, n)",
        "n = RandomUniform<shape=[4]>() y = Mul(h, n)",
        "half = Constant<value_float=0.5>() on = Constant<value=bool {1}>() y = Dropout(h, half, on)",
    ],
)
def test_noise_neither_hides_mixing_nor_passes_for_it(noise):
    assert mixers(audited(graph(f"[mix] h = Softmax<axis=0>(x) {noise}"))) == [("batch", "mix")]
    assert audited(graph(f"h = Softmax<axis=1>(x) {noise}")).ok


@pytest.mark.parametrize(
    "given", ["int64[batch,4] mask", "int64[batch] lengths", "uint8[batch,3,32,32] image"]
)
def test_a_maximum_that_every_full_row_holds_is_found(given):
    name = given.split()[1]
    over = "c, zero" if name == "mask" else "c"
    nodes = f"c = Cast<to=1>({name}) [mix] top = ReduceMax<keepdims=0>({over}) y = Mul(x, top)"
    result = audited(graph(nodes, inputs=f"float[batch,4] x, {given}"))
    assert mixers(result) == [("batch", "mix")]


@pytest.mark.parametrize("name", ["inputBatchSize", "minibatch", "bs"])
def test_other_spellings_of_a_batch_are_tested(name):
    result = audited(graph(CENTRED, f"float[{name},4] y", f"float[{name},4] x"))
    assert mixers(result) == [(name, "mix")]


def test_a_difference_behind_a_random_node_may_be_chance_though_a_second_call_agrees():
    nodes = """never = Sub(x, x) noise = Bernoulli(never) rare = Cast<to=9>(noise)
        s = Softmax<axis=0>(x) h = Where(rare, s, s) y = SequenceConstruct(h)"""
    result = audited(graph(nodes, "seq(float[batch,4]) y"))
    assert findings(result) == ["the rows of 'y[0]' are random, and were not compared"]


def test_an_output_that_loses_its_batch_axis_at_one_row_has_no_rows():
    assert findings(audited(graph("y = Squeeze(x)", "float[] y"))) == []


def test_a_call_with_other_rows_may_fail():
    """Only the loud rows leave the table."""
    nodes = "row = Cast<to=7>(x) table = Constant<value_floats=[1.0, 2.0, 3.0]>() y = Gather(table, row)"
    assert findings(audited(graph(nodes), inputs={"x": np.zeros((1, 4))})) == []


def test_rows_are_undecided_if_no_row_works_alone():
    """Two rows must differ, or the divisor is 0. The least batch is two, so one row is given twice."""
    nodes = """high = ReduceMax(x, zero) low = ReduceMin(x, zero) differ = Greater(high, low)
        divisor = Cast<to=7>(differ) unit = Div(divisor, divisor) real = Cast<to=1>(unit) y = Mul(x, real)"""
    result = audited(graph(nodes), ranges={"batch": (2, 8)})
    assert result.undecided == ["whether the rows of batch mix, as no call with others works"]


def test_a_mask_of_rows_is_not_padded():
    nodes = "w = Cast<to=1>(mask) y = Mul(x, w)"
    text = graph(nodes, "float[batch] y", "float[batch] x, int64[batch] mask")
    assert findings(audited(text)) == []


def test_the_second_setting_of_a_switch_runs_the_model_itself():
    branch = "b() => (float[?,4] {0}) {{ {0} = Neg(s) }}"
    nodes = f"""[mix] s = Softmax<axis=0>(x)
        y = If(use) <then_branch = {branch.format("p")}, else_branch = {branch.format("q")}>"""
    result = audited(graph(nodes, inputs="float[batch,4] x, bool use"))
    assert mixers(result) == [("batch", "mix")]
    assert result.undecided == []


@pytest.mark.parametrize("real", [np.zeros((1, 4)), np.ones((3, 4))])
def test_mixing_is_found_from_a_real_call_whose_rows_are_alike(real):
    assert mixers(audited(graph(MIXING["maximum"]), inputs={"x": real})) == [("batch", "mix")]


def test_rows_keep_to_a_stated_multiple_and_range():
    assert mixers(audited(graph(CENTRED), multiples={"batch": 8})) == [("batch", "mix")]
    assert mixers(audited(graph(CENTRED), ranges={"batch": (1, 2)})) == [("batch", "mix")]
    assert findings(audited(graph(CENTRED), ranges={"batch": (1, 1)})) == []


def test_other_rows_keep_to_a_stated_range():
    """Only a value outside the range would move the maximum."""
    nodes = "top = ReduceMax(x) unit = Cast<to=1>(one) scale = Max(top, unit) y = Div(x, scale)"
    assert findings(audited(graph(nodes), ranges={"x": (0, 1)})) == []
    assert mixers(audited(graph(nodes)))


def test_rows_are_undecided_if_no_other_row_works():
    text = """g(int64[batch] code) => (float[batch] y) <float[1] table = {2}, int64 known = {16000}> {
        gap = Sub(code, known) row = Mul(gap, gap) y = Gather(table, row) }"""
    result = audited(text, inputs={"code": [16000]})
    assert result.undecided == ["whether the rows of batch mix, as no call with others works"]


def test_a_batch_that_another_size_is_computed_from_is_a_note():
    result = audited(
        graph("h = Reshape(w, fours) y = Add(x, h)", inputs='float[batch,4] x, float["4*batch"] w')
    )
    assert findings(result) == ["the rows of batch were not compared, as another size is computed from it"]


def test_a_step_that_rounding_could_tip_is_no_mixing():
    """The number of rows moves a value by its last bits, as another kernel would."""
    nodes = """rows = Shape<end=1>(x) count = Cast<to=1>(rows) tiny = Constant<value_float=1e-6>()
        middle = Constant<value_float=0.9999975>() shift = Mul(count, tiny) edge = Add(middle, shift)
        nothing = Sub(x, x) near = Add(nothing, edge) y = Floor(near)"""
    assert findings(audited(graph(nodes))) == []


STEPS = np.random.default_rng(0).integers(-100, 100, (4, 4)).astype(np.int8)
PRODUCT = "q, scale, point = DynamicQuantizeLinear(x) p = MatMulInteger(q, w, point) f = Cast<to=1>(p)"
QUANTISED = {
    "plain": f"{PRODUCT} h = Mul(f, scale)",
    "fused": "h = com.microsoft.DynamicQuantizeMatMul(x, w, little)",
    "spelled out": """size = Abs(x) top = ReduceMax<keepdims=0>(size) by = Constant<value_float=127.0>()
        scale = Div(top, by) point = Constant<value=int8 {0}>()
        q = QuantizeLinear(x, scale, point) h = DequantizeLinear(q, scale, point)""",
    "subgraph": f"""c = Constant<value=bool {{1}}>() h = If(c) <
        then_branch = a() => (float[?,4] r) {{ {PRODUCT} r = Mul(f, scale) }},
        else_branch = b() => (float[?,4] n) {{ n = Neg(x) }}>""",
    "lstm": """steps = Unsqueeze(x, zero) point = Constant<value=int8[1] {0}>()
        scale = Unsqueeze(little, zero)
        all, last = com.microsoft.DynamicQuantizeLSTM<hidden_size=4>(
            steps, gates, gates, , , , , , scale, point, scale, point)
        h = Squeeze(last, zero)""",
}


def quantised(name, then):
    return with_weights(graph(f"{QUANTISED[name]} {then}"), w=STEPS, gates=np.tile(STEPS, 4)[None])


@pytest.mark.parametrize("name", QUANTISED)
def test_dynamic_quantisation_is_a_note(name):
    (note,) = findings(audited(quantised(name, "y = Neg(h)")))
    assert "dynamic quantisation" in note


@pytest.mark.parametrize("name", QUANTISED)
def test_a_slight_mixing_is_found_beside_dynamic_quantisation(name):
    then = "[mix] mean = ReduceMean(h, zero) part = Mul(mean, little) y = Add(h, part)"
    assert mixers(audited(quantised(name, then))) == [("batch", "mix")]


def test_a_quantiser_that_moves_no_row_is_no_note():
    nodes = "q, scale, point = DynamicQuantizeLinear(little) y = Add(x, scale)"
    assert findings(audited(graph(nodes))) == []


def test_a_static_quantiser_is_not_said_to_mix_rows():
    nodes = "q = QuantizeLinear(x, little) h = DequantizeLinear(q, little) [mix] y = CumSum(h, first)"
    result = audited(graph(nodes))
    assert mixers(result) == [("batch", "mix")]
    assert result.notes == []


def test_a_scale_for_each_row_hides_no_mixing():
    nodes = """size = Abs(x) top = ReduceMax<keepdims=0>(size, one) by = Constant<value_float=255.0>()
        [mix] sums = CumSum(top, first) scale = Div(sums, by)
        q = QuantizeLinear<axis=0>(size, scale) y = Cast<to=1>(q)"""
    assert mixers(audited(graph(nodes))) == [("batch", "mix")]


def test_a_quantiser_in_a_function_is_a_note():
    subject = model(graph("y = local.Rounded(x)"))
    subject.opset_import.append(helper.make_opsetid("local", 1))
    function = """<domain: "local", opset_import: ["": 21]> Rounded(x) => (y) {
        q, scale, point = DynamicQuantizeLinear(x) y = DequantizeLinear(q, scale, point) }"""
    subject.functions.append(parser.parse_function(function))
    (note,) = findings(audited(subject))
    assert "dynamic quantisation" in note


def test_the_node_is_found_in_a_model_with_external_data(tmp_path):
    subject = quantised("plain", "[mix] y = CumSum(h, first)")
    save_model(subject, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert mixers(audit(tmp_path / "m.onnx")) == [("batch", "mix")]


def test_a_quantiser_keeps_the_scale_of_small_values():
    text = graph(f"{PRODUCT} h = Mul(f, scale) [mix] y = CumSum(h, first)")
    assert mixers(audited(with_weights(text, w=STEPS), ranges={"x": (-0.001, 0.001)})) == [("batch", "mix")]


def test_a_quantised_export_gets_only_the_note():
    (note,) = findings(audit(path_of("bert_ts_int8dyn")))
    assert "dynamic quantisation" in note
