"""Causes that show without a second side: the first NaN or infinity, and the first random node."""

import numpy as np
import pytest

from tests.comparing.models import compared, saved_call, saved_nodes

X = np.float32([-1, 0, 4])


def cause(nodes, output="float[?]"):
    weights = "float zero = {0}, float[3] mask = {0, 0, -inf}"
    graph = f"g(float[3] x) => ({output} y) <{weights}> {{ {nodes} }}"
    return compared(graph, inputs={"x": X}, locate=True).cause


@pytest.mark.parametrize(
    ("nodes", "value", "detail"),
    [
        ("root = Sqrt(x) size = Abs(root) y = Neg(size)", "root", "it gives the first NaN"),
        ("inverse = Reciprocal(x) y = Mul(inverse, zero)", "inverse", "it gives the first infinity"),
        ("masked = Add(x, mask) root = Sqrt(x) y = Add(masked, root)", "root", "it gives the first NaN"),
        ("low = Log(zero) masked = Add(x, low) root = Sqrt(x) y = Add(masked, root)", "root", "first NaN"),
        ("low = Log(zero) masked = Add(x, low) y = Mul(masked, zero)", "y", "NaN, from 'masked', which is"),
        ("low = Log(zero) y = Add(x, low)", "low", "it gives the first infinity"),
        ("lost = Log(x) flag = IsNaN(lost) h = Where(flag, x, x) y = Sqrt(h)", "y", "it gives the first NaN"),
    ],
    ids=[
        "nan",
        "infinity",
        "stored mask",
        "computed mask",
        "nan from a mask",
        "only a mask",
        "mended on the way",
    ],
)
def test_the_first_nan_or_infinity_that_reaches_an_output(nodes, value, detail):
    found = cause(nodes)
    assert (found.kind, found.value) == ("non_finite", value)
    assert detail in found.detail


def test_a_finite_weight_is_not_called_the_source():
    assert cause("y = Div(x, zero)").detail == "it gives the first NaN"


def test_a_nan_that_reaches_no_output_is_no_cause():
    assert cause("root = Sqrt(x) flag = IsNaN(root) y = Where(flag, x, root)") is None


def test_a_nan_inside_a_container_is_located():
    assert cause("root = Sqrt(x) y = SequenceConstruct(x, root)", "seq(float[3])").value == "root"
    zipping = "root = Sqrt(x) y = ai.onnx.ml.ZipMap<classlabels_int64s=[1, 2, 3]>(root)"
    assert cause(zipping, "seq(map(int64,float))").value == "root"


def test_an_input_that_is_returned_has_no_node_to_blame():
    graph = "g(float[2] x) => (float[2] x, int64[1] y) { y = Shape(x) }"
    assert compared(graph, inputs={"x": [1, np.nan]}, locate=True).cause is None


def test_a_nan_of_one_model_is_located_in_that_model(tmp_path):
    sound = "g(float[3] x) => (float[3] y) { size = Abs(x) y = Neg(size) }"
    spoiled = sound.replace("Abs", "Sqrt")
    steps = []
    result = compared(sound, spoiled, inputs={"x": X}, save=tmp_path, progress=steps.append)
    assert (result.cause.kind, result.cause.op_type, result.cause.side) == ("non_finite", "Sqrt", "b")
    assert steps[-1] == "looking for the first NaN or infinity on B"
    assert saved_nodes(tmp_path) == ["Sqrt"]
    np.testing.assert_array_equal(saved_call(tmp_path)[1]["size"], [np.nan, 0, 2])


RANDOM = "g(float[9] x) => (float[9] y) { size = Abs(x) noise = RandomNormalLike(size) y = Add(x, noise) }"
STEADY = "g(float[9] x) => (float[9] y) { y = Abs(x) }"


@pytest.mark.parametrize(
    ("a", "b", "sides"), [(RANDOM, None, ("a", "b")), (RANDOM, STEADY, ("a",)), (STEADY, RANDOM, ("b",))]
)
def test_the_first_random_node(a, b, sides):
    steps = []
    result = compared(a, b, locate=True, progress=steps.append)
    assert result.random == sides
    assert (result.cause.kind, result.cause.value, result.cause.side) == ("random", "noise", sides[0])
    assert steps == [f"looking for the first random node on {sides[0].upper()}"]
