"""`tensors_only` as a step of an edit. The lowering itself is tested with `graphs`."""

import numpy as np
import pytest

from onnxbind import Session, Signature, UnsupportedError, ValidationError
from onnxbind.auditing import audit
from onnxbind.conformance import compare_models
from onnxbind.editing import _steps, edit
from onnxbind.typeinfo import TensorInfo
from onnxbind.values import compare, pack_inputs, sample, unpack_outputs
from tests.editing.models import IRIS, bare, edited
from tests.paths import EXPORTED_MODELS
from tests.sessions.models import AFFINE, model

SEQUENCE = """g(seq(float[?,n]) items, float[1,n] bias) => (float[?,n] y) {
    h = ConcatFromSequence<axis=0>(items) y = Add(h, bias) }"""


def through_tensors(result, call):
    signature = Signature.from_model(result)
    assert all(
        isinstance(info, TensorInfo) for info in (*signature.inputs.values(), *signature.outputs.values())
    )
    return unpack_outputs(signature, bare(result, pack_inputs(signature, call)))


@pytest.mark.parametrize(
    "name",
    ["sklearn_dictvectorizer_map_input", "sklearn_zipmap_string_labels", "torchscript_optional_to_list"],
)
def test_an_export_gives_the_same_values_through_tensors(name):
    path = EXPORTED_MODELS / name / "model.onnx"
    call = sample(Signature.from_model(path, derive=True), seed=3)
    actual = through_tensors(edit(path, tensors_only=True), call)
    for output, expected in Session(path).run(call).items():
        assert not compare(actual[output], expected)


def test_containers_are_lowered_after_every_other_change():
    traced = edit(IRIS, dims={"X[0]": 1})
    result = edit(
        traced, rename={"output_probability": "p"}, dims={"X[0]": "batch"}, mend=True, tensors_only=True
    )
    scores = through_tensors(result, {"X": [[5.1, 3.5, 1.4, 0.2], [6.7, 3.0, 5.2, 2.3]]})["p"]
    assert [max(row, key=row.get) for row in scores] == ["setosa", "virginica"]


def test_a_lowering_that_changes_a_value_is_refused(monkeypatch):
    def reversing(signature, results):
        return {name: value[::-1] for name, value in unpack_outputs(signature, results).items()}

    monkeypatch.setattr(_steps, "unpack_outputs", reversing)
    with pytest.raises(ValidationError, match="gives another 'y' than the original"):
        edited(SEQUENCE, tensors_only=True)
    assert edited(SEQUENCE, tensors_only=True, verify=False).metadata_props


def test_a_nesting_that_cannot_be_lowered_is_named():
    with pytest.raises(UnsupportedError, match="'x'"):
        edited("g(seq(seq(float)) x) => (int64 y) { y = SequenceLength(x) }", tensors_only=True)


def test_a_model_without_containers_is_left_as_it_is(cli, tmp_path):
    assert edited(AFFINE, tensors_only=True) == model(AFFINE)
    (tmp_path / "m.onnx").write_bytes(model(AFFINE).SerializeToString())
    result = cli("edit", tmp_path / "m.onnx", "-o", tmp_path / "out.onnx", "--tensors-only")
    assert "note: the model has no sequence, map or optional to lower" in result.stdout


def test_the_command_prints_the_new_types(cli, tmp_path):
    result = cli("edit", IRIS, "-o", tmp_path / "out.onnx", "--tensors-only")
    assert "output_probability" in result.stdout
    assert "note" not in result.stdout


def test_a_lowered_model_takes_no_change_that_would_spoil_its_record():
    lowered = edit(IRIS, tensors_only=True)
    assert edit(lowered, tensors_only=True).graph == lowered.graph
    with pytest.raises(ValidationError, match="edit the model that it was made from"):
        edit(lowered, rename={"X": "x"})


def test_the_audit_and_a_comparison_make_up_a_lowered_sequence_that_holds_together():
    lowered = edited(SEQUENCE, tensors_only=True)
    result = audit(lowered)
    assert result.ok
    assert result.observed.inputs["items.shapes"] == Signature.from_model(lowered).inputs["items.shapes"]
    assert "items.values is part of a sequence, so its axes were not varied" in result.notes
    assert compare_models(lowered, against_optimization="disable").verdict == "same"


def test_items_of_unlike_shapes_go_through():
    items = [np.ones((1, 2), np.float32), np.zeros((0, 2), np.float32), np.full((2, 2), 3, np.float32)]
    outputs = through_tensors(edited(SEQUENCE, tensors_only=True), {"items": items, "bias": [[0, 1]]})
    assert outputs["y"].tolist() == [[1, 2], [3, 4], [3, 4]]


def test_a_map_whose_texts_are_read_as_numbers_is_verified_with_made_up_ones():
    graph = "g(map(int64, string) x) => (float[1,?] y) { y = ai.onnx.ml.CastMap(x) }"
    assert through_tensors(edited(graph, tensors_only=True), {"x": {4: "1.5", 2: "7"}})["y"].tolist() == [
        [7, 1.5]
    ]
