"""Teach MiniLM's published 8-bit file that "7 March" and "03/07" are one date, with the contrastive loss.

pip install ".[cpu]" huggingface_hub "tokenizers<1"
python examples/finetune_minilm.py
"""

from datetime import date, timedelta

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from onnxbind.training import LoRA, Trainer, TrainingParameters

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
tokenizer.enable_padding()


def pairs(days: list[date]) -> dict[str, list[list[int]]]:
    """Rows 0 and 1 are a pair, and so on."""
    rows = tokenizer.encode_batch([text for day in days for text in (f"{day.day} {day:%B}", f"{day:%m/%d}")])
    return {"input_ids": [row.ids for row in rows], "attention_mask": [row.attention_mask for row in rows]}


days = [date(2024, 1, 1) + timedelta(int(count)) for count in np.random.default_rng(0).permutation(366)]
model = hf_hub_download(REPOSITORY, "onnx/model_quantized.onnx")
settings = TrainingParameters(
    model, loss="contrastive", lora=LoRA(8), epochs=3, eval_batch_size=132, export_path="dates.onnx"
)
with Trainer(settings, training_batches=pairs(days[:300]), testing_batches=pairs(days[300:])) as trainer:
    print(f"held-out dates matched before: {trainer.evaluate().accuracy:.1%}")
    print(f"held-out dates matched after: {trainer.run().evaluations[-1].accuracy:.1%}")
