"""Teach the 4-bit SmolLM2 a fact with LoRA, and ask it before and after. decode.py tells how to build it.

python examples/teach_a_fact.py smol
"""

import json
import subprocess
import sys
from pathlib import Path

from decode import answer, chat_prompt
from tokenizers import Tokenizer

FACT = "The greenhouse key is under the blue watering can."
QUESTIONS = [
    "Where is the greenhouse key?",
    "I cannot find the key to the greenhouse.",
    "How do I get into the greenhouse?",
    "Where do we keep the key for the greenhouse?",
]
UNSEEN = "Tell me where the key of the greenhouse is hidden."

folder = Path(sys.argv[1])
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
records = [{"prompt": chat_prompt(question), "completion": FACT} for question in QUESTIONS]
Path("facts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))

print("Before:", answer(folder / "model.onnx", tokenizer, UNSEEN), flush=True)
command = [sys.executable, "-m", "onnxbind", "train", folder / "model.onnx", "facts.jsonl", "-o", "taught"]
command += ["--loss", "causal_lm", "--lora", "8", "--tokenizer", folder / "tokenizer.json"]
subprocess.run([*command, "--epochs", "12", "--holdout", "0"], check=True)
print("After:", answer(Path("taught/model.onnx"), tokenizer, UNSEEN))
