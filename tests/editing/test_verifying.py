"""Before it gives a model, `edit` runs it beside the original, and at new sizes of what it freed."""

import numpy as np
import pytest

from onnxbind import FormatError, Signature, SignatureWarning, UnsupportedError, ValidationError
from onnxbind.auditing import _bounds
from onnxbind.editing import edit
from tests.editing.models import IRIS, bare, checked_types, edited, types
from tests.paths import EXPORTED_MODELS, PIPELINES
from tests.sessions.models import AFFINE, model


def misdeclared(declared, nodes, constants=""):
    """A model in which `gap` is 0, until `n` is fixed at 4. Then it is 3.

    `kept` has one element but is declared with `n`, and onnxruntime folds a size that is declared as fixed.
    """
    return f"""g(float[n] x) => ({declared} y) <int64[1] one = {{1}}, float[n] kept{constants}> {{
        zeros = Sub(x, x) kept = Unique(zeros) count = Shape(kept) gap = Sub(count, one)
        drift = Cast<to=1>(gap) {nodes} }}"""


def drifting(error, size=1):
    """Fixing `n` changes `y` by the share `error`."""
    constants = f", float step = {{{size * error / 3:.9e}}}, float size = {{{size:.9e}}}"
    return misdeclared("float[1]", "change = Mul(drift, step) y = Add(size, change)", constants)


def test_the_misdeclared_model_really_changes():
    feeds = {"x": np.ones(4, np.float32)}
    assert bare(model(drifting(3)), feeds)["y"] == 1
    assert bare(edited(drifting(3), dims={"n": 4}, verify=False), feeds)["y"] == 4


@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
def test_a_result_may_differ_from_the_original_by_what_compare_calls_rounding(size):
    assert types(edited(drifting(1e-4, size), dims={"n": 4}))["x"] == "float[4]"
    with pytest.raises(ValidationError, match="another 'y' than the original"):
        edited(drifting(1.5e-4, size), dims={"n": 4})


@pytest.mark.parametrize(
    ("declared", "nodes"),
    [
        ("int64[1]", "big = Constant<value_int=1000000000>() y = Add(big, gap)"),
        ("string[1]", "y = Cast<to=8>(gap)"),
        ("float[?]", "y = Expand(drift, count)"),
        ("float[1]", "minus = Neg(drift) y = Sqrt(minus)"),
        ("seq(float[1])", "y = SequenceConstruct(drift)"),
    ],
    ids=["integer", "string", "shape", "nan", "sequence"],
)
def test_any_kind_of_other_result_is_refused(declared, nodes):
    with pytest.raises(ValidationError, match="another 'y' than the original"):
        edited(misdeclared(declared, nodes), dims={"n": 4})


@pytest.mark.parametrize(
    "changes", [{"rename": {"y": "z"}}, {"types": {"y": "float16"}}, {"types": {"x": "double"}}]
)
def test_another_change_does_not_hide_a_wrong_result(changes):
    with pytest.raises(ValidationError, match="than the original"):
        edited(drifting(0.1), dims={"n": 4}, **changes)


def test_probabilities_are_compared_with_the_maps_that_they_replace():
    graph = misdeclared(
        "seq(map(int64,float))",
        "row = Concat<axis=0>(drift, drift) y = ai.onnx.ml.ZipMap<classlabels_int64s=[1, 2]>(row)",
    )
    with pytest.raises(ValidationError, match="another 'y' than the original"):
        edited(graph, dims={"n": 4}, no_zipmap=True)


def test_a_steady_output_is_compared_beside_a_random_one():
    graph = drifting(0.1).replace("(float[1] y)", "(float[n] noise, float[1] y)")
    with pytest.raises(ValidationError, match="another 'y' than the original"):
        edited(graph.replace("zeros =", "noise = RandomNormalLike(x) zeros ="), dims={"n": 4})


def test_a_random_model_can_be_edited():
    result = edited(
        "g(float[n] x) => (float[n] y) { y = RandomNormalLike(x) }", dims={"n": 9}, types={"x": "double"}
    )
    assert checked_types(result)["y"] == "float[9]"


