"""How the rounding of a model is read from its graph, and measured on its shaken copy."""

from functools import partial

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnxbind.comparing._measure import Outline, Precision, Run, judge_coarsely, pair_up, rounded_sources
from onnxbind.comparing._measure._shaking import edges, shaken
from onnxbind.comparing._measure._spread import Spread
from onnxbind.conformance import compare_models
from tests.comparing.models import EPSILON, ON_REFERENCE, compared
from tests.sessions.models import model, session

HALF = 2.0**-10


def allowed(graph, backend=None, **call):
    """How far rounding may move each element of `y`, in epsilons of float32."""
    subject = model(graph) if isinstance(graph, str) else graph
    call = {name: np.asarray(value, getattr(value, "dtype", np.float32)) for name, value in call.items()}
    outputs = dict(session(subject, backend).run(call))
    run = Run(subject, [call], [outputs], lambda copy: session(copy, backend).run)
    spread = Spread(run, ["y"], partial(shaken, Outline(subject), ["y"]))
    spread.measure([0], 60)
    return spread.allowed("y", pair_up([outputs["y"]], [outputs["y"]])) / EPSILON


def of_x(nodes, weights="", declared="float[n]"):
    return f"g({declared} x) => (float[] y) <float two = {{2}}{weights}> {{ {nodes} }}"


@pytest.mark.parametrize(
    ("nodes", "epsilons"),
    [
        ("y = Mul(x, two)", 32 * 6),
        ("y = ReduceSum(x)", 128 * 3),
        ("y = Abs(x)", 0),
        ("y = Floor(x)", 0),
        ("y = Pow(x, two)", 32 * 18),
        ("exponent = Add(two, two) size = Neg(x) y = Pow(size, exponent)", 32 * 4 * 81),
        ("w = Mul(two, two) y = Mul(x, w)", 32 * 12 * 2**0.5),
        ("same = Cast<to=1>(x) y = Abs(same)", 0),
        ("wide = Cast<to=11>(x) y = Cast<to=1>(wide)", 32 * 3),
        ("whole = Cast<to=7>(x) y = Cast<to=1>(whole)", 0),
        ("q = Cast<to=3>(x) y = DequantizeLinear(q, two)", 0),
        ("q, step, zero = DynamicQuantizeLinear(x) y = Identity(step)", 0),
    ],
)
def test_each_operand_that_a_node_rounds_is_off_by_a_stated_share(nodes, epsilons):
    assert allowed(of_x(nodes), x=[3]) == pytest.approx([epsilons], rel=0.25)


def test_a_double_is_off_by_epsilons_of_its_own():
    graph = "g(double[1] x) => (double[1] y) { y = ReduceSum(x) }"
    assert allowed(graph, x=np.float64([3])) == pytest.approx([128 * 3 * 2.0**-29], rel=0.25, abs=0)


def test_a_classical_node_rounds_a_double_as_a_float32():
    graph = """g(double[1,1] x) => (double[1,1] y) {
        y = ai.onnx.ml.Scaler<offset=[0.0], scale=[1.0]>(x) }"""
    assert allowed(graph, "reference", x=np.float64([[3]])) == pytest.approx([32 * 3], rel=0.25)


def test_a_mask_stays_exact_through_a_cast_from_double():
    graph = "g(double[2] x) => (float[2] y) { y = Cast<to=1>(x) }"
    assert allowed(graph, x=np.float64([1, 2])) == pytest.approx([0, 64], rel=0.25)


def test_a_result_in_half_precision_is_off_though_its_terms_average_out():
    graph = "g(float16[n] x) => (float16[1] y) { y = ReduceMean(x) }"
    found = allowed(graph, "reference", x=np.full(400, 1.5, np.float16))
    assert found == pytest.approx([10 * 1.5 * HALF / EPSILON], rel=0.3)


def test_what_only_moves_in_half_precision_is_exact():
    assert allowed("g(float16[n] x) => (float16[n] y) { y = Neg(x) }", x=np.float16([3])) == [0]


def test_a_normalisation_that_may_be_folded_rounds_its_weights():
    weights = ", float[1] one = {1}, float[1] far = {1000}"
    graph = of_x("y = BatchNormalization(x, one, far, far, one)", weights, "float[1,1]")
    assert allowed(graph, x=[[0]]) > 128 * 1000


