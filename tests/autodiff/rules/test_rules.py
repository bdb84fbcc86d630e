"""Uses of operators that ONNX's own cases leave out, each with fixed and with unknown sizes."""

import numpy as np
import onnx
import pytest

from onnxbind import Session
from onnxbind.autodiff import gradient
from tests.autodiff.checking import check, gradients, parse

X = "float[2,3,4] x"
POSITIVE = {"x": np.linspace(0.5, 2, 24).reshape(2, 3, 4)}


@pytest.mark.parametrize("operator", ["Add", "Sub", "Mul", "Div", "Max", "Min", "Sum"])
@pytest.mark.parametrize(("a", "b"), [("[2,1,4]", "[3,1]"), ("", "[2,3]"), ("[1,3]", "[1,3]")])
def test_broadcasting(operator, a, b):
    model = parse(f"float{a} a, float{b} b", f"y = {operator}(a, b)")
    check(model, declarations=("static", "dynamic", "no rank"))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("3", "3"),
        ("3", "3,2"),
        ("2,3", "3"),
        ("3", "2,3,4"),
        ("2,4,3", "3"),
        ("2,4,3", "3,5"),
        ("4,3", "2,3,5"),
        ("2,1,4,3", "3,3,2"),
    ],
)
def test_matmul(a, b):
    check(parse(f"float[{a}] a, float[{b}] b", "y = MatMul(a, b)"))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk", ["2,3", "3,4"]),
        ("...ij,...jk->...ik", ["2,1,2,3", "1,3,3,2"]),
        ("iij->j", ["3,3,2"]),
        ("ij,k->i", ["2,3", "4"]),
        ("ij,ij->i", ["2,3", "2,1"]),
        ("i,ij,j->", ["2", "2,3", "3"]),
        ("b...i -> ...", ["2,3,2"]),
    ],
)
def test_einsum(equation, shapes):
    inputs = ", ".join(f"float[{shape}] x{at}" for at, shape in enumerate(shapes))
    names = ", ".join(f"x{at}" for at in range(len(shapes)))
    check(parse(inputs, f'y = Einsum <equation = "{equation}"> ({names})'))


@pytest.mark.parametrize(
    "body",
    [
        "y = Slice(x, [-1, 1], [-100, 100], [2, 1], [-2, 1])",
        "y = Slice(x, [-100, -2], [2, 3], [0, -1])",
        "s = Shape <start = 1, end = 2> (x); e = Sub(s, [1]); y = Slice(x, [1], e, [2])",
        "i = Constant <value = int64[2,2] {0, -1, 2, 2}> (); y = Gather <axis = 1> (x, i)",
        "i = Constant <value = int32 {-2}> (); y = Gather <axis = -1> (x, i)",
        "i = Constant <value = int64[2,2,1] {0, 0, 2, 1}> (); y = GatherND <batch_dims = 1> (x, i)",
        'y = Pad <mode = "reflect"> (x, [0, 2, 1, 0, 1, 3])',
        'y = Pad <mode = "edge"> (x, [2, 1], "", [-1])',
        "y = Pad(x, [0, -1, 2, 1, 1, -1])",
        "y = Tile(x, [2, 1, 3])",
        "y = Expand(x, [2, 1, 1, 1])",
        "a, b, c = Split <axis = -1> (x, [1, 2, 1]); y = Mul(a, c)",
        "y = Concat <axis = 1> (x, x)",
        "y = ReduceMean <keepdims = 0> (x, [0, -1])",
        "none = Constant <value = int64[0] {}> (); y = ReduceSum <noop_with_empty_axes = 1> (x, none)",
        "y = ReduceProd <keepdims = 0> (x)",
        "y, i = TopK <axis = 1, largest = 0> (x, [2])",
        "y = Mul(x, x)",
        "k = Constant <value_int = 1> (); y = Trilu <upper = 0> (x, k)",
        "s = SplitToSequence <axis = 2> (x, [1, 3]); i = Constant <value_int = -1> (); y = SequenceAt(s, i)",
        "n = Constant <value_int = 3> (); s = SplitToSequence <axis = 2> (x, n);"
        "i = Constant <value_int = -1> (); y = SequenceAt(s, i)",
        "s = SplitToSequence <axis = 1, keepdims = 0> (x);"
        "i = Constant <value_int = 1> (); y = SequenceAt(s, i)",
        "e = Exp(x); s = SequenceConstruct(x, x);"
        "i = Constant <value_int = -1> (); t = SequenceInsert(s, e, i);"
        "u = SequenceErase(t); y = ConcatFromSequence <axis = -1, new_axis = 1> (u)",
        "o = Optional(x); y = OptionalGetElement(o)",
        "h = Div(x, [1.4142135]); e = Erf(h); g = Add(e, [1.0]); p = Mul(x, g); y = Mul(p, [0.5])",
        "h = Div(x, [1.5]); e = Erf(h); g = Add(e, [1.0]); p = Mul(x, g); y = Mul(p, [0.5])",
    ],
)
def test_one_input(body):
    check(parse(X, body))