def test_random_whole_numbers_need_not_agree():
    # The original draws one number and the result four, so they differ even under one seed.
    graph = misdeclared(
        "int64[1]",
        "draws = Expand(drift, count) r = RandomNormalLike<scale=1e6>(draws) "
        "total = ReduceSum(r) y = Cast<to=7>(total)",
    )
    assert types(edited(graph, dims={"n": 4}))["y"] == "int64[1]"


@pytest.mark.parametrize(
    "changes",
    [{"rename": {"x": "z"}}, {"types": {"x": "double"}}, {"dims": {"n": 1}}, {"outputs": ["y"]}],
)
def test_each_change_of_the_graph_is_run(changes):
    broken = AFFINE.replace("Mul", "Nonesuch")
    with pytest.raises((FormatError, UnsupportedError), match="Nonesuch"):
        edited(broken, **changes)
    assert edited(broken, verify=False, **changes).graph.node


def test_taking_a_zipmap_off_is_run():
    broken = """g(float[n,2] x) => (seq(map(int64,float)) y) {
        h = Nonesuch(x) y = ai.onnx.ml.ZipMap<classlabels_int64s=[1, 2]>(h) }"""
    with pytest.raises((FormatError, UnsupportedError), match="Nonesuch"):
        edited(broken, no_zipmap=True)


def test_an_original_that_does_not_load_is_not_blamed_on_the_edit():
    with pytest.raises(FormatError):
        edited("g(float[2] x, int64[2] i) => (float[2] y) { y = Add(x, i) }", rename={"x": "z"})


def test_a_cast_to_integers_does_not_hide_another_shape():
    with pytest.raises(ValidationError, match="another 'y' than the original"):
        edited(misdeclared("float[?]", "y = Expand(drift, count)"), dims={"n": 4}, types={"y": "int32"})


def test_a_result_that_does_not_load_is_refused():
    with pytest.raises(ValidationError, match="does not load"):
        edited(
            "g(float[n,k] x) => (float[n,1] y) <float[2,1] w = {1, 2}> { y = MatMul(x, w) }", dims={"x[1]": 5}
        )


def with_positions(count):
    """Adds the start of a table of `count` positions to its input."""
    return f"""g(float[2] x) => (float[2] y) <int64[1] count = {{{count}}}, int64[1] zero = {{0}}> {{
        table = ConstantOfShape(count) size = Shape(x) part = Slice(table, zero, size)
        [join] y = Add(x, part) }}"""


@pytest.mark.parametrize("count", [3, 5])
def test_a_freed_axis_that_fails_at_twice_or_three_times_its_size_is_refused_with_the_node(count):
    with pytest.raises(ValidationError, match="the Add node 'join' fails"):
        edited(with_positions(count), dims={"x[0]": "seq"})


def test_a_freed_axis_is_tried_within_its_stated_range():
    result = edited(with_positions(5), dims={"x[0]": "seq"}, ranges={"seq": (1, 5)})
    assert types(result) == {"x": "float[seq]", "y": "float[seq]"}


def test_a_freed_axis_that_may_only_shrink_is_tried_at_half_its_size():
    graph = "g(float[4] x) => (float[1] y) <int64[1] i = {{{}}}> {{ [pick] y = Gather(x, i) }}"
    changes = {"dims": {"x[0]": "seq"}, "ranges": {"seq": (2, 4)}}
    assert types(edited(graph.format(1), **changes))["x"] == "float[seq]"
    with pytest.raises(ValidationError, match="the Gather node 'pick' fails"):
        edited(graph.format(3), **changes)


def test_an_axis_that_is_freed_without_a_name_is_tried_too():
    with pytest.raises(ValidationError, match="'join'"):
        edited(with_positions(2), dims={"x[0]": None})


def test_a_freed_axis_that_was_empty_is_tried_with_elements():
    with pytest.raises(ValidationError, match="'join'"):
        edited(with_positions(2).replace("float[2]", "float[0]"), dims={"x[0]": "past"})


