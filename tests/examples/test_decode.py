import pytest
from tokenizers import Tokenizer

from examples.decode import chat_prompt, greedy
from onnxbind import Session
from tests.real_models import SMOLLM, smollm


@pytest.mark.slow
def test_a_stream_gives_transformers_greedy_tokens():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    folder = smollm("fp32")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = tokenizer.encode(chat_prompt("Why is the sky blue?")).ids
    with Session(folder / "model.onnx") as session:
        ours = list(greedy(session, prompt, end=-1, most=20))
    peer = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    ids = torch.tensor([prompt])
    # With no mask, transformers would take the end-of-turn token in the prompt for padding.
    mask = torch.ones_like(ids)
    theirs = peer.generate(ids, attention_mask=mask, max_new_tokens=20, do_sample=False, eos_token_id=None)
    assert ours == theirs[0, len(prompt) :].tolist()