def test_axes_and_bounds_known_only_at_run_time():
    model = parse(
        f"{X}, int64[1] axes, int64[1] start, int64[1] step",
        "s = Slice(x, start, [100], axes, step); m = ReduceMean <keepdims = 0> (s, axes);"
        "y = Unsqueeze(m, axes)",
    )
    check(model, {"axes": [-1], "start": [1], "step": [2]}, declarations=("static", "dynamic", "no rank"))


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_scatters_with_repeated_indices(reduction):
    body = f'y = ScatterND <reduction = "{reduction}"> (x, i, u)'
    check(parse("float[3,2] x, int64[3,1] i, float[3,2] u", body), {"i": [[1], [1], [-1]]})
    body = f'y = ScatterElements <axis = 1, reduction = "{reduction}"> (x, i, u)'
    check(parse("float[2,3] x, int64[2,2] i, float[2,2] u", body), {"i": [[1, 1], [0, 2]]})


@pytest.mark.parametrize(
    ("attributes", "arguments"),
    [
        ('mode = "nearest"', '"", [1.0, 1.0, 2.0, 3.0]'),
        ('mode = "nearest", nearest_mode = "ceil"', '"", [1.0, 1.0, 2.0, 0.7]'),
        ('mode = "linear"', '"", [1.0, 1.0, 1.1, 2.0]'),
        ('mode = "linear"', '"", [1.0, 1.0, 1.1, 1.1]'),
        ('mode = "linear", antialias = 1', '"", "", [1, 2, 2, 3]'),
        ('mode = "cubic", exclude_outside = 1, axes = [3, 2]', '"", "", [7, 3]'),
        ('mode = "linear", axes = [2, 3], keep_aspect_ratio_policy = "not_larger"', '"", "", [7, 7]'),
    ],
)
def test_resize(attributes, arguments):
    check(parse("float[1,2,4,5] x", f"y = Resize <{attributes}> (x, {arguments})"))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("scale", [0.3, 2.5])
def test_resizing_a_long_signal_needs_no_matrix_of_its_length(mode, scale):
    check(parse("float[1,1,60000] x", f'y = Resize <mode = "{mode}"> (x, "", [1.0, 1.0, {scale}])'))


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[2,4,3] x, float[4] s, float[4] b", "y = InstanceNormalization(x, s, b)"),
        ("float[2,4,3] x, float[4] s, float[4] b", "y = GroupNormalization <num_groups = 2> (x, s, b)"),
        ("float[2,3,4] x, float[3,4] s", "y = LayerNormalization <axis = 1> (x, s)"),
        ("float[2,4] x, float[4] s", "n, m, i = LayerNormalization(x, s); y = Mul(m, i)"),
        ("float[1,5,2,2] x", "y = LRN <size = 3, alpha = 2.0> (x)"),
        ("float[2,3,3] x", "y = Det(x)"),
        ("float[2,3] x, float[3] slope", "y = PRelu(x, slope)"),
        ("float[2,3] x", 'y = Gelu <approximate = "tanh"> (x)'),
        ("float[1,8,6] x", "y = Col2Im <strides = [2, 1], pads = [1, 0, 0, 0]> (x, [4, 4], [2, 2])"),
        (
            "float[1,1,3,4] x, float[1,2,2,2] g",
            'y = GridSample <padding_mode = "reflection", align_corners = 1> (x, g)',
        ),
    ],
)
def test_layers(inputs, body):
    check(parse(inputs, body, 21))


@pytest.mark.parametrize(
    "mode", ["y = BatchNormalization", "y, rm, rv = BatchNormalization <training_mode = 1>"]
)
def test_batch_normalization(mode):
    inputs = "float[4,2,3] x, float[2] s, float[2] b, float[2] m, float[2] v"
    check(parse(inputs, f"mean = Neg(m); variance = Exp(v); {mode} (x, s, b, mean, variance)"))


def test_max_roi_pool():
    model = parse(
        "float[2,2,6,7] x, float[2,5] r", "y = MaxRoiPool <pooled_shape = [2, 3], spatial_scale = 0.5> (x, r)"
    )
    check(model, {"r": [[1, 1, 0, 11, 7], [0, 4, 4, 12, 10]]}, wrt=["x"])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_with_weights_and_ignored_labels(reduction):
    body = (
        f'y = SoftmaxCrossEntropyLoss <reduction = "{reduction}", ignore_index = -100> (x, labels, weights)'
    )
    check(
        parse(f"{X}, int32[2,4] labels, float[3] weights", body),
        {"labels": [[0, 2, -100, 1]] * 2, "weights": [1, 2, 3]},
    )


def test_a_batch_of_ignored_labels_gives_zeros():
    model = parse(
        "float[2,2] x, int64[2] labels", "y = SoftmaxCrossEntropyLoss <ignore_index = 7> (x, labels)"
    )
    assert gradients(model, {"labels": [7, 7]}, 1) == [[[0, 0], [0, 0]]]