def test_an_axis_that_is_freed_without_a_name_gives_the_outputs_none():
    graph = "g(float[1,3] x) => (float[1,3] y) { y = Neg(x) }"
    assert checked_types(edited(graph, dims={"x[0]": None})) == {"x": "float[?,3]", "y": "float[?,3]"}


def test_an_output_that_does_not_follow_a_freed_batch_keeps_its_one_row():
    graph = (
        "g(float[1,2] x, float[2] w) => (float[1,2] y, float[1,2] z) { y = Neg(x) z = Flatten<axis=0>(w) }"
    )
    assert checked_types(edited(graph, dims={"x[0]": "batch"}))["z"] == "float[1,2]"


def test_an_axis_is_freed_beside_values_that_have_no_shape():
    graph = """g(float[1] x, seq(float[2]) items, float[] any) => (seq(float[?]) y, float[] z) {
        y = SequenceInsert(items, x) z = Neg(any) }"""
    assert types(edited(graph, dims={"x[0]": "length"}))["x"] == "float[length]"


def test_a_freed_axis_may_take_only_multiples():
    graph = "g(float[4] x) => (float[1,4] y) <int64[2] s = {-1, 4}> { y = Reshape(x, s) }"
    result = edited(graph, dims={"x[0]": "length"})
    assert types(result) == {"x": "float[length]", "y": "float[?,4]"}


def test_a_freed_batch_is_never_folded_into_another_axis():
    graph = "g(float[1,2,2] x) => (float[1,4] y) <int64[2] s = {1, -1}> { [flat] y = Reshape(x, s) }"
    try:
        result = edited(graph, dims={"x[0]": "batch"})
    except ValidationError as refusal:
        outcome = str(refusal)
    else:
        outcome = bare(result, {"x": np.ones((3, 2, 2), np.float32)})["y"].shape
    assert outcome == (3, 4) or "the Reshape node 'flat'" in outcome


def test_a_freed_inner_axis_may_be_flattened():
    graph = "g(float[1,1,2] x) => (float[1,2] y) { y = Flatten(x) }"
    assert types(edited(graph, dims={"x[1]": "seq"}))["y"] == 'float[1,"2*seq"]'


def test_a_freed_batch_may_be_flattened_row_by_row():
    graph = "g(float[1,2,2] x) => (float[1,4] y) { y = Flatten(x) }"
    assert checked_types(edited(graph, dims={"x[0]": "batch"}))["y"] == "float[batch,4]"


def test_outputs_are_declared_as_the_calls_showed_them():
    forest = EXPORTED_MODELS / "sklearn_untrue_output_shape" / "model.onnx"
    assert types(edit(forest, types={"X": "float[rows,4]"}))["variable"].endswith(",3]")
    assert types(edit(forest, rename={"X": "rows"}))["variable"] == "float[?,1]"


def test_an_output_follows_the_sizes_that_were_free_before_too():
    graph = "g(float[1,seq] x) => (float[?,?] y) { y = Transpose(x) }"
    assert checked_types(edited(graph, dims={"x[0]": "batch"}))["y"] == "float[seq,batch]"


def test_a_size_for_an_output_must_be_the_one_that_calls_show():
    graph = "g(float[n] x) => (float[?] y) { y = ReduceMax(x) }"
    assert checked_types(edited(graph, dims={"y[0]": 1}))["y"] == "float[1]"
    with pytest.raises(ValidationError, match="y: expected 2 on axis 0"):
        edited(graph, dims={"y[0]": 2})


def test_an_axis_of_an_output_can_be_freed():
    assert types(edited(AFFINE, dims={"y[1]": None}))["y"] == "float[n,?]"


PICKY = "g(string[1] i) => (float[1] y) { y = Cast<to=1>(i) }"


def test_an_original_that_does_not_run_verifies_nothing():
    with pytest.raises(ValidationError, match="an original that runs on these inputs.*Cast node 'y' fails"):
        edited(PICKY, rename={"y": "z"})
    with pytest.raises(ValidationError, match="an original that runs on these inputs"):
        edited(PICKY, rename={"y": "z"}, inputs={"i": ["one"]})


