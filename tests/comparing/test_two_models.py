"""Where two models part: which values match, the error of each layer, and the step that changed."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxbind.conformance import compare_models
from tests.comparing.backends import named
from tests.comparing.models import compared, saved_call, saved_nodes
from tests.sessions.models import model

X = np.float32([1, 2, 3])
LAYERS = """g(float[3] x) => (float[3] y) <float[3] w = {1, 2, 3}, float[3] b = {1, 1, 1}> {
    size = Abs(x) [scale] scaled = Mul(size, w) y = Add(scaled, b) }"""
CHANGED = LAYERS.replace("{1, 2, 3}", "{1, 2, 5}")


def located(a, b, x=X, **options):
    return compared(a, b, inputs={"x": x}, locate=True, **options)


def graph(nodes, weights=""):
    return f"g(float[n] x) => (float[?] y) <float two = {{2}}, float ten = {{10}}{weights}> {{ {nodes} }}"


def matches(ours, theirs, **options):
    layers = located(graph(ours), graph(theirs), **options).layers
    return {layer.value: layer.matches for layer in layers if layer.value != "y"}


def test_a_changed_weight_is_named_with_its_step(tmp_path):
    result = located(CHANGED, LAYERS, save=tmp_path)
    assert (result.cause.kind, result.cause.node, result.cause.value) == ("changed", "scale", "scaled")
    assert "off by up to 6" in result.cause.detail
    assert result.cause.detail.endswith("B has other values in 'w'")
    assert result.notes == ()
    assert saved_nodes(tmp_path) == ["Mul"]
    assert saved_call(tmp_path)[1]["scaled"].tolist() == [1, 4, 9]


def test_only_the_weights_of_the_first_changed_step_are_named():
    assert located(CHANGED.replace("{1, 1, 1}", "{1, 1, 9}"), LAYERS).cause.detail.endswith("values in 'w'")


def test_a_weight_of_another_shape_is_named():
    shorter = LAYERS.replace("float[3] w = {1, 2, 3}", "float[1] w = {1}")
    assert located(shorter, LAYERS).cause.detail.endswith("values in 'w'")


def test_a_changed_operator_names_no_weight():
    cause = located(LAYERS.replace("Mul", "Div"), LAYERS).cause
    assert (cause.kind, cause.op_type) == ("changed", "Div")
    assert "other values" not in cause.detail


def test_each_layer_has_the_error_so_far_and_its_own():
    size, scaled, y = located(CHANGED, LAYERS).layers
    assert (size.max_abs, size.cosine, size.error, size.own_error) == (0, 1, 0, 0)
    assert (scaled.node, scaled.op_type, scaled.value, scaled.matches) == ("scale", "Mul", "scaled", "scaled")
    assert scaled.max_abs == 6
    assert scaled.cosine == pytest.approx(152 / np.linalg.norm([1, 4, 15]) / np.linalg.norm([1, 4, 9]))
    assert scaled.error == pytest.approx(6 / np.linalg.norm([1, 4, 9]))
    assert scaled.own_error == scaled.error
    assert y.error == pytest.approx(6 / np.linalg.norm([2, 5, 10]))
    assert y.own_error == 0


def test_the_error_beside_zeros_is_relative_to_the_tested_value():
    (layer,) = located(graph("y = Abs(x)"), graph("y = Sub(x, x)")).layers
    assert layer.error == 1


def test_equal_zeros_have_no_error():
    (layer,) = located(graph("y = Sub(x, x)"), graph("h = Neg(x) y = Add(x, h)")).layers
    assert layer.error == 0


def test_a_changed_sequence_is_located():
    head = "g(float[n] x) => (seq(float[n]) y) "
    result = located(head + "{ y = SequenceConstruct(x) }", head + "{ y = SequenceConstruct(x, x) }")
    assert (result.cause.kind, result.cause.value) == ("changed", "y")


def test_a_model_that_cannot_take_the_other_ones_values_is_a_note():
    ours = graph("whole = Cast<to=7>(x) i = Sub(whole, whole) y = Gather(x, i)")
    theirs = graph("whole = Cast<to=7>(x) i = Add(whole, whole) y = Cast<to=1>(i)")
    result = located(ours, theirs)
    assert result.cause is None
    assert "A does not run on B's inner values" in result.notes[0]


def test_an_output_of_another_shape_has_no_figures():
    result = located(graph("y = Concat<axis=0>(x, x)"), graph("y = Abs(x)"))
    (layer,) = result.layers
    assert (layer.max_abs, layer.cosine, layer.error, layer.own_error) == (None, None, None, None)
    assert result.cause.detail.endswith("float[6] against float[3]")


def test_an_output_of_another_shape_is_not_fed_to_the_nodes_that_read_it():
    outputs = "g(float[n] x) => (float[?] h, float[?] y) "
    ours = outputs + "{ h = Concat<axis=0>(x, x) y = Concat<axis=0>(h, x) }"
    theirs = outputs + "{ h = Abs(x) y = Concat<axis=0>(x, x, x) }"
    assert [layer.own_error for layer in located(ours, theirs).layers] == [None, 0]


def test_changed_strings_are_located():
    encoding = """g(float[n] x) => (string[n] y) {{
        y = ai.onnx.ml.LabelEncoder<keys_floats=[1.0], values_strings=["{}"]>(x) }}"""
    cause = located(encoding.format("cat"), encoding.format("dog")).cause
    assert cause.kind == "changed"
    assert "'cat' and 'dog'" in cause.detail


def test_equal_models_have_layers_and_no_cause():
    result = located(LAYERS, LAYERS.replace("[scale]", "[other]"))
    assert result.verdict == "same"
    assert [layer.error for layer in result.layers] == [0, 0, 0]
    assert (result.cause, result.notes) == (None, ())


def test_copies_of_one_file_are_one_model():
    assert located(LAYERS, LAYERS).layers == ()


def test_equal_files_with_other_external_data_are_two_models(tmp_path):
    for name, text in (("a", CHANGED), ("b", LAYERS)):
        subject = model(text)
        for tensor in subject.graph.initializer:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
        (tmp_path / name).mkdir()
        path = tmp_path / name / "m.onnx"
        onnx.save(subject, path, save_as_external_data=True, location="m.data", size_threshold=0)
    assert (tmp_path / "a/m.onnx").read_bytes() == (tmp_path / "b/m.onnx").read_bytes()
    assert compare_models(tmp_path / "a/m.onnx", tmp_path / "b/m.onnx", locate=True).cause.kind == "changed"


def test_a_changed_weight_that_the_outputs_hide_is_still_named():
    hidden = [text.replace("{1, 1, 1}", "{1e6, 1e6, 1e6}") for text in (CHANGED, LAYERS)]
    result = located(*hidden)
    assert result.verdict == "rounding"
    assert (result.cause.kind, result.cause.node) == ("changed", "scale")
    assert result.notes == ()


def test_a_changed_weight_within_a_stated_tolerance_is_only_a_note():
    result = located(CHANGED, LAYERS, atol=10)
    assert result.cause is None
    assert result.notes == ("B has other values in 'w'",)


def test_a_step_that_the_next_one_undoes_is_no_cause():
    result = located(graph("h = Neg(x) y = Abs(h)"), graph("h = Relu(x) y = Abs(h)"))
    assert result.verdict == "same"
    assert result.cause is None


def test_a_weight_in_another_type_is_not_called_changed():
    half = graph("single = Cast<to=1>(w) y = Mul(x, single)", ", float16 w = {11878}")
    result = located(half, graph("y = Mul(x, w)", ", float w = {0.1}"), atol=1e-3)
    assert result.verdict == "rounding"
    assert result.notes == ()


def test_rounding_that_a_later_step_magnifies(tmp_path):
    exact = graph("h = Mul(x, w) whole = Floor(h) y = Neg(whole)", ", float w = {1}")
    result = located(exact.replace("w = {1}", "w = {0.999999}"), exact, save=tmp_path)
    assert (result.cause.kind, result.cause.op_type) == ("magnifies", "Floor")
    assert saved_nodes(tmp_path) == ["Floor"]
    assert saved_call(tmp_path)[1]["whole"].tolist() == [1, 2, 3]


def test_a_fusion_in_one_of_two_models_is_not_taken_for_magnified_rounding():
    ours = graph("size = Abs(x) y = Neg(size)")
    fusing = named("FusesAbsAndNegAlways")
    result = located(ours, graph("size = Relu(x) y = Neg(size)"), backend=fusing, against=fusing)
    assert (result.cause.kind, result.cause.nodes) == ("fused", ("size", "y"))


def test_two_models_on_two_backends_are_searched_for_a_fault_of_the_backend():
    ours = graph("size = Abs(x) y = Neg(size)")
    result = located(ours, ours.replace("size", "other"), backend=named("FusesAbsAndNeg"))
    assert (result.cause.kind, result.cause.nodes) == ("fused", ("size", "y"))


def test_a_changed_step_comes_before_a_fault_of_the_backend():
    ours = graph("h = Mul(x, two) size = Abs(h) y = Neg(size)")
    result = located(ours, ours.replace("(x, two)", "(x, ten)"), backend=named("FusesAbsAndNeg"))
    assert (result.cause.kind, result.cause.value) == ("changed", "h")


def test_a_step_of_several_nodes_is_saved_whole_with_one_output(tmp_path):
    ours = graph("size = Abs(x) grown = Mul(size, ten) shifted = Add(grown, two) y = Exp(shifted)")
    result = located(ours, graph("size = Abs(x) y = Neg(size)"), save=tmp_path)
    assert result.cause.nodes == ("grown", "shifted", "y")
    inputs, outputs = saved_call(tmp_path)
    assert (list(inputs), list(outputs)) == (["size"], ["y"])


def test_a_model_that_fails_on_any_backend_is_located_in_itself(tmp_path):
    sizes = ", int64[2] square = {2, 2}"
    failing = graph("h = Neg(x) size = Abs(h) rows = Reshape(size, square) y = ReduceSum(rows)", sizes)
    steps = []
    ours = failing.replace("float[?] y", "float[] y")
    result = located(ours, graph("y = Abs(x)"), save=tmp_path, progress=steps.append)
    assert steps[-1].startswith("looking for the failure: ")
    assert (result.cause.kind, result.cause.value, result.cause.side) == ("fails", "rows", "a")
    assert "cannot be reshaped" in result.cause.detail
    assert saved_nodes(tmp_path) == ["Neg", "Abs", "Reshape"]


def test_the_search_tells_its_progress():
    steps = []
    located(CHANGED, LAYERS, progress=steps.append)
    assert steps == [
        "recording 3 values on A",
        "recording 3 values on B",
        "running each step of A on B's values: 3 values match",
    ]


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        pytest.param(
            "a = Mul(x, two) b = Exp(a) y = Neg(b)",
            "p = Mul(x, ten) q = Exp(p) y = Neg(q)",
            {"a": "p", "b": "q"},
            id="by structure, however far apart",
        ),
        pytest.param(
            "a = Exp(x) b = Neg(x) y = Add(a, b)",
            "b = Exp(x) a = Neg(x) y = Add(b, a)",
            {"a": "b", "b": "a"},
            id="names that are swapped",
        ),
        pytest.param(
            "a = Mul(x, two) b = Mul(x, ten) y = Sub(a, b)",
            "q = Mul(x, ten) p = Mul(x, two) y = Sub(p, q)",
            {"a": "p", "b": "q"},
            id="the nearest of one structure",
        ),
        pytest.param(
            "a = Mul(x, two) b = Mul(x, ten) y = Sub(a, b)",
            "b = Mul(x, two) a = Mul(x, ten) y = Sub(b, a)",
            {"a": "b", "b": "a"},
            id="an equal value before an equal name",
        ),
        pytest.param(
            "a = Mul(x, two) y = Neg(a)",
            "a = Mul(x, ten) three = Constant<value_float=3.0>() p = Mul(x, three) y = Add(a, p)",
            {"a": "a"},
            id="an equal name before a nearer value",
        ),
        pytest.param(
            "a = Abs(x) y = Neg(a)",
            "p = Relu(x) a = Abs(x) y = Add(a, p)",
            {"a": "a"},
            id="an equal name and structure before equal content",
        ),
        pytest.param(
            "a = Abs(x) y = Neg(a)",
            "a = Relu(x) p = Abs(x) y = Add(a, p)",
            {"a": "p"},
            id="structure before a name",
        ),
        pytest.param(
            "a = Add(x, two) y = Neg(a)",
            "p = Neg(x) a = Mul(p, p) y = Neg(a)",
            {"a": "a"},
            id="a name with a value that is alike",
        ),
        pytest.param(
            "a = Add(x, ten) y = Neg(a)",
            "p = Neg(x) a = Mul(p, p) y = Neg(a)",
            {},
            id="not a name alone",
        ),
        pytest.param(
            "a = Neg(x) y = Exp(a)",
            "a = Abs(x) y = Exp(a)",
            {"a": "a"},
            id="a name with the same sources",
        ),
        pytest.param(
            "a = Add(x, x) y = Neg(a)",
            "near = Constant<value_float=2.1>() p = Mul(x, near) y = Neg(p)",
            {"a": "p"},
            id="content within a tenth",
        ),
        pytest.param(
            "a = Add(x, x) y = Neg(a)",
            "far = Constant<value_float=2.5>() p = Mul(x, far) y = Neg(p)",
            {},
            id="not content further off",
        ),
        pytest.param(
            "near = Constant<value_float=2.1>() a = Mul(x, near) b = Sum(x, x) y = Mul(a, b)",
            "p = Add(x, x) y = Neg(p)",
            {"b": "p"},
            id="content only where each is the nearest to the other",
        ),
        pytest.param(
            "a = Sub(x, x) y = Exp(a)",
            "zero = Constant<value_float=0.0>() p = Mul(x, zero) y = Exp(p)",
            {},
            id="not content that is all one number",
        ),
        pytest.param(
            "a = Greater(x, two) y = Where(a, x, ten)",
            "p = Less(two, x) y = Where(p, x, ten)",
            {},
            id="not whole numbers by content",
        ),
        pytest.param(
            "a = Cast<to=7>(x) y = Cast<to=1>(a)",
            "a = Abs(x) y = Abs(a)",
            {},
            id="not integers with floats",
        ),
        pytest.param(
            "a = Concat<axis=0>(x, x) y = ReduceMax(a)",
            "a = Abs(x) y = ReduceMax(a)",
            {},
            id="not another shape",
        ),
        pytest.param(
            "a = Abs(x) y = Neg(a)",
            "a = SequenceConstruct(x) y = ConcatFromSequence<axis=0>(a)",
            {},
            id="not a tensor with a sequence",
        ),
        pytest.param(
            "a = Sub(x, x) y = Exp(a)",
            "zero = Constant<value_float=0.0>() a = Mul(x, zero) y = Exp(a)",
            {"a": "a"},
            id="zeros of one name",
        ),
        pytest.param(
            "a = Abs(x) b = Abs(x) y = Add(a, b)",
            "p = Abs(x) y = Add(p, p)",
            {"a": "p"},
            id="each value once",
        ),
        pytest.param(
            "wide = Cast<to=11>(x) a = Mul(wide, wide) y = Cast<to=1>(a)",
            "p = Mul(x, ten) y = Neg(p)",
            {"a": "p"},
            id="through a cast in A",
        ),
        pytest.param(
            "a = Mul(x, two) y = Neg(a)",
            "q = QuantizeLinear(x, two) back = DequantizeLinear(q, two) p = Mul(back, ten) y = Neg(p)",
            {"a": "p"},
            id="through a quantiser in B",
        ),
        pytest.param(
            "a, b = Split<num_outputs=2>(x) y = Concat<axis=0>(a, b)",
            "b, a = Split<num_outputs=2>(x) y = Concat<axis=0>(b, a)",
            {"a": "b", "b": "a"},
            id="by the place among a node's outputs",
        ),
        pytest.param(
            "w = Neg(two) size = Shape(x) a = Expand(w, size) y = Mul(x, a)",
            "w = Neg(two) size = Shape(x) a = Expand(w, size) y = Add(x, a)",
            {},
            id="no layer for weights and sizes",
        ),
    ],
)
def test_which_values_match(ours, theirs, expected):
    assert matches(ours, theirs) == expected


def test_an_output_matches_the_output_though_an_inner_value_equals_it():
    (layer,) = located(graph("y = Abs(x)"), graph("size = Abs(x) y = Neg(size)")).layers
    assert layer.matches == "y"


def test_a_step_in_half_precision_does_not_stand_in_front_of_a_changed_one():
    ours = graph(
        "half = Cast<to=10>(x) back = Cast<to=1>(half) square = Mul(back, back) y = Mul(square, two)"
    )
    theirs = graph("square = Mul(x, x) y = Mul(square, ten)")
    assert located(ours, theirs, X + 2.0**-11.1, backend="reference", against="reference").cause.value == "y"


def test_large_values_match_by_content_too():
    x = np.linspace(-1, 1, 1000, dtype=np.float32)
    theirs = "q = Mul(x, ten) p = Mul(x, two) y = Add(p, q)"
    assert matches("a = Sum(x, x) y = Neg(a)", theirs, x=x) == {"a": "p"}


def test_a_weight_that_is_computed_is_blamed_and_not_its_reader():
    ours = graph("w = Neg(stored) y = Mul(x, w)", ", float stored = {1}")
    cause = located(ours, ours.replace("stored = {1}", "stored = {5}")).cause
    assert cause.value == "w"
    assert cause.detail.endswith("values in 'stored'")


@pytest.mark.parametrize(
    "theirs", ["w = Abs(two) y = Mul(x, w)", "w = Neg(ten) y = Mul(x, w)", "v = Neg(two) y = Div(x, v)"]
)
def test_weights_of_one_name_that_are_made_in_other_ways_do_not_match(theirs):
    assert located(graph("w = Neg(two) y = Mul(x, w)"), graph(theirs)).cause.value == "y"
