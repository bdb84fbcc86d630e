import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxbind import ValidationError
from onnxbind.conformance import compare_models
from onnxbind.editing import edit
from onnxbind.testdata_loader import load_case
from tests.paths import ARCHITECTURES, EXPORTED_MODELS
from tests.real_models import minilm
from tests.sessions.models import AFFINE, model

PLANTED = "tests.comparing.planted"
BERT = ARCHITECTURES / "bert_ts" / "model.onnx"
KERNELS = ("Softmax", "Attention", "GroupQueryAttention", "Conv")


def architectures(*quick):
    names = sorted(path.parent.name for path in ARCHITECTURES.glob("*/model.onnx"))
    marked = [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]
    return pytest.mark.parametrize("name", marked)


def nodes_of(folder):
    return [node.op_type for node in load_case(folder).model.graph.node if node.op_type != "Constant"]


@architectures("bert_ts")
def test_a_wrong_kernel_is_located_and_saved(name, monkeypatch, tmp_path):
    path = ARCHITECTURES / name / "model.onnx"
    present = [node.op_type for node in onnx.load(path).graph.node]
    kernel = next(each for each in KERNELS if each in present)
    monkeypatch.setenv("PLANTED_FAULT", f"kernel:{kernel}")
    result = compare_models(path, backend=PLANTED, save=tmp_path)
    assert (result.verdict, result.cause.op_type, result.cause.kind) == ("different", kernel, "wrong")
    assert nodes_of(tmp_path) == [kernel]


@architectures("resnet_ts")
def test_one_changed_weight_is_located(name, tmp_path):
    path = ARCHITECTURES / name / "model.onnx"
    changed = onnx.load(path)
    read = {each for node in changed.graph.node if node.op_type != "Gather" for each in node.input}
    weights = [t for t in changed.graph.initializer if t.data_type in (1, 10) and t.dims and t.name in read]
    weights = [tensor for tensor in weights if "cache" not in tensor.name and np.prod(tensor.dims) >= 8]
    tensor = weights[len(weights) // 2]
    array = numpy_helper.to_array(tensor).copy()
    array.flat[0] += 2
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    result = compare_models(changed, path, save=tmp_path)
    assert (result.cause.kind, tensor.name in result.cause.detail) == ("changed", True)
    # Softmax cancels a change in the key's bias, and a quantised layer can round a change away.
    assert result.verdict == "different" or "key.bias" in tensor.name or name.endswith("qdq")
    assert len(nodes_of(tmp_path)) <= 3


@pytest.mark.slow
def test_a_fault_of_fusion_is_located_in_few_loads(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("PLANTED_FAULT", "fused:Div:Erf")
    result = compare_models(BERT, backend=PLANTED, save=tmp_path)
    assert (result.cause.op_type, result.cause.kind, nodes_of(tmp_path)) == ("Erf", "fused", ["Div", "Erf"])
    assert result.loads < 3 * np.log2(len(onnx.load(BERT).graph.node))
    assert [cli("test", tmp_path, "--backend", each).exit_code for each in (PLANTED, "onnxruntime")] == [1, 0]


@pytest.mark.parametrize(("fault", "kind"), [("crash", "fails"), ("nan", "wrong")])
@pytest.mark.slow
def test_a_crash_and_a_nan_are_located(fault, kind, monkeypatch):
    monkeypatch.setenv("PLANTED_FAULT", f"{fault}:Add")
    cause = compare_models(model(AFFINE), backend=PLANTED, locate=True).cause
    assert (cause.value, cause.kind) == ("y", kind)


def test_the_first_nan_of_both_sides_is_located():
    text = "g(float[9] x) => (float[9] y) { a = Neg(x) r = Sqrt(a) y = Abs(r) }"
    result = compare_models(model(text), against="reference", locate=True)
    assert (result.cause.value, result.cause.kind) == ("r", "non_finite")


def test_a_random_side_is_called_that():
    text = "g(float[9] x) => (float[9] y) { r = RandomNormalLike(x) y = Add(x, r) }"
    result = compare_models(model(text), locate=True)
    assert (result.random, result.cause.op_type) == (("a", "b"), "RandomNormalLike")


@pytest.mark.slow
def test_a_float16_copy_is_rounding_unless_a_tolerance_says_otherwise():
    half = edit(ARCHITECTURES / "bert_ts_fp16" / "model.onnx", types={"input_ids": "int32"}, verify=False)
    result = compare_models(half, BERT)
    (logits,) = result.outputs
    assert (result.verdict, logits.top_class, logits.cosine > 0.9999) == ("rounding", 1, True)
    bounds = (logits.passing_tolerance, logits.passing_tolerance / 2)
    verdicts = [compare_models(half, BERT, rtol=bound, atol=bound).verdict for bound in bounds]
    assert verdicts == ["rounding", "different"]


@pytest.mark.parametrize("name", ["sklearn_zipmap_string_labels", "torchscript_optional_to_list"])
def test_maps_and_sequences_are_compared(cli, name):
    folder = EXPORTED_MODELS / name
    options = ["--inputs", folder / "test_data_set_0", "--optimization", "disable", "--json"]
    result = cli("compare", folder / "model.onnx", *options)
    report = json.loads(result.stdout)
    assert (result.exit_code, report["format"], report["verdict"], report["cause"]) == (0, 1, "same", None)


def test_the_command_prints_figures_and_the_cause(cli, tmp_path):
    onnx.save(model(AFFINE), tmp_path / "b.onnx")
    onnx.save(model(AFFINE.replace("{1, 2, 3}", "{1, 2, 5}")), tmp_path / "a.onnx")
    (tmp_path / "x.json").write_text("[[1, 1, 2]]")
    arguments = [
        "compare",
        tmp_path / "a.onnx",
        tmp_path / "b.onnx",
        "--inputs",
        tmp_path / "x.json",
        "--locate",
    ]
    (figures,) = json.loads(cli(*arguments, "--json").stdout)["outputs"]
    a, b = np.array([2, 3, 11]), np.array([2, 3, 7])
    cosine = a @ b / np.linalg.norm(a) / np.linalg.norm(b)
    assert [figures[key] for key in ("max_abs", "max_rel", "cosine")] == pytest.approx([4, 4 / 7, cosine])
    result = cli(*arguments)
    assert (result.exit_code, "Cause: Mul node 'scaled'" in result.stdout) == (1, True)


def test_an_unknown_dimension_is_refused():
    with pytest.raises(ValidationError, match="'batch'"):
        compare_models(model(AFFINE), dims={"batch": 2})


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["openvino", "tract"])
def test_minilm_differs_between_runtimes_by_rounding_only(backend):
    pytest.importorskip(backend)
    assert compare_models(minilm(), backend=backend).verdict == "rounding"


@pytest.mark.slow
def test_quantised_minilm_gives_its_error_by_layer():
    layers = compare_models(minilm("model_quantized.onnx"), minilm(), locate=True).layers
    assert all(any(f"layer.{n}/output" in each.node and each.error > 0 for each in layers) for n in range(6))