def test_a_real_call_verifies_where_made_up_values_fail(tmp_path):
    (tmp_path / "call.json").write_text('{"text": ["1"]}')
    for inputs in ({"text": ["1"]}, tmp_path / "call.json"):
        result = edited(PICKY, rename={"i": "text"}, dims={"text[0]": "n"}, inputs=inputs)
        assert checked_types(result) == {"text": "string[n]", "y": "float[n]"}


def test_a_real_call_must_fit_the_edited_model():
    with pytest.raises(ValidationError, match="text"):
        edited(PICKY, rename={"i": "text"}, inputs={"i": ["1"]})


def test_a_pipeline_that_refuses_unknown_categories_is_verified_without_inputs():
    result = edit(PIPELINES / "matrix_mixed_ridge.onnx", rename={"variable": "price"})
    assert [value.name for value in result.graph.output] == ["price"]


def test_a_small_output_beside_a_large_one_is_held_to_its_own_size():
    constants = ", float[2] step = {0, 0.01}, float[2] size = {500000, 0.2}"
    changing = misdeclared("float[2]", "change = Mul(drift, step) y = Add(size, change)", constants)
    with pytest.raises(ValidationError, match="another 'y' than the original"):
        edited(changing, dims={"n": 4})


def test_a_wrong_output_is_declared_with_the_name_that_an_axis_gets():
    graph = "g(float[?,2] x) => (int64[1] y) { y = ArgMax<axis=1, keepdims=0>(x) }"
    assert types(edited(graph, dims={"x[0]": "N"}))["y"] == "int64[N]"


@pytest.mark.parametrize("declared", ["int64[1,3]", "int64[1,?]"])
def test_a_size_that_follows_the_values_is_left_open(declared):
    graph = f"g(float[3] x) => ({declared} y) {{ h = Exp(x) y = NonZero(h) }}"
    assert types(edited(graph, dims={"x[0]": "length"}, ranges={"x": (-1, 1)}))["y"] == "int64[1,?]"


def test_a_size_that_no_call_varied_is_not_declared():
    graph = """g(float[2] x, float[k] z) => (float[9] y) <float[5] w = {1, 2, 3, 4, 5}> {
        h = Max(z, w) t = com.microsoft.Gelu(z) m = Sum(h, h) y = Identity(t) unused = Neg(x) }"""
    result = edited(graph, dims={"x[0]": "length"}, ranges={"k": (5, 5)})
    assert types(result)["y"] == "float[?]"


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("h = Abs(x) k = Sub(low, h) y = Sqrt(k)", "no call gave a finite number"),
        ("y = Slice(x, zero, zero)", "it was empty in every call"),
        ("h = Sigmoid(x) k = Expand(h, many) y = Bernoulli(k)", "it is random"),
        ("y = RandomNormalLike(x)", "it is random, and was compared only without its noise"),
    ],
)
def test_an_output_that_was_not_verified_is_named(nodes, cause):
    graph = f"""g(float[1] x) => (float[?] y, float[1] z) <float low = {{-1}}, int64[1] zero = {{0}},
        int64[1] many = {{999}}> {{ {nodes} z = Neg(x) }}"""
    with pytest.warns(SignatureWarning) as caught:
        edited(graph, rename={"x": "w"})
    assert [str(each.message) for each in caught] == [f"the output 'y' could not be verified: {cause}"]


def test_a_real_call_may_have_other_sizes_than_the_original_takes():
    result = edited(PICKY, dims={"i[0]": "length"}, inputs={"i": ["1", "2", "3"]})
    assert types(result)["y"] == "float[length]"


def test_the_matrix_of_a_zipmap_is_verified_under_other_labels():
    result = edit(IRIS, no_zipmap=True, labels={"output_probability": ["a", "b", "c"]})
    assert Signature.from_model(result).constraints.labels["output_probability"] == ("a", "b", "c")