def test_the_scales_of_a_resize_stay_exact():
    nodes = "scales = Mul(both, two) grown = Resize(x, , scales) y = Abs(grown)"
    assert allowed(of_x(nodes, ", float[1] both = {1.5}"), x=[3]) == pytest.approx([128 * 3] * 3, rel=0.25)


def test_an_empty_operand_is_shaken_too():
    nodes = "twice = Mul(x, two) total = ReduceSum<keepdims=0>(twice) y = Add(total, two)"
    assert allowed(of_x(nodes, declared="float[2,n]"), x=np.zeros((2, 0), np.float32)) == [0]


def test_a_sparse_weight_stays_in_the_copy():
    subject = model(of_x("y = Mul(x, w)"))
    values = numpy_helper.from_array(np.float32([2]), "w")
    indices = numpy_helper.from_array(np.int64([0]))
    subject.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [1]))
    assert allowed(subject, x=[3]) == pytest.approx([32 * 6], rel=0.25)


def test_a_support_vector_machine_is_accurate_relative_to_its_coefficients():
    nodes = """y = ai.onnx.ml.SVMRegressor<kernel_type="LINEAR", n_supports=2, support_vectors=[1.0, 1.0],
        coefficients=[500.0, -500.0], rho=[1.0], kernel_params=[0.0, 0.0, 0.0]>(x)"""
    assert allowed(of_x(nodes, declared="float[1,1]"), x=[[1]]) == pytest.approx([128 * 500], rel=0.25)


def test_the_classes_of_a_forest_share_the_size_of_its_largest_leaves():
    nodes = """label, y = ai.onnx.ml.TreeEnsembleClassifier<nodes_treeids=[0], nodes_nodeids=[0],
        nodes_featureids=[0], nodes_modes=["LEAF"], nodes_values=[0.0], nodes_truenodeids=[0],
        nodes_falsenodeids=[0], class_treeids=[0, 0, 0], class_nodeids=[0, 0, 0], class_ids=[0, 1, 2],
        class_weights=[9.0, 0.1, 0.1], classlabels_int64s=[0, 1, 2]>(x)"""
    assert allowed(of_x(nodes, declared="float[1,1]"), x=[[1]]) == pytest.approx([128 * 9] * 3, rel=0.25)


def test_the_copy_has_only_the_nodes_that_it_needs():
    copy = shaken(Outline(model(of_x("a = Exp(x) b = Exp(a) c = Add(a, b) y = Add(c, b)"))), ["y"])
    op_types = [node.op_type for node in copy.graph.node]
    assert op_types.count("Exp") == 2
    assert op_types.count("Cast") == 1 + 4  # One of the table, and one for each operand that may be a mask.


def test_types_are_carried_past_an_unknown_operator():
    nodes = """fused = com.microsoft.Gelu(x) first, second = Split<num_outputs=2>(fused)
        top, place = TopK(first, one) whole = com.microsoft.QuantizeLinear(x, two) y = Add(top, second)"""
    outline = Outline(model(of_x(nodes, ", int64[1] one = {1}")))
    assert [outline.epsilon(name) for name in ("fused", "first", "second", "top")] == [EPSILON] * 4
    assert [outline.epsilon(name) for name in ("place", "whole")] == [0, 0]


def test_a_size_has_not_been_rounded():
    outline = Outline(model(of_x("half = Cast<to=10>(x) size = Shape(half) y = Cast<to=1>(size)")))
    assert not outline.precision("y").is_half


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("near = Tanh(x) more = Add(x, near) y = Floor(more)", {"more"}),
        ("near = Tanh(x) more = Add(near, x) y = Floor(more)", {"more"}),
        ("near = Tanh(x) y = Abs(near)", set()),
        ("near = Tanh(x) whole = Floor(near) y = Round(whole)", {"near"}),
        ("column = ai.onnx.ml.ArrayFeatureExtractor(x, two) y = Floor(column)", set()),
        ("near = Mul(x, two) y = Floor(near)", set()),
        ("y = com.microsoft.MatMulNBits<accuracy_level=4>(x, two)", {"x"}),
        ("y = com.microsoft.MatMulNBits<accuracy_level=1>(x, two)", set()),
    ],
)
def test_which_values_may_lie_on_an_edge(nodes, expected):
    assert edges(Outline(model(of_x(nodes))), with_quantisers=True) == expected


