"""Translate with T5 by a beam search, with all beams in one batch of one stream.

optimum-cli export onnx -m google-t5/t5-small --task text2text-generation-with-past t5
python examples/beam_search.py t5 "translate English to German: The house is wonderful."
"""

import sys

import numpy as np
from tokenizers import Tokenizer

from onnxbind import Session

START = 0
END = 1


def search(encoder: Session, decoder: Session, ids: list[int], beams: int = 4, most: int = 60) -> list[int]:
    """The tokens of transformers' `generate(num_beams=beams, max_new_tokens=most, early_stopping=True)`."""
    mask = np.ones((1, len(ids)), np.int64)
    states = encoder.run({"input_ids": [ids], "attention_mask": mask})["last_hidden_state"]
    stream = decoder.stream(constant={"encoder_hidden_states": states, "encoder_attention_mask": mask})
    texts = np.array([[START]])
    scores = np.zeros(1)
    finished = []
    for length in range(1, most + 1):
        logits = stream.run({"input_ids": texts[:, -1:]})["logits"][:, -1].astype(np.float64)
        totals = scores[:, None] + logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        best = np.argsort(-totals, axis=None)[: 2 * beams]  # Each beam may end, and enough must go on.
        rows, tokens = np.unravel_index(best, totals.shape)
        texts = np.column_stack([texts[rows], tokens])
        scores = totals[rows, tokens]
        ends = (tokens == END) | (length == most)
        finished += [(scores[at] / length, texts[at].tolist()) for at in np.flatnonzero(ends[:beams])]
        if len(finished) >= beams:
            break
        alive = np.flatnonzero(~ends)[:beams]
        texts = texts[alive]
        scores = scores[alive]
        stream.reorder(rows[alive])
    return max(finished)[1]


if __name__ == "__main__":
    folder, text = sys.argv[1:]
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    parts = [Session(f"{folder}/{name}.onnx") for name in ("encoder_model", "decoder_model_merged")]
    print(tokenizer.decode(search(*parts, tokenizer.encode(text).ids)))
