"""How large an error is still rounding. Each bound has an error just inside it and one just past it."""

import numpy as np
import pytest
from onnx import numpy_helper, parser

from onnxbind import ValidationError
from onnxbind.conformance import compare_models
from tests.comparing.backends import named
from tests.comparing.models import EPSILON, ON_REFERENCE, compared, difference
from tests.sessions.models import model

ONES = np.ones(4, np.float32)


def verdict(error, nodes, x=ONES, output="float[?]", **options):
    """The verdict on adding `error` to `h`, which `nodes` compute from `x`."""

    def graph(offset):
        head = f"g(float{list(x.shape)} x) => ({output} y) <float e = {{{offset:.9e}}}>"
        return f"{head} {{ {nodes} y = Add(h, e) }}"

    return compared(graph(error), graph(0), inputs={"x": x}, **options).verdict


def chain(op_type, count):
    names = ["x", *(f"v{place}" for place in range(1, count)), "h"]
    return " ".join(f"{names[place + 1]} = {op_type}({names[place]})" for place in range(count))


@pytest.mark.parametrize(("dtype", "epsilon"), [(np.float32, 2.0**-23), (np.float64, 2.0**-52)])
@pytest.mark.parametrize("size", [1e-20, -1, 1e20])
def test_an_element_may_be_off_by_1024_epsilons_of_itself(dtype, epsilon, size):
    expected = np.full(4, size, dtype)
    allowed = 1024 * epsilon
    assert difference(expected * dtype(1 + 0.9 * allowed), expected).verdict == "rounding"
    assert difference(expected * dtype(1 + 1.1 * allowed), expected).verdict == "different"


def test_the_tolerance_that_gave_the_verdict_is_reported():
    output = difference(ONES * 8.5, ONES * 8)
    assert output.rtol == pytest.approx(1024 * EPSILON)
    assert output.atol < 1e-30


def test_zeros_excuse_nothing():
    assert difference(ONES * np.float32(1e-30), ONES * 0).verdict == "different"


def test_a_number_that_a_runtime_flushes_to_zero_is_rounding():
    assert difference(np.float32([0, 1]), np.float32([1e-39, 1])).verdict == "rounding"
    assert difference(np.float64([0, 1]), np.float64([1e-39, 1])).verdict == "different"


def with_weights(graph, **weights):
    result = model(graph)
    result.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return result


def off_by(error, nodes, x, **weights):
    """The result of adding an array of errors to `h`."""
    graph = f"g(float{list(x.shape)} x) => (float[] y) {{ {nodes} y = Add(h, e) }}"
    tested = with_weights(graph, e=np.float32(error), **weights)
    trusted = with_weights(graph, e=np.zeros_like(error, np.float32), **weights)
    return compare_models(tested, trusted, inputs={"x": x})


@pytest.mark.parametrize(
    ("nodes", "x", "w", "error"),
    [
        ("h = Mul(x, w)", [[2, 3]], [5e5, 0.1], [0, 0.01]),
        ("h = MatMul(x, w)", [[2, 3]], [[5e5, 0.1], [2e5, 0.2]], [0, 0.01]),
        ("h = MatMul(x, w)", [[2e6, 3e6], [0.2, 0.3]], [[1], [2]], [[0], [0.01]]),
        ("big = Mul(x, w) small = Sigmoid(x) h = Concat<axis=0>(big, small)", [2], [5e5], [0, 0.01]),
    ],
    ids=["scaled column", "column of a product", "row", "joined heads"],
)
def test_a_large_neighbour_does_not_widen_the_tolerance(nodes, x, w, error):
    assert off_by(error, nodes, np.float32(x), w=np.float32(w)).verdict == "different"
    assert off_by(np.divide(error, 1000), nodes, np.float32(x), w=np.float32(w)).verdict == "rounding"


def test_the_reported_tolerance_fails_the_small_element_too():
    x = np.float32([[2, 3]])
    (output,) = off_by([0, 0.01], "h = MatMul(x, w)", x, w=np.float32([[5e5, 0.1], [2e5, 0.2]])).outputs
    assert 1e-6 < output.atol < 1e-3


@pytest.mark.parametrize("x", [[[1, 1, 0.5]], [[1000.5, 1000.5, 0.5]]], ids=["ones", "fractions"])
def test_the_tolerance_follows_the_terms_of_a_sum_that_cancel(x):
    w = np.float32([[1000.5 / x[0][0]], [-1000.5 / x[0][0]], [1]])
    assert off_by([2e-3], "h = MatMul(x, w)", np.float32(x), w=w).verdict == "rounding"
    assert off_by([0.1], "h = MatMul(x, w)", np.float32(x), w=w).verdict == "different"


