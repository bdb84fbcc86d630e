"""Lowered models on onnxruntime-web, whose JavaScript takes and gives only tensors."""

import json
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxbind import Session
from onnxbind.testdata_loader import load_case
from onnxbind.typeinfo import Signature, read_signature
from onnxbind.values import open_inference, pack_inputs, sample, unpack_outputs
from tests.examples.test_bundle_programs import BROWSER, needs_packages
from tests.graphs.containers.lowering import assert_same, counted, lowered
from tests.graphs.containers.test_maps import casting
from tests.graphs.containers.test_sequences import SHAPES, rebuilding
from tests.paths import EXPORTED_MODELS, PIPELINES

pytestmark = [pytest.mark.slow, needs_packages]


def on_the_web(original, calls, folder):
    result = lowered(original)
    assert result != original
    onnx.save(result, folder / "model.onnx")
    signature = Signature.from_model(result)
    requests = [open_inference.request_to_json(pack_inputs(signature, call), signature) for call in calls]
    printed = subprocess.run(
        ["node", Path(__file__).with_name("run_on_web.mjs"), BROWSER],
        input=json.dumps([{"model": str(folder / "model.onnx"), "requests": requests}]),
        stdout=subprocess.PIPE,
        encoding="utf-8",
        check=True,
    ).stdout
    return [
        unpack_outputs(signature, open_inference.response_from_json(each)) for each in json.loads(printed)
    ]


def assert_as_in_python(original, calls, folder):
    session = Session(original)
    for outputs, call in zip(on_the_web(original, calls, folder), calls, strict=True):
        assert_same(outputs, session.run(call), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "name",
    ["sklearn_zipmap_string_labels", "sklearn_dictvectorizer_map_input", "torchscript_optional_to_list"],
)
def test_exported_models_give_what_their_framework_gave(name, tmp_path):
    case = load_case(EXPORTED_MODELS / name)
    results = on_the_web(case.model, [each.inputs for each in case.data_sets], tmp_path)
    for outputs, data_set in zip(results, case.data_sets, strict=True):
        assert_same(outputs, data_set.outputs, rtol=case.rtol, atol=case.atol)


@pytest.mark.parametrize(
    "name",
    [
        "binned_logistic",
        "columns_forest",
        "columns_logistic",
        "dictionary_trees",
        "divided_svm",
        "matrix_strings_logistic",
        "tfidf_logistic",
    ],
)
def test_pipelines(name, tmp_path):
    path = PIPELINES / f"{name}.onnx"
    calls = [sample(read_signature(path), seed=seed) for seed in range(3)]
    assert_as_in_python(onnx.load(path), calls, tmp_path)


@pytest.mark.parametrize(("element", "dtype"), [("float", np.float32), ("uint8", np.uint8), ("string", str)])
def test_sequences_of_any_shapes(element, dtype, tmp_path):
    last = counted(1, dtype=dtype)
    calls = [
        {"x": [counted(*shape, dtype=dtype) for shape in each], "last": last} for each in SHAPES.values()
    ]
    assert_as_in_python(rebuilding(element), calls, tmp_path)


@pytest.mark.parametrize("form", ["DENSE", "SPARSE"])
def test_castmap(form, tmp_path):
    assert_as_in_python(casting("float", "int64", form), [{"x": {9: 1.5, 1: -2.5}}, {"x": {}}], tmp_path)
