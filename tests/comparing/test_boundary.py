"""A model that takes or gives less than the trusted one is different, whatever its numbers are."""

import numpy as np
import pytest

from onnxbind.conformance import compare_models
from onnxbind.editing import edit
from tests.comparing.backends import named
from tests.comparing.models import compared
from tests.sessions.models import model


def negating(inputs="float[n,4] x", outputs="float[] y", nodes="y = Neg(x)"):
    return f"g({inputs}) => ({outputs}) {{ {nodes} }}"


def cast(declared, code):
    return negating(outputs=f"{declared}[] y", nodes=f"h = Neg(x) y = Cast<to={code}>(h)")


def taking(declared):
    return negating(f"{declared} x", nodes="h = Cast<to=1>(x) y = Neg(h)")


TWO_OUTPUTS = negating(outputs="float[] y, float[] z", nodes="y = Neg(x) z = Abs(x)")
SUM = "g(float[{}] a, float[{}] b) => (float[] y) {{ y = Concat<axis=0>(a, b) }}"


@pytest.mark.parametrize(
    ("ours", "theirs", "loss"),
    [
        (negating(), TWO_OUTPUTS, "output 'z' was removed"),
        (negating("float[1,4] x"), negating(), "axis 0 was 'n', and is now 1"),
        (negating("float[1,4] x"), negating("float[?,4] x"), "axis 0 was free, and is now 1"),
        (negating(), negating("float[] x"), "input 'x' was float[], and is now float[n,4]"),
        (negating("float[n,4] x, float k"), negating(), "input 'k' was added"),
        (negating(), negating("float[n,4] x, float k"), "input 'k' was removed"),
        (SUM.format("n", "n"), SUM.format("n", "m"), "newly tied"),
        (cast("int32", 6), cast("int64", 7), "output 'y' was int64[], and is now int32[]"),
        (cast("float", 1), cast("double", 11), "output 'y' was double[], and is now float[]"),
        (taking("int32[4]"), taking("int64[4]"), "input 'x' was int64[4], and is now int32[4]"),
    ],
)
def test_a_loss_is_different_though_the_numbers_agree(ours, theirs, loss):
    result = compared(ours, theirs)
    assert result.verdict == "different"
    assert result.outputs[0].verdict == "same"
    assert loss in result.boundary[0]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (TWO_OUTPUTS, negating()),
        (negating(), negating("float[1,4] x")),
        (negating("float[rows,4] first", nodes="y = Neg(first)"), negating()),
        (negating(), negating(outputs="float[n,4] y")),
        (SUM.format("n", "n"), SUM.format("?", "?")),
        (cast("float16", 10), negating()),
        (taking("float16[n,4]"), negating()),
        (negating(), taking("float16[n,4]")),
    ],
    ids=["more", "wider", "renamed", "undeclared", "named", "half output", "half input", "from half"],
)
def test_what_a_caller_does_not_miss(ours, theirs):
    result = compared(ours, theirs)
    assert result.verdict in ("same", "rounding")
    assert result.boundary == ()


def test_a_sequence_in_the_place_of_a_tensor_is_a_loss():
    ours = "g(seq(float[2]) x) => (seq(float[2]) y) { y = Identity(x) }"
    theirs = "g(float[2] x) => (float[2] y) { y = Identity(x) }"
    assert len(compared(ours, theirs).boundary) == 2
    assert len(compared(theirs, ours).boundary) == 2


def test_a_tensor_that_comes_for_an_absent_optional_is_different():
    head = "g(float[2] x) => (optional(float[2]) y) "
    result = compared(head + "{ y = Optional(x) }", head + "{ y = Optional<type=float[2]>() }")
    assert result.verdict == "different"


def test_a_weight_that_can_no_longer_be_overridden_is_no_loss():
    graph = "g(float[n] x{}) => (float[n] y) <float w = {{2}}> {{ y = Mul(x, w) }}"
    assert compared(graph.format(""), graph.format(", float w")).verdict == "same"
    assert (
        compared(graph.format(", float w"), "g(float[n] x) => (float[n] y) { y = Add(x, x) }").boundary == ()
    )


def test_a_narrower_stated_range_is_a_loss():
    wide = model(negating())
    narrow = edit(model(negating("float[n,4] z", nodes="y = Neg(z)")), ranges={"z": (0, 1)})
    assert compare_models(narrow, wide).boundary == ("'x' took any value, and now takes 0 to 1",)
    assert compare_models(wide, narrow).verdict == "same"


def test_a_category_that_one_column_has_lost_is_a_loss():
    graph = """g(float[n,2] x) => (float[] y) <int64[1] last = {{1}}> {{ codes = Gather<axis=1>(x, last)
        y = ai.onnx.ml.OneHotEncoder<cats_int64s=[1, {}]>(codes) }}"""
    assert "lost the category 3" in compared(graph.format(2), graph.format(3)).boundary[0]


def lookup(rows, ids="ids"):
    table = ", ".join(map(str, range(rows)))
    head = f"g(int64[n] ids) => (float[n] y) <float[{rows}] table = {{{table}}}>"
    return f"{head} {{ hidden = Abs(ids) y = Gather(table, {ids}) }}"


def test_a_table_with_fewer_rows_is_a_loss():
    assert compared(lookup(3), lookup(5)).boundary == ("'ids' took 0 to 4, and now takes 0 to 2",)


def test_a_range_that_shows_in_one_graph_alone_is_no_loss():
    assert compared(lookup(5), lookup(5, "hidden")).verdict == "same"


@pytest.mark.parametrize("theirs", ["float[2,1]", "float[3]", "string[2]"])
def test_a_boundary_that_no_call_fits_is_different(theirs):
    result = compared(taking("float[2]"), taking(theirs))
    assert result.verdict == "different"
    assert result.outputs == ()
    assert result.notes[0].startswith("no outputs were compared: ")


def test_a_real_call_that_a_no_longer_takes_is_different():
    result = compared(negating("float[1,4] x"), negating(), inputs={"x": np.ones((3, 4))})
    assert result.verdict == "different"


def test_a_backend_that_gives_another_element_type_is_different():
    result = compared(negating(), backend=named("Widens"))
    assert result.verdict == "different"
    assert result.boundary == ("output 'y' came as float, and now comes as double",)
