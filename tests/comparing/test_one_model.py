"""Locating the node at which two backends part."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnxbind import OnnxBindError
from onnxbind.conformance import compare_models
from onnxbind.editing import edit
from onnxbind.testdata_loader import load_case
from tests.comparing.backends import named
from tests.comparing.models import compared, saved_call, saved_nodes
from tests.sessions.models import model

X = np.float32([1, 1, 1, 1])
CHAIN = """g(float[n] x) => (float[n] y) {
    grown = Exp(x) size = Abs(grown) [minus] negative = Neg(size) y = Add(negative, x) }"""


def located(graph, backend, x=X, **options):
    subject = model(graph) if isinstance(graph, str) else graph
    return compare_models(subject, backend=named(backend), inputs={"x": x}, locate=True, **options)


def fault(result):
    return result.cause.kind, result.cause.nodes


def test_nothing_is_located_unless_that_is_asked():
    result = compared(CHAIN, backend=named("WrongNeg"))
    assert result.verdict == "different"
    assert result.cause is None
    assert result.loads == 1


def test_sides_that_agree_have_no_cause_and_save_nothing(tmp_path):
    result = located(CHAIN, "Honest", save=tmp_path / "case")
    assert result.verdict == "same"
    assert (result.cause, result.saved, result.notes, result.loads) == (None, None, (), 1)
    assert not (tmp_path / "case").exists()


def test_a_wrong_kernel_is_named():
    steps = []
    result = located(CHAIN, "WrongNeg", progress=steps.append)
    assert (result.cause.node, result.cause.op_type, result.cause.value) == ("minus", "Neg", "negative")
    assert fault(result) == ("wrong", ("minus",))
    assert result.cause.side == "a"
    assert f"off by up to {0.05 * np.e:.3g}" in result.cause.detail
    assert result.loads == 3
    assert steps == ["recording 4 values on B", "each node by itself: 4 of 4 nodes", "one node: 1 of 4 nodes"]


def test_the_saved_case_has_the_node_with_real_inputs_and_the_trusted_outputs(tmp_path):
    result = compared(CHAIN, backend=named("WrongNeg"), inputs={"x": X}, save=tmp_path)
    assert result.saved == tmp_path
    assert result.to_json()["saved"] == str(tmp_path)
    assert saved_nodes(tmp_path) == ["Neg"]
    inputs, outputs = saved_call(tmp_path)
    np.testing.assert_allclose(inputs["size"], np.exp(X), rtol=1e-6)
    np.testing.assert_array_equal(outputs["negative"], -inputs["size"])
    assert load_case(tmp_path).rtol == pytest.approx(1.2e-4, rel=0.05)


def test_a_case_is_not_saved_over_a_compared_model(tmp_path):
    onnx.save(model(CHAIN), tmp_path / "model.onnx")
    with pytest.raises(OnnxBindError, match="would overwrite the input"):
        compare_models(model(CHAIN), tmp_path / "model.onnx", backend=named("WrongNeg"), save=tmp_path)
    assert onnx.load(tmp_path / "model.onnx") == model(CHAIN)


def test_wrong_integers_are_counted():
    graph = "g(float[n] x) => (int64[1] y) { y = ArgMax(x) }"
    assert "1 of 1 elements differ, by up to 1" in located(graph, "WrongArgMax").cause.detail


def test_a_nan_of_one_side_is_a_wrong_kernel():
    result = located(CHAIN, "NanFromNeg")
    assert fault(result) == ("wrong", ("minus",))
    assert "NaN or infinity differs in 4 of 4 elements" in result.cause.detail


NEG_THEN_ABS = "g(float[n] x) => (float[n] y) { negative = Neg(x) y = Abs(negative) }"


def test_the_first_of_two_wrong_nodes_is_named_though_the_second_is_worse():
    assert located(NEG_THEN_ABS, "WrongNegAndWorseAbs").cause.op_type == "Neg"


def test_a_clearly_wrong_node_comes_before_a_barely_wrong_one():
    assert located(NEG_THEN_ABS, "BarelyWrongNeg").cause.op_type == "Neg"
    assert located(NEG_THEN_ABS, "BarelyWrongNegAndWrongAbs").cause.op_type == "Abs"


HIDING = "g(float[n] x) => (float[n] y) <float big = {1000}> { negative = Neg(x) y = Add(negative, big) }"


def test_a_wrong_kernel_that_the_outputs_hide_makes_the_verdict_different():
    result = located(HIDING, "WrongNeg")
    assert result.outputs[0].verdict == "rounding"
    assert result.verdict == "different"
    assert fault(result) == ("wrong", ("negative",))


@pytest.mark.parametrize(("backend", "stated"), [("BarelyWrongNeg", {}), ("WrongNeg", {"atol": 0.1})])
def test_a_hidden_error_that_is_slight_or_allowed_stays_rounding(backend, stated):
    result = located(HIDING, backend, **stated)
    assert result.verdict == "rounding"
    assert result.cause is None


def test_a_stated_tolerance_finds_an_error_that_the_default_allows():
    assert located(NEG_THEN_ABS, "RoundsNegUp").cause is None
    assert fault(located(NEG_THEN_ABS, "RoundsNegUp", rtol=1e-7)) == ("wrong", ("negative",))


def test_nodes_that_are_wrong_only_when_fused(tmp_path):
    result = located(CHAIN, "FusesAbsAndNeg", save=tmp_path)
    assert fault(result) == ("fused", ("size", "minus"))
    assert result.cause.node == "minus"
    assert saved_nodes(tmp_path) == ["Abs", "Neg"]


def test_a_fused_case_leaves_out_a_neighbour_that_plays_no_part():
    graph = "g(float[n] x) => (float[n] y) { other = Exp(x) size = Abs(x) y = Add(other, size) }"
    assert fault(located(graph, "FusesAbsAndAdd")) == ("fused", ("size", "y"))


def test_a_fault_may_need_a_node_that_does_not_feed_it(tmp_path):
    graph = "g(float[n] x) => (float[n] y) { size = Abs(x) minus = Neg(x) y = Mul(size, minus) }"
    result = located(graph, "WrongNegBesideAbs", save=tmp_path)
    assert result.cause.node == "minus"
    assert saved_nodes(tmp_path) == ["Abs", "Neg"]


def test_the_number_of_loads_is_logarithmic():
    op_types = ["Relu"] * 128
    op_types[90:92] = ["Abs", "Neg"]
    op_types[92:] = ["Identity"] * 36
    nodes = " ".join(f"v{place + 1} = {op_type}(v{place})" for place, op_type in enumerate(op_types))
    result = located(f"g(float[n] x) => (float[n] v128) {{ v0 = Relu(x) {nodes} }}", "FusesAbsAndNeg")
    assert fault(result) == ("fused", ("v91", "v92"))
    assert result.loads <= 15


def test_a_node_that_only_magnifies_rounding():
    graph = "g(float[n] x) => (float[n] y) { negative = Neg(x) y = Floor(negative) }"
    result = located(graph, "RoundsNegUp")
    assert fault(result) == ("magnifies", ("negative", "y"))
    assert result.cause.op_type == "Floor"


def test_a_fusion_that_goes_on_though_its_inner_values_are_outputs_does_not_magnify():
    assert fault(located(CHAIN, "FusesAbsAndNegAlways")) == ("fused", ("size", "minus"))


def test_a_wrong_shape_is_not_taken_for_magnified_rounding():
    result = located(CHAIN.replace("=> (float[n]", "=> (float[]"), "ReshapesNegBesideAbs")
    assert fault(result) == ("fused", ("size", "minus"))
    assert "float[1,4] against float[4]" in result.cause.detail


def test_a_real_fusion_that_misapplies_scales_is_not_cleared():
    graph = """g(int8[1,2] x) => (float[1,2] y)
    <float s = {1}, int8 z = {0}, int8[2,2] w = {1,2,3,4}, float[2] ws = {1,4}, int8[2] wz = {0,0}> {
        a = DequantizeLinear(x, s, z) b = DequantizeLinear<axis=1>(w, ws, wz) y = Gemm<transB=1>(a, b) }"""
    result = compared(graph, against_optimization="disable", inputs={"x": [[1, 1]]}, locate=True)
    # Once onnxruntime mends this, the verdict is `same`.
    assert result.verdict == "same" or fault(result) == ("fused", ("a", "b", "y"))


def test_a_jump_does_not_stand_in_front_of_a_real_fault():
    graph = """g(float[n] x) => (float[n] y) {
        negative = Neg(x) whole = Floor(negative) size = Abs(whole) y = Add(size, x) }"""
    assert fault(located(graph, "RoundsAndFuses")) == ("fused", ("size", "y"))


QUANTISED = """g(float[200] x) => (float[200] y) <float step = {0.125}> {
    q = QuantizeLinear(x, step) back = DequantizeLinear(q, step) size = Abs(back) y = Neg(size) }"""


@pytest.mark.parametrize(
    ("backend", "kind", "nodes"),
    [
        ("FlipsOneStep", "magnifies", ("q",)),
        ("FlipsFourSteps", "magnifies", ("q",)),
        ("FlipsFiveSteps", "wrong", ("q",)),
        ("SkipsAStep", "wrong", ("q",)),
        ("FlipsAndFuses", "fused", ("size", "y")),
    ],
)
def test_a_quantiser_may_be_one_step_off_in_one_value_of_fifty(backend, kind, nodes):
    assert fault(located(QUANTISED, backend, np.full(200, 1.0625, np.float32))) == (kind, nodes)


def test_the_node_at_which_a_backend_raises(tmp_path):
    result = located(CHAIN, "RaisesAtNeg", save=tmp_path)
    assert fault(result) == ("fails", ("minus",))
    assert "no luck" in result.cause.detail
    inputs, outputs = saved_call(tmp_path)
    np.testing.assert_array_equal(outputs["negative"], -inputs["size"])


def test_a_failure_that_no_start_of_the_model_shows_is_a_note():
    subject = model(CHAIN)
    helper.set_model_props(subject, {"author": "someone"})
    result = located(subject, "RaisesAtMetadata", against=named("GivesOneOutput"))
    assert result.notes == ("no node was located: no part of the model shows the fault",)


def test_a_failure_that_takes_two_nodes():
    assert fault(located(CHAIN, "RaisesAtAbsAndNeg")) == ("fails", ("size", "minus"))


def test_a_part_that_the_backend_declines_is_not_taken_for_the_failure():
    assert fault(located(CHAIN, "RaisesAtNegAndDeclinesTheRest")) == ("fails", ("minus",))


def test_a_part_that_fails_in_its_own_way_is_not_taken_for_the_failure():
    assert fault(located(CHAIN, "RaisesAtNegAndPanicsAtTheRest")) == ("fails", ("minus",))


def test_a_part_that_the_trusted_side_declines_shows_nothing():
    result = located(CHAIN, "FusesAbsAndNeg", against=named("DeclinesAllButNeg"))
    assert fault(result) == ("fused", ("size", "minus"))


def test_a_failure_of_the_trusted_side_is_located_there():
    result = located(CHAIN, "Honest", against=named("RaisesAtNeg"))
    assert fault(result) == ("fails", ("minus",))
    assert result.cause.side == "b"


@pytest.mark.parametrize(("backend", "kind"), [("RaisesOnLarge", "fails"), ("DoublesLarge", "wrong")])
def test_the_search_takes_the_one_call_that_shows_the_fault(backend, kind, tmp_path):
    graph = edit(model("g(float[1] x) => (float[1] y) { y = Neg(x) }"), ranges={"x": (0, 0.6)})
    result = compare_models(graph, backend=named(backend), samples=12, seed=1, save=tmp_path)
    assert result.cause.kind == kind
    assert saved_call(tmp_path)[0]["x"] > 0.5


def test_a_trusted_side_that_keeps_its_inner_values_is_a_note():
    result = located(CHAIN, "WrongNeg", against=named("GivesOneOutput"))
    assert result.verdict == "different"
    assert result.cause is None
    assert result.notes[0].startswith("no node was located: B cannot give the model's inner values")


@pytest.mark.parametrize("backend", ["MisreadsMetadata", "RaisesAtMetadata"])
def test_a_fault_that_no_part_shows_is_a_note(backend):
    subject = model(CHAIN)
    helper.set_model_props(subject, {"author": "someone"})
    result = located(subject, backend)
    assert result.verdict == "different"
    assert result.cause is None
    assert result.notes == ("no node was located: no part of the model shows the fault",)


def test_a_node_in_a_subgraph_is_reported_as_the_outer_node():
    graph = """g(float[n] x) => (float[n] y) <bool c = {1}> {
        grown = Exp(x)
        [choice] chosen = If(c) <then_branch = a() => (float[n] p) { p = Neg(grown) },
                                 else_branch = b() => (float[n] q) { q = Abs(x) }>
        y = Add(chosen, x) }"""
    assert fault(located(graph, "NegIsAbs")) == ("wrong", ("choice",))


def test_an_error_does_not_pass_into_a_later_subgraph():
    graph = """g(float[n] x) => (float[n] y) <bool c = {1}> {
        negative = Neg(x)
        y = If(c) <then_branch = a() => (float[n] p) { p = Exp(negative) },
                   else_branch = b() => (float[n] q) { q = Abs(x) }> }"""
    assert fault(located(graph, "BarelyWrongNeg", X * 20)) == ("wrong", ("negative",))


def test_a_sequence_is_saved_with_the_node_that_makes_it(tmp_path):
    graph = """g(float[n] x) => (float[n] y) <int64 first = {0}> {
        grown = Exp(x) both = SequenceConstruct(grown, x) item = SequenceAt(both, first) y = Abs(item) }"""
    assert fault(located(graph, "WrongSequenceAt", save=tmp_path)) == ("wrong", ("both", "item"))
    assert list(saved_call(tmp_path)[1]) == ["item"]


def test_an_absent_optional_keeps_its_type_in_the_parts():
    graph = """g(float[n] x, optional(float[n]) extra) => (float[n] y) {
        has = OptionalHasElement(extra) negative = Neg(x) y = Where(has, x, negative) }"""
    result = compared(graph, backend=named("WrongNeg"), inputs={"x": X, "extra": None}, locate=True)
    assert fault(result) == ("wrong", ("negative",))


def test_weights_and_sizes_are_saved_as_constants(tmp_path):
    graph = """g(float[n] x) => (float[?,?] y) <int64[1] one = {1}, float[1] unrelated = {2}> {
        grown = Mul(x, unrelated) size = Shape(x) sizes = Concat<axis=0>(one, size)
        y = Reshape(grown, sizes) }"""
    assert fault(located(graph, "WrongReshape", save=tmp_path)) == ("wrong", ("y",))
    saved = load_case(tmp_path).model.graph
    assert [value.name for value in saved.input] == ["grown"]
    assert [numpy_helper.to_array(tensor).tolist() for tensor in saved.initializer] == [[1, 4]]


def unordered(subject):
    subject.graph.node.reverse()


def with_a_stale_shape(subject):
    subject.graph.value_info.append(helper.make_tensor_value_info("grown", onnx.TensorProto.FLOAT, [9, 9]))


def with_a_dead_node(subject):
    subject.graph.node.insert(0, helper.make_node("Neg", ["x"], ["unread"]))


def with_a_sparse_weight(subject):
    values = numpy_helper.from_array(np.float32([2]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64([1])), [4])
    subject.graph.sparse_initializer.append(sparse)
    subject.graph.node[-1].input[1] = "w"


def with_a_function(subject):
    body = [helper.make_node("Exp", ["a"], ["b"])]
    subject.functions.append(
        helper.make_function("own", "Grow", ["a"], ["b"], body, subject.opset_import[:1])
    )
    subject.opset_import.add(domain="own", version=1)
    subject.graph.node[0].CopyFrom(helper.make_node("Grow", ["x"], ["grown"], domain="own"))


def with_a_stated_range(subject):
    subject.CopyFrom(edit(subject, ranges={"x": (0, 1), "n": (1, 8)}))


def with_no_name(subject):
    subject.graph.name = ""


@pytest.mark.parametrize(
    "change",
    [
        unordered,
        with_a_stale_shape,
        with_a_dead_node,
        with_a_sparse_weight,
        with_a_function,
        with_a_stated_range,
        with_no_name,
    ],
)
def test_an_unusual_model_is_cut_into_valid_parts(change, tmp_path):
    subject = model(CHAIN)
    change(subject)
    assert fault(located(subject, "WrongNeg", save=tmp_path)) == ("wrong", ("minus",))
    onnx.checker.check_model(tmp_path / "model.onnx")
    assert not load_case(tmp_path).model.metadata_props
