"""How large an error is still rounding. Each bound has an error just inside it and one just past it."""

import numpy as np
import pytest

from onnxbind import ValidationError
from tests.comparing.models import EPSILON, ON_REFERENCE, compared, difference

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
def test_the_tolerance_is_512_epsilons_of_the_element_and_of_its_tensor(dtype, epsilon, size):
    expected = np.full(4, size, dtype)
    allowed = 2 * 512 * epsilon
    assert difference(expected * dtype(1 + 0.9 * allowed), expected).verdict == "rounding"
    assert difference(expected * dtype(1 + 1.1 * allowed), expected).verdict == "different"


def test_the_tolerance_that_gave_the_verdict_is_reported():
    output = difference(ONES * 8.5, ONES * 8)
    assert output.rtol == pytest.approx(512 * EPSILON)
    assert output.atol == pytest.approx(512 * EPSILON * 8)


def test_zeros_excuse_nothing():
    assert difference(ONES * np.float32(1e-30), ONES * 0).verdict == "different"


def test_an_attention_mask_does_not_widen_the_tolerance():
    expected = np.float32([1, 1, -1e9])
    assert difference(np.float32([1, 1.0001, -1e9]), expected).verdict == "rounding"
    assert difference(np.float32([1, 1.001, -1e9]), expected).verdict == "different"


def test_a_large_negative_number_beside_a_large_positive_one_is_no_mask():
    expected = np.float32([1e6, -1e6, 1e6, -1e6, 1e4])
    assert difference(expected * np.float32(1.0001), expected).verdict == "rounding"
    assert difference(expected, expected).atol == pytest.approx(512 * EPSILON * np.sqrt(4e12 / 5), rel=1e-3)


def test_the_tolerance_grows_with_the_depth_of_the_graph():
    options = {"optimization": "disable", "against_optimization": "disable"}
    assert verdict(1.4e-4, chain("Abs", 1000), **options) == "rounding"
    assert verdict(2e-4, chain("Abs", 1000), **options) == "different"
    assert verdict(1.4e-4, chain("Identity", 1000), **options) == "different"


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
    smallest = np.float16([2.0**-24])
    assert difference(smallest * 2, smallest).verdict == "rounding"
    assert difference(smallest * 4, smallest).verdict == "different"


def test_quantisation_is_not_rounding():
    quantised = """g(float[4] x) => (float[4] y) <float step = {0.01}> {
        q = QuantizeLinear(x, step) y = DequantizeLinear(q, step) }"""
    exact = "g(float[4] x) => (float[4] y) { y = Identity(x) }"
    assert compared(quantised, exact, inputs={"x": ONES * 1.004}).verdict == "different"


def test_a_saturating_function_is_accurate_relative_to_one():
    def tail(function, error):
        def graph(x):
            head = f"g() => (float[1,1] y) <float[1] x = {{{x:.9e}}}>"
            return f"{head} {{ h = {function}(x) y = Flatten<axis=0>(h) }}"

        return compared(graph(1e-6 + error), graph(1e-6), inputs={}).verdict

    assert tail("Tanh", 5e-7) == "rounding"
    assert tail("Tanh", 2e-6) == "different"
    assert tail("Abs", 5e-7) == "different"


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


def test_a_classical_model_is_accurate_relative_to_one():
    graph = "g(float[1,1] x) => (float[1,1] y) {{ y = ai.onnx.ml.Scaler<offset=[0.0], scale=[{}]>(x) }}"
    inputs = {"x": [[1.0]]}
    assert compared(graph.format("1.5e-6"), graph.format("1e-6"), inputs=inputs).verdict == "rounding"
    assert compared(graph.format("3e-6"), graph.format("1e-6"), inputs=inputs).verdict == "different"


CANCELLING = "big = Constant<value = float {1000}>() h = Sub(x, big)"
ONE_BIT_OF_1000 = 2.0**-14


def test_a_value_that_moves_much_with_one_bit_of_the_input_has_a_wider_tolerance():
    x = ONES * 1000.5
    assert verdict(50 * ONE_BIT_OF_1000, CANCELLING, x) == "rounding"
    assert verdict(80 * ONE_BIT_OF_1000, CANCELLING, x) == "different"


def test_whole_inputs_are_not_moved():
    assert verdict(50 * ONE_BIT_OF_1000, CANCELLING, ONES * 1001) == "different"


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
