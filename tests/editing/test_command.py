import numpy as np
import onnx
import onnxruntime
import pytest

from onnxbind import Session, Signature, ValidationError
from onnxbind.editing import edit
from tests.paths import ARCHITECTURES, EXPORTED_MODELS
from tests.sessions.models import AFFINE, model
from tests.training.models import model_of, normal

IRIS = EXPORTED_MODELS / "sklearn_zipmap_string_labels" / "model.onnx"
BRANCHING = """g(bool c, float[1,2] x) => (float[1,2] y) { h = Neg(x)
    y = If(c) <then_branch = a() => (float[1,2] p) { p = Add(x, h) },
               else_branch = b() => (float[1,2] q) { q = Abs(x) }> }"""


def types(edited):
    onnx.checker.check_model(edited, full_check=True)
    signature = Signature.from_model(edited)
    return {name: str(info) for name, info in (signature.inputs | signature.outputs).items()}


def bare(edited, **feeds):
    return onnxruntime.InferenceSession(edited.SerializeToString()).run(None, feeds)


def test_changes_combine_and_reach_into_subgraphs():
    original = model(BRANCHING)
    edited = edit(
        original, rename={"x": "h", "y": "p"}, dims={"h[0]": "n"}, types={"x": "double", "y": "float16"}
    )
    assert types(edited) == {"c": "bool", "h": "double[n,2]", "p": "float16[n,2]"}
    assert bare(edited, c=np.array(False), h=-np.ones((3, 2)))[0].tolist() == [[1, 1]] * 3
    assert original == model(BRANCHING)


def test_a_dimension_is_fixed_inside_arithmetic_too():
    edited = edit(EXPORTED_MODELS / "torch_dynamo_kv_cache" / "model.onnx", dims={"batch": 1, "seq": 1})
    assert types(edited)["present.0.key"] == 'float[1,2,"past + 1",4]'


def test_an_inner_value_becomes_the_output():
    edited = edit(model(AFFINE), outputs=["scaled"], rename={"scaled": "features"})
    assert (types(edited)["features"], len(edited.graph.node)) == ("float[n,3]", 1)


def test_zipmap_goes_and_leaves_its_labels():
    edited, x = edit(IRIS, no_zipmap=True), np.float32([[5.1, 3.5, 1.4, 0.2]])
    labels = Signature.from_model(edited).constraints.labels["output_probability"]
    scores = dict(zip(labels, bare(edited, X=x)[1][0], strict=True))
    assert scores == pytest.approx(Session(IRIS).run([x])["output_probability"][0])


def test_constraints_follow_their_subjects():
    stated = edit(model(AFFINE), ranges={"x": (0, 1), "n": (1, 8)}, labels={"y": ["a", "b", "c"]})
    renamed = Signature.from_model(edit(stated, rename={"x": "pixels", "y": "z"}, dims={"n": 4})).constraints
    assert (renamed.ranges, renamed.labels) == ({"pixels": (0, 1)}, {"z": ("a", "b", "c")})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rename": {"X": "a"}}, "did you mean 'x'"),
        ({"rename": {"x": "y"}}, "no other input or output"),
        ({"dims": {"batch": 1}}, "dimension's name"),
        ({"dims": {"x[2]": 1}}, "rank of 2"),
        ({"outputs": ["scale"]}, "did you mean 'scaled'"),
        ({"types": {"x": "seq(float)"}}, "tensor type"),
        ({"no_zipmap": True}, "ZipMap"),
        ({"ranges": {"z": (0, 1)}}, "'z'"),
        ({"columns": {"x": ["a", "b"]}}, "matrix of 2 columns"),
        ({"labels": {"y": ["a", "b"]}}, "2 classes"),
    ],
)
def test_a_bad_edit_is_named(changes, cause):
    with pytest.raises(ValidationError, match=cause):
        edit(model(AFFINE), **changes)


def test_a_size_that_the_graph_pins_is_not_freed(cli, tmp_path):
    text = "g(float[1,4] x) => (float[1,2,2] y) <int64[3] s = {1, 2, 2}> { [split] y = Reshape(x, s) }"
    onnx.save(model(text), tmp_path / "m.onnx")
    result = cli("edit", tmp_path / "m.onnx", "-o", tmp_path / "out.onnx", "--type", "x=float[batch,4]")
    assert (result.exit_code, "Reshape node 'split'" in result.stderr) == (1, True)
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


def test_a_batch_that_would_be_folded_into_another_axis_is_not_freed():
    text = "g(float[1,2,2] x) => (float[1,4] y) <int64[2] s = {1, -1}> { [flat] y = Reshape(x, s) }"
    with pytest.raises(ValidationError, match="'flat'"):
        edit(model(text), dims={"x[0]": "batch"})


def test_the_command_copies_external_data_and_prints_the_diff(cli, tmp_path):
    (tmp_path / "new").mkdir()
    weights, x = normal(40, 30), normal(2, 40)
    layer = model_of(
        "(float[1,40] x) => (float[1,30] y) { h = MatMul(x, w) y = Add(h, b) }", w=weights, b=normal(30)
    )
    onnx.save(layer, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    options = ["--dim", "x[0]=batch", "--rename", "y=scores", "--range", "x=-9:9.5"]
    result = cli("edit", tmp_path / "m.onnx", "-o", tmp_path / "new" / "m.onnx", *options)
    assert all(rule in result.stdout for rule in ("input-size-freed", "output-renamed", "range-narrowed"))
    assert cli("edit", tmp_path / "m.onnx", "-o", tmp_path / "m.data", *options).exit_code == 2
    (tmp_path / "m.data").unlink()
    (found,) = onnxruntime.InferenceSession(tmp_path / "new" / "m.onnx").run(None, {"x": x})
    np.testing.assert_allclose(found, x @ weights + normal(30), atol=1e-4)


def test_a_transformer_takes_int32():
    edited = edit(ARCHITECTURES / "bert_ts" / "model.onnx", types={"input_ids": "int32"}, dims={"batch": 1})
    assert types(edited)["input_ids"] == "int32[1,seq]"