def test_the_terms_of_a_sum_count_where_the_inputs_are_tokens():
    graph = """g(int64[1] ids) => (float[1,1] y) <float[1,2] table = {{700.3, -700.1}}, float e = {{{}}}> {{
        rows = Gather(table, ids) h = ReduceSum(rows) y = Add(h, e) }}"""
    assert compared(graph.format("1e-3"), graph.format(0), inputs={"ids": [0]}).verdict == "rounding"
    assert compared(graph.format("1e-1"), graph.format(0), inputs={"ids": [0]}).verdict == "different"


@pytest.mark.parametrize("backend", ["onnxruntime", "reference"])
@pytest.mark.parametrize("opset", [7, 11, 23])
def test_rounding_is_measured_at_any_opset_and_on_any_backend(opset, backend):
    def subject(error):
        head = f"g(float[2] x) => (float[2] y) <float big = {{1000}}, float e = {{{error}}}>"
        return model(head + "{ h = Sub(x, big) y = Add(h, e) }", opset=opset)

    options = {"inputs": {"x": [1000.5, 1000.25]}, "backend": backend, "against": backend}
    assert compare_models(subject("1e-3"), subject(0), **options).verdict == "rounding"
    assert compare_models(subject("3e-2"), subject(0), **options).verdict == "different"


@pytest.mark.parametrize(
    "nodes",
    [
        """c = Constant<value = bool {1}>() h = If(c) <then_branch = a() => (float[4] p) { p = Sub(x, big) },
            else_branch = b() => (float[4] q) { q = Abs(x) }>""",
        "both = SequenceConstruct(x) joined = ConcatFromSequence<axis=0>(both) h = Sub(joined, big)",
        "fused = com.microsoft.Gelu(x) same = Identity(fused) h = Sub(same, big)",
        "near = Sub(x, big) three = Constant<value = float {3}>() cube = Pow(near, three) h = Neg(cube)",
    ],
    ids=["subgraph", "sequence", "unknown operator", "power"],
)
def test_cancelling_is_followed_through(nodes):
    nodes = "big = Constant<value = float {1001}>() " + nodes
    assert verdict(1e-3, nodes, ONES * 1000.5) == "rounding"
    assert verdict(0.05, nodes, ONES * 1000.5) == "different"


