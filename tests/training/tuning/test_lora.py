"""Adapters: where they go, what they cost, and how they travel."""

import numpy as np
import onnx
import pytest

from onnxbind import ExecutionError, Session, ValidationError
from onnxbind.training import AdamW, LoRA, TrainingSession
from tests.paths import ROOT
from tests.training.models import model_of, normal
from tests.training.tuning.exports import TEXT, TOKENS, facts_of, opened, path_of, steps

FORMATS = ROOT / "tests" / "data" / "formats"
FAST = AdamW(learning_rate=0.02)


@pytest.mark.parametrize(
    ("name", "targets", "is_merged"),
    [
        ("llama_genai_fp32", ["*q_proj*", "*v_proj*"], True),
        ("llama_genai_int4", ["k_proj", "down_proj"], False),
        ("llama_dynamo", None, True),
        ("gpt2_ts", None, True),
        ("qwen3_ts_fp16", None, False),
        ("bert_ts_fused", None, True),
        ("bert_ts_int8dyn", ["query"], False),
        ("bert_ts_qdq", ["query"], False),
        ("resnet_ts", None, True),
    ],
)
def test_the_export_answers_as_the_trained_model_does(name, targets, is_merged, tmp_path):
    meta, feeds, _ = facts_of(name)
    original = Session(path_of(name))
    output, inputs = (
        next(iter(original.signature.outputs)),
        {key: feeds[key] for key in original.signature.inputs},
    )
    lora = LoRA(4, targets=targets)
    session = opened(name, tmp_path, loss=meta["loss"], lora=lora, outputs=[output], optimizer=FAST)
    assert all(".lora_" in key and "head" not in key and "classifier" not in key for key in session.gradients)
    tolerance = 1e-4 if is_merged else 0.05
    before = original.run(inputs)[output]
    np.testing.assert_allclose(
        session.eval_step(feeds)[output], before, atol=tolerance * np.abs(before).max()
    )
    losses = steps(session, feeds, 5)
    assert losses[-1] < losses[0]
    session.export_for_inference(tmp_path / "trained.onnx")
    exported, after = Session(tmp_path / "trained.onnx"), session.eval_step(feeds)[output]
    assert (exported.signature.inputs, list(exported.signature.outputs)) == (
        original.signature.inputs,
        list(original.signature.outputs),
    )
    np.testing.assert_allclose(exported.run(inputs)[output], after, atol=tolerance * np.abs(after).max())
    assert is_merged != any(
        "lora" in each.name for each in onnx.load(tmp_path / "trained.onnx").graph.initializer
    )


def test_a_pattern_that_matches_nothing_lists_the_layers(tmp_path):
    with pytest.raises(ValidationError, match=r"'query'.*layers\.\*\.self_attn\.q_proj"):
        opened("llama_genai_int4", tmp_path, loss="causal_lm", lora=LoRA(targets=["query"]))


def test_a_session_that_is_closed_before_its_first_step_takes_none(tmp_path):
    session = opened("llama_genai_int4", tmp_path, loss="causal_lm", lora=LoRA(2))
    session.close()
    with pytest.raises(ExecutionError, match="closed"):
        session.train_step(TEXT)


def wide(seed):
    text = "(float[n,512] x) => (float[n,3] y) { h = MatMul(x, base) y = MatMul(h, last) }"
    return model_of(text, base=normal(512, 512, seed=seed) / 20, last=normal(512, 3))


def test_a_base_is_stored_once_and_belongs_to_its_checkpoints(tmp_path):
    batch = {"x": normal(2, 512), "labels": [0, 1]}
    session = opened(wide(0), tmp_path / "a", lora=LoRA(2))
    assert sum(path.stat().st_size for path in (tmp_path / "a").iterdir()) < 1.05 * wide(0).ByteSize()
    files = ("checkpoint", "training_model.onnx", "eval_model.onnx")
    from_bytes = TrainingSession(*((tmp_path / "a" / name).read_bytes() for name in files))
    assert from_bytes.eval_step(batch).at(0) == pytest.approx(session.train_step(batch).at(0))
    onnx.checker.check_model(onnx.load(tmp_path / "a" / "eval_model.onnx"))
    opened(wide(1), tmp_path / "b", lora=LoRA(2))
    with pytest.raises(ValidationError, match="other frozen weights"):
        TrainingSession.from_directory(tmp_path / "b", checkpoint=tmp_path / "a" / "checkpoint")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_adapters_go_to_peft_and_come_from_it(tmp_path):
    peft, torch, transformers = map(pytest.importorskip, ("peft", "torch", "transformers"))
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, use_cache=False, attn_implementation="eager", **sizes)
    base, tokens = transformers.LlamaForCausalLM(config).eval(), torch.from_numpy(TOKENS)
    names = {"input_names": ["input_ids"], "output_names": ["logits"]}
    torch.onnx.export(base, (tokens,), tmp_path / "model.onnx", **names, verbose=False)
    lora = LoRA(4, alpha=16, targets=["q_proj", "v_proj"])
    session = opened(
        tmp_path / "model.onnx",
        tmp_path / "run",
        loss="causal_lm",
        lora=lora,
        outputs=["logits"],
        optimizer=FAST,
    )
    steps(session, TEXT, 3)
    session.save_adapter(tmp_path / "ours")
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "ours")
    np.testing.assert_allclose(session.eval_step(TEXT)["logits"], theirs(tokens).logits.detach(), atol=1e-5)

    settings = peft.LoraConfig(
        r=4, lora_alpha=3, target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    theirs = peft.get_peft_model(theirs.unload(), settings)
    theirs.save_pretrained(tmp_path / "theirs")
    session.load_adapter(tmp_path / "theirs")
    np.testing.assert_allclose(session.eval_step(TEXT)["logits"], theirs(tokens).logits.detach(), atol=1e-5)


def test_adapters_of_another_rank_change_nothing(tmp_path):
    opened(wide(0), tmp_path / "a", lora=LoRA(2)).save_adapter(tmp_path / "adapter")
    session = opened(wide(0), tmp_path / "b", lora=LoRA(3))
    before = session.to_buffer()
    with pytest.raises(ValidationError, match=r"shape \[3, 512\], got shape \[2, 512\]"):
        session.load_adapter(tmp_path / "adapter")
    np.testing.assert_array_equal(session.to_buffer(), before)


def test_stored_artifacts_of_format_2_open():
    session = TrainingSession.from_directory(FORMATS / "artifacts-2")
    losses = steps(session, {"input_ids": TOKENS % 10, "labels": TOKENS % 10}, 3)
    assert losses[2] < losses[0]
