"""Real exports that were traced at one row take any batch."""

import numpy as np
import onnx
import pytest

from onnxbind.auditing import audit
from onnxbind.editing import edit
from tests.editing.models import IRIS, bare, checked_types, types
from tests.editing.rows import added, freed, require_rows
from tests.paths import ARCHITECTURES, DATA, PIPELINES

EXPORTS = sorted((DATA / "traced-at-one").glob("*.onnx"))


def with_axes(path):
    subject = onnx.load(path)
    return subject, {value.name: 0 for value in subject.graph.input if value.name != "temperature"}


@pytest.mark.parametrize("path", EXPORTS, ids=lambda path: path.stem)
def test_each_row_is_what_it_was_alone(path):
    subject, axes = with_axes(path)
    result = freed(subject, axes)
    axis = 1 if path.stem == "reader_slim" else 0
    require_rows(subject, axes, result, axis)
    onnx.checker.check_model(result, full_check=True)
    for value in result.graph.output:
        assert value.type.tensor_type.shape.dim[axis].dim_param == "batch"


@pytest.mark.parametrize("name", ["classifier_ts", "detector_ts", "windows_dynamo"])
def test_an_ordinary_export_gets_other_constants_and_no_other_node(name):
    subject, axes = with_axes(DATA / "traced-at-one" / f"{name}.onnx")
    assert added(subject, freed(subject, axes)).keys() <= {"Constant"}


@pytest.mark.parametrize("name", ["vision_dynamo", "recurrent_ts", "unet_dynamo"])
def test_attention_and_recurrence_take_the_rows_where_they_lie(name):
    subject, axes = with_axes(DATA / "traced-at-one" / f"{name}.onnx")
    assert added(subject, freed(subject, axes)).keys().isdisjoint({"Scan", "Transpose", "Reshape"})


def test_the_constants_that_held_the_size_are_gone():
    subject, axes = with_axes(DATA / "traced-at-one" / "vision_dynamo.onnx")
    result = freed(subject, axes)
    read = {name for node in result.graph.node for name in node.input}
    assert {tensor.name for tensor in result.graph.initializer} <= read
    assert audit(result).ok


@pytest.mark.parametrize("length", [1, 2, 16])
def test_a_free_length_stays_free(length):
    subject, axes = with_axes(DATA / "traced-at-one" / "gpt2_any_length_ts.onnx")
    require_rows(subject, axes, freed(subject, axes), counts=[3], sizes={"seq": length})


def test_dynamic_quantisation_keeps_a_scale_for_each_row():
    subject = edit(ARCHITECTURES / "bert_ts_int8dyn" / "model.onnx", dims={"batch": 1}, verify=False)
    axes = {value.name: 0 for value in subject.graph.input}
    require_rows(subject, axes, freed(subject, axes), counts=[3])


def test_a_classifier_gives_a_map_for_each_row():
    subject = edit(IRIS, dims={"X[0]": 1})
    rows = np.float32([[5.1, 3.5, 1.4, 0.2], [6.7, 3.0, 5.2, 2.3]])
    result = edit(subject, dims={"X[0]": "batch"})
    outputs = bare(result, {"X": rows})
    expected = bare(onnx.load(IRIS), {"X": rows})
    assert outputs["output_probability"] == expected["output_probability"]
    assert checked_types(result)["output_label"] == "string[batch]"
    assert "Scan" not in added(subject, result)


def test_the_columns_of_a_pipeline_are_one_batch_without_a_name():
    path = PIPELINES / "columns_logistic.onnx"
    axes = {value.name: 0 for value in onnx.load(path).graph.input}
    subject = edit(path, dims={f"{name}[0]": 1 for name in axes}, verify=False)
    result = freed(subject, axes, name=None)
    assert all("[?,1]" in types(result)[name] for name in axes)
    assert "Scan" not in added(subject, result)