def test_cancelling_is_followed_into_a_function():
    def subject(error):
        return parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21, "own": 1]>
            g(float[1] x) => (float[1] y) <float e = {{{error}}}> {{ h = own.Centre(x) y = Add(h, e) }}
            <domain: "own", opset_import: ["": 21]>
            Centre(a) => (b) {{ big = Constant<value = float {{1000}}>() b = Sub(a, big) }}""")

    assert compare_models(subject("1e-3"), subject(0), inputs={"x": [1000.5]}).verdict == "rounding"


def test_a_mask_that_is_worked_into_a_bias_does_not_widen_the_tolerance():
    nodes = """one = Constant<value = float {1}>() low = Constant<value = float {-1e9}>()
        hidden = Sub(one, x) bias = Mul(hidden, low) h = Add(bias, x)"""
    assert verdict(1e-3, nodes) == "different"


def test_a_trusted_backend_that_cannot_run_the_shaken_copy_is_stood_in_for():
    assert verdict(1e-3, CANCELLING, ONES * 1000.5, against=named("LacksTile")) == "rounding"


def test_rounding_that_cannot_be_measured_gives_no_pass():
    def result(error):
        graph = """g(float[2] x) => (float[2] y, float[2] z) <float[2] e = {{0, {}}}> {{
            y = Add(x, e) z = RandomUniformLike(x) }}"""
        return compared(graph.format(error), graph.format(0), inputs={"x": [1000, 1]}).outputs[0]

    assert result("1e-2").verdict == "undecided"
    assert result("1e-2").problem == "the rounding of its elements cannot be measured: a side is random"
    assert result(1).verdict == "different"


def test_an_output_that_rounding_alone_can_turn_around_gives_no_pass():
    graph = "g(float[4] x) => (float[4] y) {{ y = {}(x) }}"
    result = compared(graph.format("Cos"), graph.format("Sin"), inputs={"x": [3e7, 4e7, 5e7, 6e7]})
    assert result.verdict == "undecided"
    assert result.doubts == ("'y': rounding alone can change it by as much as its own size",)


def test_the_tolerance_grows_with_the_roundings_on_the_way():
    options = {"optimization": "disable", "against_optimization": "disable", "x": ONES * 2}
    assert verdict(2.8e-4, chain("Reciprocal", 200), **options) == "rounding"
    assert verdict(2.8e-4, chain("Abs", 200), **options) == "different"


def test_the_tolerance_grows_with_the_length_of_a_sum():
    assert verdict(2e-4, "h = ReduceMean(x)", np.ones(2**14, np.float32)) == "rounding"
    assert verdict(3e-4, "h = ReduceMean(x)", np.ones(2**14, np.float32)) == "different"
    assert verdict(2e-4, "h = ReduceMean(x)") == "different"


@pytest.mark.parametrize(("code", "epsilon"), [(10, 2.0**-10), (16, 2.0**-7)], ids=["float16", "bfloat16"])
def test_a_value_that_went_through_half_precision_has_a_wider_tolerance(code, epsilon):
    through_half = f"half = Cast<to={code}>(x) h = Cast<to=1>(half)"
    assert verdict(3 * epsilon, through_half) == "rounding"
    assert verdict(5 * epsilon, through_half) == "different"


def test_half_precision_counts_on_either_side():
    exact = "g(float[4] x) => (float[4] y) { y = Identity(x) }"
    halved = "g(float[4] x) => (float[4] y) { half = Cast<to=10>(x) y = Cast<to=1>(half) }"
    options = {"inputs": {"x": ONES * 1.0004}, **ON_REFERENCE}
    assert compared(halved, exact, **options).verdict == "rounding"
    assert compared(exact, halved, **options).verdict == "rounding"


def test_half_precision_counts_though_the_nodes_are_out_of_order():
    graph = """g(float[4] x) => (float[4] y) <float e = {{{}}}> {{
        y = Add(h, e) h = Cast<to=1>(half) half = Cast<to=10>(x) }}"""
    assert compared(graph.format(2e-3), graph.format(0), inputs={"x": ONES}).verdict == "rounding"


def test_half_precision_counts_inside_a_subgraph():
    branch = "b() => (float[4] {0}) {{ {0}_half = Cast<to=10>(x) {0} = Cast<to=1>({0}_half) }}"
    branches = f"then_branch = {branch.format('p')}, else_branch = {branch.format('q')}"
    assert verdict(2e-3, f"c = Constant<value = bool {{1}}>() h = If(c) <{branches}>") == "rounding"


def test_half_precision_that_gives_only_a_shape_does_not_count():
    nodes = "half = Cast<to=10>(x) sizes = Shape(half) h = Reshape(x, sizes)"
    assert verdict(2e-3, nodes) == "different"


def test_float16_has_fewer_digits_close_to_zero():
    nodes = "half = Cast<to=10>(x) h = Cast<to=1>(half)"
    smallest = 2.0**-24
    assert verdict(smallest, nodes, ONES * smallest) == "rounding"
    assert verdict(4 * smallest, nodes, ONES * smallest) == "different"


def test_half_precision_widens_only_the_elements_that_went_through_it():
    nodes = "half = Cast<to=10>(x) back = Cast<to=1>(half) h = Concat<axis=0>(back, x)"
    assert off_by([2e-3, 0], nodes, np.float32([0.9])).verdict == "rounding"
    assert off_by([0, 2e-3], nodes, np.float32([0.9])).verdict == "different"


def test_an_output_in_half_precision_may_be_a_step_off():
    graph = "g(float16[1] x) => (float16[1] y) <float16 w = {{{}}}> {{ y = Mul(x, w) }}"
    one = 15360  # The bits of 1.
    assert compared(graph.format(one + 1), graph.format(one), inputs={"x": [1.0]}).verdict == "rounding"
    assert compared(graph.format(one + 9), graph.format(one), inputs={"x": [1.0]}).verdict == "different"


def test_a_copy_in_half_precision_is_not_excused_for_cancelling_that_it_adds():
    ours = """g(float[4] x) => (float[4] y) <float big = {1000}> {
        lifted = Add(x, big) half = Cast<to=10>(lifted) back = Cast<to=1>(half) y = Sub(back, big) }"""
    theirs = "g(float[4] x) => (float[4] y) { y = Identity(x) }"
    assert compared(ours, theirs, inputs={"x": ONES * 0.4}, **ON_REFERENCE).verdict == "different"


def test_a_model_in_float32_may_differ_from_one_in_double_by_its_own_rounding():
    ours = """g(double[2] x) => (double[1] y) {
        single = Cast<to=1>(x) total = ReduceSum(single) y = Cast<to=11>(total) }"""
    theirs = "g(double[2] x) => (double[1] y) { y = ReduceSum(x) }"
    assert compared(ours, theirs, inputs={"x": [0.1, 0.7]}).verdict == "rounding"


STORED = "g(float[1,8] x) => (float[1,8] y) { v = Cast<to=1>(w) t = MatMul(x, v) y = Mul(t, k) }"
WEIGHTS = np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)


@pytest.mark.parametrize(("ours", "theirs"), [("float16", "float16"), ("float16", "float32")])
def test_a_type_that_is_only_stored_does_not_widen_the_tolerance(ours, theirs):
    stored = WEIGHTS.astype(np.float16)
    tested = with_weights(STORED, w=stored.astype(ours), k=np.float32(1.001))
    trusted = with_weights(STORED, w=stored.astype(theirs), k=np.float32(1))
    assert compare_models(tested, trusted).verdict == "different"


def test_a_cast_to_the_type_that_a_weight_is_stored_in_rounds_nothing():
    stored = WEIGHTS.astype(np.float16)
    graph = STORED.replace("v = Cast<to=1>(w)", "same = Cast<to=10>(w) v = Cast<to=1>(same)")
    tested = with_weights(graph, w=stored, k=np.float32(1.001))
    assert compare_models(tested, with_weights(graph, w=stored, k=np.float32(1))).verdict == "different"


def test_an_input_in_half_precision_on_both_sides_does_not_widen_the_tolerance():
    graph = "g(float16[n] x) => (float[n] y) <float k = {{{}}}> {{ v = Cast<to=1>(x) y = Mul(v, k) }}"
    assert compared(graph.format(1.001), graph.format(1)).verdict == "different"


def test_weights_that_were_rounded_to_half_precision_are_a_float16_copy():
    tested = with_weights(STORED, w=WEIGHTS.astype(np.float16), k=np.float32(1))
    trusted = with_weights(STORED, w=WEIGHTS, k=np.float32(1))
    assert compare_models(tested, trusted).verdict == "rounding"


def test_quantisation_is_not_rounding():
    quantised = """g(float[4] x) => (float[4] y) <float step = {0.01}> {
        q = QuantizeLinear(x, step) y = DequantizeLinear(q, step) }"""
    exact = "g(float[4] x) => (float[4] y) { y = Identity(x) }"
    assert compared(quantised, exact, inputs={"x": ONES * 1.004}).verdict == "different"


def test_a_saturating_function_is_accurate_relative_to_one():
    x = ONES * 1e-6
    assert verdict(1e-6, "h = Tanh(x)", x) == "rounding"
    assert verdict(5e-5, "h = Tanh(x)", x) == "different"
    assert verdict(1e-6, "h = Abs(x)", x) == "different"


def test_a_gated_function_is_accurate_relative_to_its_operand():
    x = np.float32([-50, 3])
    assert verdict(5e-5, "h = Gelu(x)", x) == "rounding"
    assert verdict(5e-3, "h = Gelu(x)", x) == "different"


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("ai.onnx.ml.Imputer<imputed_value_floats=[{}], replaced_value_float=1.0>(x)", "rounding"),
        ("Constant<value = double[1,1] {{{}}}>()", "different"),
    ],
)
def test_a_classical_model_computes_in_float32_whatever_its_types(node, expected):
    def graph(number):
        return f"g(double[1,1] x) => (double[1,1] y) {{ y = {node.format(number)} }}"

    result = compared(graph(1.00001), graph(1.0), inputs={"x": [[1.0]]}, **ON_REFERENCE)
    assert result.verdict == expected


def test_the_leaves_of_a_forest_may_be_a_tensor():
    nodes = """h = ai.onnx.ml.TreeEnsembleRegressor<n_targets=1, nodes_treeids=[0, 1], nodes_nodeids=[0, 0],
        nodes_featureids=[0, 0], nodes_modes=["LEAF", "LEAF"], nodes_values=[0.0, 0.0],
        nodes_truenodeids=[0, 0], nodes_falsenodeids=[0, 0], target_treeids=[0, 1], target_nodeids=[0, 0],
        target_ids=[0, 0], target_weights_as_tensor=float[2] {900.5, -900.0}>(x)"""
    assert off_by([3e-3], nodes, np.float32([[1]])).verdict == "rounding"


def test_the_integers_of_an_unknown_operator_are_not_taken_for_floats():
    nodes = """step = Constant<value = float {10}>() zero = Constant<value = uint8 {0}>()
        q = QuantizeLinear(x, step, zero)
        sum = com.microsoft.QLinearAdd(q, step, zero, q, step, zero, step, zero)
        twice = Add(sum, sum) wide = Cast<to=1>(twice)
        big = Constant<value = float {39.5}>() h = Sub(wide, big)"""
    assert verdict(1e-4, nodes, ONES * 100) == "rounding"


def test_each_target_of_a_forest_is_accurate_relative_to_its_own_leaves():
    nodes = """h = ai.onnx.ml.TreeEnsembleRegressor<n_targets=2, nodes_treeids=[0, 1], nodes_nodeids=[0, 0],
        nodes_featureids=[0, 0], nodes_modes=["LEAF", "LEAF"], nodes_values=[0.0, 0.0],
        nodes_truenodeids=[0, 0], nodes_falsenodeids=[0, 0], target_treeids=[0, 0, 1, 1],
        target_nodeids=[0, 0, 0, 0], target_ids=[0, 1, 0, 1], target_weights=[900.5, 0.1, -900.0, 0.2]>(x)"""
    x = np.float32([[1]])
    assert off_by([3e-3, 0], nodes, x).verdict == "rounding"
    assert off_by([0.1, 0], nodes, x).verdict == "different"
    assert off_by([0, 3e-3], nodes, x).verdict == "different"


CANCELLING = "big = Constant<value = float {1000}>() h = Sub(x, big)"
ONE_BIT_OF_1000 = 2.0**-14


def test_a_value_that_moves_much_with_one_bit_of_the_input_has_a_wider_tolerance():
    x = ONES * 1000.5
    assert verdict(30 * ONE_BIT_OF_1000, CANCELLING, x) == "rounding"
    assert verdict(200 * ONE_BIT_OF_1000, CANCELLING, x) == "different"


@pytest.mark.parametrize("jump", ["h = Floor(near)", "whole = Cast<to=7>(near) h = Cast<to=1>(whole)"])
def test_a_jump_does_not_widen_the_tolerance(jump):
    assert verdict(0.5, f"near = Add(x, x) {jump}", ONES * 2) == "different"


def test_a_quantiser_at_the_edge_of_a_step_does_not_widen_the_tolerance():
    nodes = "step = Constant<value = float {1}>() q = QuantizeLinear(x, step) h = DequantizeLinear(q, step)"
    assert verdict(1, nodes, np.full(64, 2.5, np.float32)) == "different"


def test_half_precision_at_the_edge_of_a_step_does_not_widen_the_tolerance():
    on_the_edge = np.full(64, 1 + 2.0**-11, np.float32)
    nodes = "half = Cast<to=10>(x) h = Cast<to=1>(half)"
    assert verdict(0.02, nodes, on_the_edge, **ON_REFERENCE) == "different"


@pytest.mark.parametrize(
    ("stated", "allowed"),
    [({"atol": 0.5}, 0.5), ({"rtol": 0.25}, 2), ({"rtol": 0.25, "atol": 0.5}, 2.5)],
)
def test_a_stated_tolerance_is_relative_to_the_trusted_side(stated, allowed):
    assert difference(np.float32([8 - allowed]), np.float32([8]), **stated).verdict == "rounding"
    assert difference(np.float32([8.01 + allowed]), np.float32([8]), **stated).verdict == "different"


def test_a_stated_tolerance_of_zero_replaces_the_default():
    output = difference(ONES + np.float32(EPSILON), ONES, rtol=0)
    assert output.verdict == "different"
    assert (output.rtol, output.atol) == (0, 0)


@pytest.mark.parametrize("name", ["rtol", "atol"])
@pytest.mark.parametrize("bound", [-1e-9, np.inf, np.nan])
def test_a_tolerance_must_be_a_finite_size(name, bound):
    with pytest.raises(ValidationError, match=f"{name}: expected a finite number of at least 0"):
        difference(ONES, ONES, **{name: bound})