def test_range():
    model = parse("float start, float limit, float step", "y = Range(start, limit, step)")
    check(model, {"start": 1, "limit": 6, "step": 2})


def test_pow_has_a_gradient_for_its_exponent():
    check(parse(f"{X}, float[4] e", "y = Pow(x, e)"), POSITIVE)


@pytest.mark.parametrize(
    ("body", "x", "cotangent", "expected"),
    [
        ("y = ReduceMax <keepdims = 0> (x)", [2, 1, 2], 1, [0.5, 0, 0.5]),
        ("y = Max(x, [1.0])", [0, 1, 2], [1, 1, 1], [0, 0.5, 1]),
        ("y = Relu(x)", [-1, 0, 1], [1, 1, 1], [0, 0, 1]),
        ("y = Abs(x)", [-1, 0, 1], [1, 1, 1], [-1, 0, 1]),
        ("y = ReduceL2 <keepdims = 0> (x)", [0, 0, 0], 1, [0, 0, 0]),
        ("y = ReduceProd <keepdims = 0> (x)", [2, 0, 3], 1, [0, 6, 0]),
        ("y = ReduceProd <keepdims = 0> (x)", [2, 0, 0], 1, [0, 0, 0]),
        ("y = Pow(x, [0.0, 1.0, 2.0])", [0, 0, 0], [1, 1, 1], [0, 1, 0]),
        ("y = Softplus(x)", [-1e4, 0, 1e4], [1, 1, 1], [0, 0.5, 1]),
        ("y = ReduceLogSumExp <keepdims = 0> (x)", [1e8, 1e8, 0], 1, [0.5, 0.5, 0]),
        ("y = Floor(x)", [0.5, 1.5, 2.5], [1, 1, 1], [0, 0, 0]),
    ],
)
def test_ties_zeros_and_extremes(body, x, cotangent, expected):
    [found] = gradients(parse("float[3] x", body), {"x": x}, cotangent)
    assert found == pytest.approx(expected, abs=1e-6)


def test_determinant_of_a_singular_matrix():
    [found] = gradients(parse("float[2,2] x", "y = Det(x)"), {"x": [[1, 2], [2, 4]]}, 1)
    np.testing.assert_allclose(found, [[4, -2], [-2, 1]], atol=1e-6)


@pytest.mark.skipif(not onnx.defs.has("CumProd"), reason="this onnx has no CumProd")
@pytest.mark.parametrize("attributes", ["exclusive = 0", "exclusive = 1, reverse = 1"])
def test_cumulative_product_through_zeros(attributes):
    model = parse("float[6] x", f"a = Constant <value_int = 0> (); y = CumProd <{attributes}> (x, a)", 26)
    check(model, {"x": [2, 3, 0, 5, 0, 7]})


def test_a_wholly_masked_row_of_attention_gives_no_nan():
    body = "m = Add(x, mask); p = Softmax(m); n = IsNaN(p); y = Where(n, [0.0], p)"
    feeds = {"x": np.zeros((2, 2)), "mask": [[0, 0], [-np.inf, -np.inf]]}
    [found] = gradients(parse("float[2,2] x, float[2,2] mask", body), feeds, [[1, 0], [1, 0]])
    assert found == [[0.25, -0.25], [0, 0]]


def test_dropout_uses_the_mask_that_it_drew():
    body = "r = Constant <value_float = 0.75> (); d = Dropout(x, r, training); y = Mul(d, d)"
    model, feeds = parse("float[400] x, bool training", body), {"x": np.ones(400)}
    [found] = gradients(model, feeds | {"training": True}, np.ones(400))
    assert set(found) == {0, 32}
    assert 60 < found.count(32) < 140
    assert set(*gradients(model, feeds | {"training": False}, np.ones(400))) == {2}


def test_repeated_indices_are_all_counted_on_several_threads():
    model = gradient(parse("float[2,128] x, int64[n] i", "y = Gather(x, i)"), "y", ["x"])
    feeds = [np.zeros((2, 128), np.float32), np.zeros(8192, np.int64), np.ones((8192, 128), np.float32)]
    with Session(model, threads=4) as session:
        assert all((session.run(feeds)["x_grad"][0] == 8192).all() for _ in range(10))


@pytest.mark.parametrize("dtype", ["double", "float16"])
@pytest.mark.parametrize(
    "body",
    [
        "y = Tanh(x)",
        "y = Softmax(x)",
        "y = ReduceMax(x, [1])",
        "y = Gather(x, [1, 1, 0])",
        "y = MaxPool <kernel_shape = [2]> (x)",
        "y = MaxPool <kernel_shape = [2], strides = [2]> (x)",
        "s = ReduceSum <keepdims = 0> (x, [0, 1]); y = LayerNormalization(x, s)",
        "t = Reshape(x, [2, 4, 3]); y = MatMul(x, t)",
        "y = Sin(x)",
    ],
)
def test_other_float_types_need_no_further_kernel(dtype, body):
    check(parse(f"{dtype}[2,3,4] x", body, result=f"{dtype}[] y"), declarations=["static"])
