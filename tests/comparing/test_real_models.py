"""`compare` on what real exporters write."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxbind.conformance import compare_models
from tests.comparing.backends import named
from tests.comparing.models import saved_nodes
from tests.paths import ARCHITECTURES, EXPORTED_MODELS, PIPELINES
from tests.real_models import minilm
from tools.bench.verdicts import changes, subjects

BERT = ARCHITECTURES / "bert_ts" / "model.onnx"
KERNELS = ("Softmax", "Attention", "GroupQueryAttention", "Conv")


def architectures(*quick):
    names = sorted(path.parent.name for path in ARCHITECTURES.glob("*/model.onnx"))
    marked = [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]
    return pytest.mark.parametrize("name", marked)


@architectures("bert_ts")
def test_a_wrong_kernel_is_located_and_saved(name, tmp_path):
    path = ARCHITECTURES / name / "model.onnx"
    present = [node.op_type for node in onnx.load(path).graph.node]
    kernel = next(each for each in KERNELS if each in present)
    result = compare_models(path, backend=named(f"Wrong{kernel}"), save=tmp_path)
    assert result.verdict == "different"
    assert (result.cause.kind, result.cause.op_type) == ("wrong", kernel)
    assert saved_nodes(tmp_path) == [kernel]


def middle_weight(graph):
    read = {name for node in graph.node if node.op_type != "Gather" for name in node.input}
    floats = [tensor for tensor in graph.initializer if tensor.data_type in (1, 10) and tensor.name in read]
    weights = [tensor for tensor in floats if "cache" not in tensor.name and np.prod(tensor.dims) >= 8]
    return weights[len(weights) // 2]


@architectures("resnet_ts")
def test_one_changed_weight_is_located(name, tmp_path):
    path = ARCHITECTURES / name / "model.onnx"
    changed = onnx.load(path)
    tensor = middle_weight(changed.graph)
    array = numpy_helper.to_array(tensor).copy()
    array.flat[0] += 2
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    result = compare_models(changed, path, save=tmp_path)
    assert result.cause.kind == "changed"
    assert tensor.name in result.cause.detail
    # Softmax cancels a change in the key's bias, and a quantised layer can round a change away.
    assert result.verdict == "different" or "key.bias" in tensor.name or name.endswith("qdq")
    assert len(saved_nodes(tmp_path)) <= 3


@pytest.mark.slow
def test_a_fault_of_fusion_is_located_in_few_loads(tmp_path):
    result = compare_models(BERT, backend=named("FusesDivAndErf"), save=tmp_path)
    assert (result.cause.kind, result.cause.op_type) == ("fused", "Erf")
    assert saved_nodes(tmp_path) == ["Div", "Erf"]
    assert result.loads < 3 * np.log2(len(onnx.load(BERT).graph.node))


def test_a_float16_copy_is_rounding_unless_a_tolerance_says_otherwise():
    half = ARCHITECTURES / "bert_ts_fp16" / "model.onnx"
    result = compare_models(half, BERT)
    (logits,) = result.outputs
    assert result.verdict == "rounding"
    assert logits.top_class > 0.95
    assert logits.cosine > 0.9999
    bound = logits.passing_tolerance
    assert compare_models(half, BERT, rtol=bound / 2, atol=bound / 2).verdict == "different"


@pytest.mark.parametrize("name", ["sklearn_zipmap_string_labels", "torchscript_optional_to_list"])
def test_exported_maps_and_sequences_are_the_same_without_optimisation(name):
    folder = EXPORTED_MODELS / name
    result = compare_models(folder / "model.onnx", inputs=folder / "test_data_set_0", optimization="disable")
    assert result.verdict == "same"
    assert result.outputs[-1].elements > 0


@architectures("llama_genai_fp32", "llama_kv_ts", "bert_ts_qdq", "qwen3_ts_fp16", "yolo_dynamo")
def test_optimisation_raises_no_false_alarm(name):
    result = compare_models(ARCHITECTURES / name / "model.onnx", against_optimization="disable")
    assert result.verdict in ("same", "rounding")
    assert result.made_up == 8


@pytest.mark.parametrize("name", ["columns_logistic", "matrix_strings_logistic", "tfidf_logistic"])
def test_a_pipeline_answers_to_made_up_calls(name):
    assert compare_models(PIPELINES / f"{name}.onnx", against_optimization="disable").verdict == "same"


@pytest.mark.parametrize(("seed", "count"), [(0, 5), pytest.param(1, 40, marks=pytest.mark.slow)])
def test_changes_that_alter_a_real_call_are_found_without_it(seed, count):
    for change in itertools.islice(changes(list(subjects()), seed), count):
        verdict = compare_models(change.model, change.subject.model).verdict
        assert verdict == "different", (change.subject.name, change.kind, change.place)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["openvino", "tract"])
def test_minilm_differs_between_runtimes_by_rounding_only(backend, real_workers):
    pytest.importorskip(backend)
    assert compare_models(minilm(), backend=backend).verdict == "rounding"


@pytest.mark.slow
def test_quantised_minilm_gives_its_error_by_layer(real_workers):
    layers = compare_models(minilm("model_quantized.onnx"), minilm(), locate=True).layers
    for block in range(6):
        assert any(f"layer.{block}/output" in layer.node and layer.error > 0 for layer in layers)
