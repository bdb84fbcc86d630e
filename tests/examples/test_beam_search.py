"""The beam search of the examples, on the published t5-small."""

import pytest
from tokenizers import Tokenizer

from examples.beam_search import search
from onnxbind import Session
from tests.real_models import download

T5 = "google-t5/t5-small"
TEXTS = [
    "translate English to German: The house is wonderful, but nobody has lived in it for years.",
    "translate English to French: She could not say why the train had left so early.",
    "summarize: The river rose all night. By morning the bridge was closed, and the town had no power.",
]


def export(t5, folder):
    """An encoder, and a decoder with the cache of its self-attention, under the names that optimum gives."""
    import torch
    from transformers import DynamicCache, EncoderDecoderCache

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = t5.encoder

        def forward(self, ids, mask):
            return self.encoder(ids, mask).last_hidden_state

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.t5 = t5

        def forward(self, ids, states, mask, *past):
            own = DynamicCache(zip(past[::2], past[1::2], strict=True))
            logits = self.t5(
                decoder_input_ids=ids,
                encoder_outputs=(states,),
                attention_mask=mask,
                past_key_values=EncoderDecoderCache(own, DynamicCache()),
            ).logits
            return logits, *(tensor for layer in own.layers for tensor in (layer.keys, layer.values))

    def save(module, path, inputs, outputs, free):
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes={name: {0: "batch"} | free.get(name, {}) for name in [*inputs, *outputs]},
            dynamo=False,
        )
        return Session(path)

    mask = torch.tensor([[1] * 5, [1] * 4 + [0]])
    text = {1: "text"}
    inputs = {"input_ids": mask * 7, "attention_mask": mask}
    free = dict.fromkeys([*inputs, "last_hidden_state"], text)
    encoder = save(Encoder(), folder / "encoder.onnx", inputs, ["last_hidden_state"], free)
    parts = [f"{layer}.decoder.{part}" for layer in range(6) for part in ("key", "value")]
    inputs = {"input_ids": mask[:, :1], "encoder_hidden_states": torch.ones(2, 5, 512)}
    inputs |= {"encoder_attention_mask": mask}
    inputs |= {f"past_key_values.{part}": torch.ones(2, 8, 3, 64) for part in parts}
    free = {"encoder_hidden_states": text, "encoder_attention_mask": text}
    free |= {f"past_key_values.{part}": {2: "past"} for part in parts}
    free |= {f"present.{part}": {2: "total"} for part in parts}
    outputs = ["logits", *(f"present.{part}" for part in parts)]
    return encoder, save(Decoder(), folder / "decoder.onnx", inputs, outputs, free)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore", "error::onnxbind.SignatureWarning")
def test_a_reordered_stream_gives_transformers_beams(tmp_path):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    tokenizer = Tokenizer.from_file(str(download(T5, "tokenizer.json")))
    t5 = transformers.T5ForConditionalGeneration.from_pretrained(T5, attn_implementation="eager")
    encoder, decoder = export(t5, tmp_path)
    beats_greedy = []
    for text in TEXTS:
        ids = tokenizer.encode(text).ids
        ours = search(encoder, decoder, ids, beams=4, most=24)
        theirs = t5.generate(torch.tensor([ids]), num_beams=4, max_new_tokens=24, early_stopping=True)
        assert ours == theirs[0].tolist()
        beats_greedy.append(ours != search(encoder, decoder, ids, beams=1, most=24))
    assert any(beats_greedy)
