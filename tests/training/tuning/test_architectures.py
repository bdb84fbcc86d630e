"""Real exports train with no argument but their loss, to PyTorch's gradients."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from onnxbind import Session
from onnxbind.errors import SignatureWarning
from onnxbind.training import generate_artifacts
from tests.paths import ARCHITECTURES
from tests.training.models import model_of, normal
from tests.training.tuning.exports import TEXT, distance, facts_of, opened, path_of, steps

WITH_ANSWERS = sorted(path.parent.name for path in ARCHITECTURES.glob("*/meta.json"))


@pytest.mark.parametrize("name", WITH_ANSWERS)
def test_the_defaults_give_pytorchs_gradients(name, tmp_path):
    meta, feeds, data = facts_of(name)
    session = opened(name, tmp_path, loss=meta["loss"], freeze_batch_norm=True)
    loss = session.train_step(feeds).at(0)
    tolerance = meta.get("tolerance", 1e-4)
    assert loss == pytest.approx(data["loss"], rel=tolerance)
    answers = {key.removeprefix("grad:"): value for key, value in data.items() if key.startswith("grad:")}
    gradients = dict(session.gradients)
    assert distance(gradients, {key: answers[key] for key in answers if key in gradients}) < tolerance
    in_pytorch = [meta["names"][key][0] for key in answers if key in meta["names"]]
    trained = [meta["names"][key][0] for key in gradients if key in meta["names"]]
    assert sorted(trained) == sorted(set(in_pytorch))
    assert not [
        key for key in gradients if any(word in key for word in ("inv_freq", "cache", "scales", "_scale"))
    ]


def test_adapters_that_the_exporter_merged_are_apart_again(tmp_path):
    _, feeds, data = facts_of("qwen3_freshlora_ts")
    session = opened("qwen3_freshlora_ts", tmp_path, loss="mse", requires_grad=["*lora_*"])
    session.train_step(feeds)
    ours = sorted(np.linalg.norm(value) for value in session.gradients.values())
    theirs = sorted(np.linalg.norm(value) for key, value in data.items() if key.startswith("torch_grad:"))
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)


@pytest.mark.parametrize("name", ["llama_genai_int4", "qwen3_ts_nbits"])
def test_gradients_through_4_bit_weights_are_exact(name, tmp_path):
    model, (_, feeds, _) = onnx.load(path_of(name)), facts_of(name)
    for setting in (
        each for node in model.graph.node for each in node.attribute if each.name == "accuracy_level"
    ):
        setting.i = 0
    session = opened(model, tmp_path, loss="mse", requires_grad=["*.0.input_layernorm.weight"])
    session.train_step(feeds)
    [(key, gradient)] = session.gradients.items()
    target, direction = feeds.pop("target"), gradient / np.linalg.norm(gradient)
    tensor = next(each for each in model.graph.initializer if each.name == key)
    start = numpy_helper.to_array(tensor)

    def loss(step):
        tensor.CopyFrom(numpy_helper.from_array(start + step * direction, key))
        logits = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0]
        return np.mean((logits.astype(float) - target) ** 2)

    assert (loss(0.02) - loss(-0.02)) / 0.04 == pytest.approx(np.linalg.norm(gradient), rel=0.01)


@pytest.mark.parametrize("name", ["gpt2_ts", "bert_ts_fused", "bert_ts_int8dyn", "llama_genai_int4"])
def test_the_export_keeps_the_files_form_and_gives_the_trained_loss(name, tmp_path):
    meta, feeds, _ = facts_of(name)
    output = onnx.load(path_of(name)).graph.output[0].name
    session = opened(name, tmp_path, loss=meta["loss"], outputs=[output])
    steps(session, feeds, 2)
    session.export_for_inference(tmp_path / "trained.onnx")
    expected = session.eval_step(feeds)[output]
    exported = Session(tmp_path / "trained.onnx")
    actual = exported.run({key: feeds[key] for key in exported.signature.inputs})[output]
    np.testing.assert_allclose(actual, expected, atol=0.02)
    before, after = (onnx.load(path).graph for path in (path_of(name), tmp_path / "trained.onnx"))
    assert {node.op_type for node in before.node if node.domain} == {
        n.op_type for n in after.node if n.domain
    }
    assert after.ByteSize() < 1.1 * before.ByteSize()


def test_pytorchs_names_choose_weights_that_the_exporter_renamed(tmp_path):
    meta, _, _ = facts_of("bert_ts")
    session = opened("bert_ts", tmp_path, requires_grad=["*.query.weight"])
    assert [meta["names"][key][0].rpartition(".self.")[2] for key in session.gradients] == [
        "query.weight"
    ] * 2


def test_a_second_head_that_has_no_loss_is_named(tmp_path):
    text = """(float[n,4] x) => (float[n,2] classes, float[n,4] boxes) {
        classes = MatMul(x, a) boxes = MatMul(x, b)
    }"""
    with pytest.warns(SignatureWarning, match="no loss.*'b'"):
        generate_artifacts(model_of(text, a=normal(4, 2), b=normal(4, 4)), tmp_path)


def test_a_float16_gradient_too_small_for_its_type_is_kept(tmp_path):
    model = model_of("(float16[n,1] x) => (float16[n,1] y) { y = MatMul(x, w) }", w=np.float16([[0.5]]))
    session = opened(model, tmp_path, loss="mse")
    session.train_step({"x": np.float16([[2**-13]]), "target": np.float16([[0]])})
    assert session.gradients["w"].item() == 2**-26


@pytest.mark.parametrize("name", ["llama_genai_fp32", "llama_kv_ts", "gpt2_ts"])
def test_recomputing_changes_no_gradient(name, tmp_path):
    found = []
    for recompute in (False, True):
        session = opened(name, tmp_path, loss="causal_lm", recompute=recompute)
        session.train_step(TEXT)
        found.append(dict(session.gradients))
    assert distance(*found) < 1e-5
    assert any("_again" in node.output[0] for node in onnx.load(tmp_path / "training_model.onnx").graph.node)


def test_inspect_says_what_is_trained_and_why(cli):
    listing = json.loads(cli("inspect", path_of("llama_dynamo"), "--parameters", "--json").output)[
        "parameters"
    ]
    assert {entry["role"] for entry in listing if "inv_freq" in str(entry)} <= {"buffer", "constant"}
    assert any("tied" in entry["reason"] and entry["trained"] for entry in listing)
    assert "q_proj.weight" in cli("inspect", path_of("llama_ts"), "--parameters").output