def holding(**arrays):
    result = model("g() => () {}")
    for name, array in arrays.items():
        result.graph.node.append(
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))
        )
    return result


def test_which_weights_are_rounded_copies():
    ours = holding(copy=np.float16([0.1, 0.2]), exact=np.float16([0.5]), wide=np.float64([0.1, 0.2]))
    theirs = holding(first=np.float32([0.1, 0.2]), second=np.float32([0.5]))
    assert rounded_sources(ours, theirs) == {"copy"}
    assert rounded_sources(ours, ours) == set()


def test_a_weight_in_external_data_is_taken_to_have_lost_digits():
    theirs = holding(first=np.float32([0.5]))
    onnx.external_data_helper.set_external_data(theirs.graph.node[0].attribute[0].t, "absent.data")
    assert rounded_sources(holding(copy=np.float16([0.5]), same=np.float32([0.5])), theirs) == {"copy"}


def test_a_model_with_external_data_is_shaken_beside_it(tmp_path):
    for name, error in (("a", 1e-3), ("b", 0)):
        subject = model("g(float[1] x) => (float[1] y) { h = Sub(x, big) y = Add(h, e) }")
        for weight, number in (("big", 1000), ("e", error)):
            subject.graph.initializer.append(numpy_helper.from_array(np.float32([number]), weight))
        options = {"location": f"{name}.data", "size_threshold": 0}
        onnx.save(subject, tmp_path / f"{name}.onnx", save_as_external_data=True, **options)
    paths = (tmp_path / "a.onnx", tmp_path / "b.onnx")
    assert compare_models(*paths, inputs={"x": [1000.5]}).verdict == "rounding"


def coarse(expected, precision=Precision(EPSILON)):  # noqa: B008
    return judge_coarsely(pair_up([expected], [expected]), precision).tolerance


def test_the_coarse_rule_goes_by_the_root_mean_square():
    assert coarse(np.float32([3, -3])) == pytest.approx((512 * EPSILON, 3 * 512 * EPSILON))
    assert coarse(np.float32([3]), Precision()).rtol == pytest.approx(512 * EPSILON)
    assert coarse(np.float32([0, 0])).atol == 0


@pytest.mark.parametrize("values", [np.int64([3]), np.float32([])])
def test_the_coarse_rule_allows_nothing_where_there_is_no_float(values):
    assert coarse(values) == (0, 0)


def test_an_attention_mask_does_not_widen_the_coarse_rule():
    assert coarse(np.float32([1, -1e9])).atol == pytest.approx(512 * EPSILON)
    assert coarse(np.float32([1e4, -1e6])).atol == pytest.approx(512 * EPSILON * 1e6 / 2**0.5, rel=1e-3)


def test_half_precision_on_the_trusted_side_is_limited_by_the_coarse_rule():
    graph = """g(float[1] x) => (float[1] y) <float big = {{1000}}, float e = {{{}}}> {{
        half = Cast<to=10>(x) back = Cast<to=1>(half) near = Sub(back, big) y = Add(near, e) }}"""
    assert compared(graph.format(1), graph.format(0), inputs={"x": [1100.0]}).verdict == "different"


def test_half_precision_that_only_the_tested_side_has_in_one_place_counts():
    head = "g(float[1] x) => (float[2] y) { half = Cast<to=10>(x) back = Cast<to=1>(half)"
    ours = head + " y = Concat<axis=0>(back, back) }"
    theirs = head + " y = Concat<axis=0>(back, x) }"
    assert compared(ours, theirs, inputs={"x": [1.0004]}, **ON_REFERENCE).verdict == "rounding"


def test_float32_that_only_the_tested_side_has_counts_where_terms_cancel():
    ours = """g(double[2,2] x) => (double[2,1] y) <int64[1] across = {1}> {
        single = Cast<to=1>(x) total = ReduceSum(single, across) y = Cast<to=11>(total) }"""
    theirs = "g(double[2,2] x) => (double[2,1] y) <int64[1] across = {1}> { y = ReduceSum(x, across) }"
    assert compared(ours, theirs, inputs={"x": [[9.1, -9.1001], [9, 9]]}).verdict == "rounding"