def sliced(start, end):
    return f"""g(float[8] x) => (float[{len(range(8)[start:end])}] y) <int64[1] start = {{{start}}},
        int64[1] end = {{{end}}}> {{ y = Slice(x, start, end) }}"""


def test_a_freed_size_gets_the_bound_at_which_the_model_cuts_it():
    result = edited(sliced(0, 64), dims={"x[0]": "seq"})
    assert Signature.from_model(result).constraints.ranges == {"seq": (None, 64)}
    assert types(result)["y"] == "float[seq]"


def test_a_cut_that_the_traced_size_had_too_is_declared_in_the_output():
    result = edited(sliced(-4, 2**40), dims={"x[0]": "seq"})
    assert not Signature.from_model(result).constraints
    assert types(result)["y"] == 'float["min(seq, 4)"]'


def test_a_freed_size_gets_the_multiple_that_it_needs():
    graph = "g(float[8] x) => (float[2,4] y) <int64[2] s = {-1, 4}> { y = Reshape(x, s) }"
    assert Signature.from_model(edited(graph, dims={"x[0]": "seq"})).constraints.multiples == {"seq": 4}


def test_a_size_that_the_graph_has_unrolled_is_not_freed():
    graph = "g(float[4] x) => (float[4] y) <int64[4] steps = {0, 1, 2, 3}> { y = Gather(x, steps) }"
    with pytest.raises(ValidationError, match="needs all of seq up to its old size, 4, and uses no more"):
        edited(graph, dims={"x[0]": "seq"})


def test_a_freed_size_of_which_the_audit_cannot_tell_is_warned_of(monkeypatch):
    monkeypatch.setattr(_bounds, "extent_of", lambda axis, _: axis.at(3) and None)
    graph = "g(float[8] x) => (float[2,4] y) <int64[2] s = {-1, 4}> { y = Reshape(x, s) }"
    with pytest.warns(SignatureWarning, match="the audit of the freed sizes could not tell: which sizes seq"):
        edited(graph, dims={"x[0]": "seq"})


def test_a_drawn_class_is_random_though_it_may_come_twice():
    graph = """g(float[1,2] x) => (int32[1,1] y) <float[2] odds = {9, 0}> {
        zero = Sub(x, x) h = Add(zero, odds) y = Multinomial(h) }"""
    with pytest.warns(SignatureWarning, match="'y' could not be verified: it is random"):
        edited(graph, rename={"x": "z"})


def test_an_untyped_output_is_declared_with_the_sizes_that_it_follows():
    graph = "g(float[n,k] x) => (y) { h = com.microsoft.Gelu(x) y = Transpose(h) }"
    assert types(edited(graph, outputs=["y"], ranges={"n": (2, 3), "k": (2, 3)}))["y"] == "float[k,n]"


def test_a_last_bit_that_flips_a_step_in_some_calls_is_no_fault():
    nodes = "top = ReduceMax(x) whole = Min(top, two) change = Mul(drift, step) "
    nodes += "h = Add(whole, change) k = Exp(h) t = Log(k) y = Floor(t)"
    graph = misdeclared("float[1]", nodes, ", float step = {-1e-7}, float two = {2}")
    assert types(edited(graph, dims={"n": 4}))["y"] == "float[1]"


def quantised(step):
    """The exponential and its logarithm leave 2.5 within a last bit, where the quantiser has a step."""
    nodes = "zero = ReduceMax(zeros) h = Add(zero, edge) change = Mul(drift, step) k = Add(h, change) "
    nodes += "e = Exp(k) t = Log(e) q = QuantizeLinear(t, scale) y = DequantizeLinear(q, scale)"
    return misdeclared(
        "float[1]", nodes, f", float step = {{{step}}}, float edge = {{2.5}}, float scale = {{1}}"
    )


def test_a_quantiser_may_flip_a_step_in_every_call():
    feeds = {"x": np.ones(4, np.float32)}
    assert (
        bare(edited(quantised("2e-7"), dims={"n": 4}), feeds)["y"]
        != bare(model(quantised("2e-7")), feeds)["y"]
    )
