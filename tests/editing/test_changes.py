"""Changes of types, sizes and outputs, and the ones that are refused."""

import numpy as np
import onnx
import pytest

from onnxbind import Signature, ValidationError
from onnxbind.editing import edit
from onnxbind.typeinfo import parse
from tests.editing.models import IRIS, bare, checked_types, edited, types
from tests.paths import ARCHITECTURES, EXPORTED_MODELS
from tests.sessions.models import AFFINE, model

X = np.float32([[1, 1, 2]])
TRACED = AFFINE.replace("[n,3]", "[1,3]")
BRANCHING = """g(bool c, float[1,2] x) => (float[1,2] y) { h = Neg(x)
    y = If(c) <then_branch = a() => (float[1,2] p) { p = Add(x, h) },
               else_branch = b() => (float[1,2] q) { q = Abs(x) }> }"""


def test_changes_combine_and_reach_into_subgraphs():
    result = edited(
        BRANCHING, rename={"x": "h", "y": "p"}, dims={"h[0]": "n"}, types={"x": "double", "y": "float16"}
    )
    assert checked_types(result) == {"c": "bool", "h": "double[n,2]", "p": "float16[n,2]"}
    assert bare(result, {"c": np.array(False), "h": -np.ones((3, 2))})["p"].tolist() == [[1, 1]] * 3


def test_the_given_model_is_left_as_it_is():
    original = model(AFFINE)
    edit(original, rename={"x": "z"}, types={"y": "double"}, dims={"n": 1}, ranges={"x": (0, 1)})
    edit(original, outputs=["scaled"])
    assert original == model(AFFINE)


def test_a_model_may_be_bytes():
    assert edit(model(AFFINE).SerializeToString(), dims={"n": 1}) == edited(AFFINE, dims={"n": 1})


@pytest.mark.parametrize("dtype", ["float16", "double", "int32", "uint8"])
def test_an_input_takes_another_element_type(dtype):
    result = edited(AFFINE, types={"x": dtype})
    assert checked_types(result) == {"x": f"{dtype}[n,3]", "y": "float[n,3]"}
    assert bare(result, {"x": X.astype(dtype)})["y"].tolist() == [[2, 3, 7]]


@pytest.mark.parametrize("dtype", ["float16", "double"])
def test_an_output_gets_another_element_type(dtype):
    y = bare(edited(AFFINE, types={"y": dtype}), {"x": X})["y"]
    assert y.dtype == dtype
    assert y.tolist() == [[2, 3, 7]]


def test_the_type_that_a_value_has_adds_no_cast():
    assert edited(AFFINE, types={"x": "float"}).graph == model(AFFINE).graph


def test_a_whole_type_declares_the_shape_too():
    result = edited(TRACED, types={"x": parse("double[batch,3]")})
    assert checked_types(result) == {"x": "double[batch,3]", "y": "float[batch,3]"}


def test_an_input_of_unknown_rank_gets_a_shape():
    result = edited("g(float[] x) => (float[] y) { y = Neg(x) }", types={"x": "float[n,?]"})
    assert checked_types(result)["x"] == "float[n,?]"


def test_an_output_that_was_declared_with_the_wrong_rank_is_corrected():
    result = edited(AFFINE.replace("(float[n,3] y)", "(float[7] y)"), types={"y": "float[n,3]"})
    assert checked_types(result)["y"] == "float[n,3]"


@pytest.mark.parametrize(
    ("dims", "expected"),
    [
        ({"n": 4}, "float[4,3]"),
        ({"n": 0}, "float[0,3]"),
        ({"n": "batch"}, "float[batch,3]"),
        ({"n": None}, "float[?,3]"),
    ],
)
def test_a_dimension_is_fixed_renamed_or_freed(dims, expected):
    assert checked_types(edited(AFFINE, dims=dims)) == {"x": expected, "y": expected}


@pytest.mark.parametrize("axis", ["x[0]", "x[-2]", "x:0"])
def test_one_axis_is_freed(axis):
    assert checked_types(edited(TRACED, dims={axis: "batch"})) == {
        "x": "float[batch,3]",
        "y": "float[batch,3]",
    }


def test_one_axis_is_fixed():
    assert checked_types(edited(AFFINE, dims={"x[0]": 4}))["x"] == "float[4,3]"


def test_a_dimension_is_fixed_inside_arithmetic_too():
    result = edit(EXPORTED_MODELS / "torch_dynamo_kv_cache" / "model.onnx", dims={"batch": 1, "seq": 1})
    assert checked_types(result)["present.0.key"] == 'float[1,2,"past + 1",4]'


