"""Answer a question with a language model, greedily, through a stream that carries its KV cache.

    pip install onnxruntime-genai onnx-ir torch transformers
    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -p fp32 -e cpu \\
        -o smol --extra_options hf_token=false
    python examples/decode.py smol "What is the capital of France?"

A decoder that optimum exported works too.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from onnxbind import Session


def greedy(session: Session, prompt: list[int], end: int, most: int = 40) -> Iterator[int]:
    stream = session.stream()
    fresh, length = prompt, len(prompt)
    for _ in range(most):
        feeds = {"input_ids": [fresh], "attention_mask": np.ones((1, length), np.int64)}
        if "position_ids" in session.signature.inputs:
            feeds["position_ids"] = [range(length - len(fresh), length)]
        token = int(stream.run(feeds)["logits"][0, -1].argmax())
        if token == end:
            return
        yield token
        fresh, length = [token], length + 1


def chat_prompt(question: str) -> str:
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def answer(model: Path, tokenizer: Tokenizer, question: str) -> str:
    prompt = tokenizer.encode(chat_prompt(question)).ids
    with Session(model) as session:
        return tokenizer.decode(list(greedy(session, prompt, tokenizer.token_to_id("<|im_end|>"))))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    print(answer(folder / "model.onnx", Tokenizer.from_file(str(folder / "tokenizer.json")), sys.argv[2]))