def test_a_freed_axis_takes_any_size_though_inner_sizes_were_recorded():
    graph = "g(float[1,3] x) => (float[1,3] y) { h = Neg(x) size = Shape(h) y = Reshape(h, size) }"
    result = edit(onnx.shape_inference.infer_shapes(model(graph)), dims={"x[0]": "batch"})
    assert not result.graph.value_info
    assert bare(result, {"x": np.ones((5, 3), np.float32)})["y"].shape == (5, 3)


def test_recorded_inner_sizes_stay_while_the_inputs_keep_theirs():
    original = onnx.shape_inference.infer_shapes(model(AFFINE))
    assert edit(original, types={"x": "float[n,3]"}).graph == original.graph


def test_an_inner_value_becomes_the_output_and_the_rest_goes():
    result = edited(AFFINE, outputs=["scaled"], rename={"scaled": "features"})
    assert checked_types(result) == {"x": "float[n,3]", "features": "float[n,3]"}
    assert [node.op_type for node in result.graph.node] == ["Mul"]
    assert [tensor.name for tensor in result.graph.initializer] == ["w"]
    assert bare(result, {"x": X})["features"].tolist() == [[1, 2, 6]]


@pytest.mark.parametrize(
    ("outputs", "names"), [(["y", "scaled", "y"], ["y", "scaled"]), ("scaled", ["scaled"])]
)
def test_outputs_come_in_the_given_order_and_once_each(outputs, names):
    assert [value.name for value in edited(AFFINE, outputs=outputs).graph.output] == names


def test_outputs_whose_names_are_swapped_are_both_kept():
    result = edited(AFFINE, outputs=["scaled", "y"], rename={"y": "scaled", "scaled": "y"})
    outputs = bare(result, {"x": X})
    assert outputs["y"].tolist() == [[1, 2, 6]]
    assert outputs["scaled"].tolist() == [[2, 3, 7]]


def test_an_anonymous_axis_that_stays_anonymous_changes_nothing():
    original = onnx.shape_inference.infer_shapes(model(AFFINE.replace("[n,3]", "[?,3]")))
    assert edit(original, types={"x": "float[?,3]"}).graph == original.graph


def test_a_size_cannot_be_asked_of_an_output_that_is_no_tensor():
    graph = "g(float[n] x) => (seq(float[n]) y) { y = SequenceConstruct(x) }"
    with pytest.raises(ValidationError, match="y: expected 2 on axis 0"):
        edited(graph, dims={"y[0]": 2})


def test_a_kept_output_keeps_its_declaration():
    graph = "g(float[n] x) => (float[count] y, float[n] z) { y = Unique(x) z = Neg(x) }"
    assert types(edited(graph, outputs=["y"], verify=False))["y"] == "float[count]"


def test_an_inner_value_is_not_declared_with_the_names_that_inference_makes_up():
    graph = "g(float[n] x) => (float[?] y) { h = Unique(x) y = Neg(h) }"
    assert types(edited(graph, outputs=["h"], verify=False))["h"] == "float[?]"


UNINFERRED = "g(float[n,2,2] x) => (float[n,2,2] y) { h = com.microsoft.Inverse(x) y = Neg(h) }"


def test_an_inner_value_that_inference_cannot_type_is_typed_by_running_it():
    assert types(edited(UNINFERRED, outputs=["h"]))["h"].startswith("float[n,")


def test_without_running_it_such_a_value_needs_its_type():
    with pytest.raises(ValidationError, match="h: expected a type"):
        edited(UNINFERRED, outputs=["h"], verify=False)
    result = edited(UNINFERRED, outputs=["h"], types={"h": "float[n,2,2]"}, verify=False)
    assert types(result)["h"] == "float[n,2,2]"
    assert len(result.graph.node) == 1


def test_zipmap_goes_and_leaves_its_labels():
    feeds = {"X": np.float32([[5.1, 3.5, 1.4, 0.2]])}
    result = edit(IRIS, no_zipmap=True, rename={"output_probability": "scores"})
    labels = Signature.from_model(result).constraints.labels["scores"]
    scores = dict(zip(labels, bare(result, feeds)["scores"][0], strict=True))
    assert scores == bare(onnx.load(IRIS), feeds)["output_probability"][0]


def test_the_labels_of_a_zipmap_keep_their_order():
    graph = """g(float[n,3] x) => (seq(map(int64,float)) y) {
        y = ai.onnx.ml.ZipMap<classlabels_int64s=[9, 2, 5]>(x) }"""
    result = edited(graph, no_zipmap=True)
    assert Signature.from_model(result).constraints.labels == {"y": (9, 2, 5)}
    assert bare(result, {"x": X})["y"].tolist() == X.tolist()


def test_a_transformer_takes_int32():
    result = edit(ARCHITECTURES / "bert_ts" / "model.onnx", types={"input_ids": "int32"}, dims={"batch": 1})
    assert checked_types(result)["input_ids"] == "int32[1,seq]"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dims": {"batch": 1}}, "dimension's name"),
        ({"dims": {"z[0]": 1}}, "an input or output"),
        ({"dims": {"x[2]": 1}}, "rank of 2, got axis 2"),
        ({"dims": {"x[-3]": 1}}, "rank of 2, got axis -3"),
        ({"dims": {"n": -1}}, "a size, a name or None, got -1"),
        ({"dims": {"n": 2**63}}, "a size, a name or None, got 9223"),
        ({"dims": {"n": True}}, "a size, a name or None, got True"),
        ({"dims": {"n": 1.5}}, "a size, a name or None, got 1.5"),
        ({"outputs": ["scale"]}, "did you mean 'scaled'"),
        ({"outputs": []}, "a value of the graph"),
        ({"types": {"X": "double"}}, "did you mean 'x'"),
        ({"types": {"x": "seq(float)"}}, "tensor type"),
        ({"types": {"x": "float[n]"}}, "rank of 2, got rank 1"),
        ({"types": {"x": "float[n,3,1]"}}, "rank of 2, got rank 3"),
        ({"no_zipmap": True}, "ZipMap"),
    ],
)
def test_a_bad_edit_is_named(changes, cause):
    with pytest.raises(ValidationError, match=cause):
        edited(AFFINE, verify=False, **changes)


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        ("g(seq(float) x) => (int64 y) { y = SequenceLength(x) }", "one tensor type to another"),
        ("g(float[1] x) => (float[1] y) <float[1] x = {1}> { y = Neg(x) }", "a value that can be cast"),
        ("g(float[1] x) => (float[1] x, float[1] y) { y = Neg(x) }", "a value that can be cast"),
    ],
    ids=["sequence", "initializer", "input and output"],
)
def test_a_value_that_cannot_be_cast_is_refused(graph, cause):
    with pytest.raises(ValidationError, match=cause):
        edited(graph, types={"x": "double"})


TWO = (
    'g(float[a] x, float[b] w) => (float[a] y, float["a + 2*b"] z) { y = Neg(x) z = Concat<axis=0>(x, w, w) }'
)


@pytest.mark.parametrize("verify", [True, False])
def test_two_dimensions_can_be_swapped(verify):
    result = edited(TWO, dims={"a": "b", "b": "a"}, ranges={"a": (1, 9)}, verify=verify)
    assert types(result) == {"x": "float[b]", "w": "float[a]", "y": "float[b]", "z": 'float["b + 2*a"]'}


def test_swapped_dimensions_keep_their_constraints():
    stated = edited(TWO, ranges={"a": (1, 9)}, multiples={"b": 2})
    constraints = Signature.from_model(edit(stated, dims={"a": "b", "b": "a"})).constraints
    assert constraints.ranges == {"b": (1, 9)}
    assert constraints.multiples == {"a": 2}


def test_outputs_follow_the_only_axis_that_had_their_dimension():
    result = edited(TWO, dims={"x[0]": "seq"}, verify=False)
    assert types(result)["y"] == "float[seq]"
    assert types(result)["z"] == 'float["seq + 2*b"]'


@pytest.mark.parametrize(
    ("dims", "expected"),
    [({"x[0]": "seq"}, "float[a]"), ({"x[0]": "seq", "w[0]": "time"}, "float[?]")],
    ids=["another input has it", "two successors"],
)
def test_outputs_follow_no_other(dims, expected):
    assert types(edited(TWO.replace("[b]", "[a]"), dims=dims, verify=False))["y"] == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"labels": {"output_probability": ["a", "b", "c"]}}, "the keys of its maps"),
        ({"labels": {"output_label": ["a", "b"]}}, "labels for the model's classes"),
        ({"labels": {"output_probability": ["virginica", "b", "c"]}, "no_zipmap": True}, "in order"),
    ],
)
def test_labels_must_fit_the_classes_of_the_graph(options, cause):
    with pytest.raises(ValidationError, match=cause):
        edit(IRIS, verify=False, **options)


def test_the_keys_of_a_map_may_be_stated_as_its_labels():
    keys = ("setosa", "versicolor", "virginica")
    result = edit(IRIS, labels={"output_probability": keys})
    assert Signature.from_model(result).constraints.labels == {"output_probability": keys}
