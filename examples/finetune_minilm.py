"""Fine-tune every layer of MiniLM, straight from its published ONNX file, to tell four requests apart.

    pip install ".[cpu]" huggingface_hub "tokenizers>=1"
    python examples/finetune_minilm.py

It downloads Xenova/all-MiniLM-L6-v2 (90 MB). The sentences are made up for this example.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from tokenizers import CompiledTokenizer, Padding, Tokenizer

from onnxbind import Session
from onnxbind.training import AdamW, TrainingSession, generate_artifacts

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
BATCH_SIZE = 8
HELD_OUT = 3  # The last sentences of each intent.
SENTENCES = {
    "lights": [
        "switch on the kitchen lamp",
        "it is too dark in here",
        "dim the bedroom to half",
        "turn everything off upstairs",
        "make the hallway brighter",
        "set the bulbs to a warm white",
        "leave the porch light on tonight",
        "I can hardly see my book",
        "lights out in the nursery",
        "could you brighten the desk lamp",
        "the ceiling light is glaring",
    ],
    "heating": [
        "set the thermostat to twenty",
        "it is too cold in here",
        "warm up the bathroom",
        "turn the radiators down upstairs",
        "I am sweating in the study",
        "keep the house at eighteen degrees tonight",
        "switch off the boiler",
        "make the bedroom cooler",
        "my feet are freezing",
        "could you raise the temperature a little",
        "the living room is too hot",
    ],
    "music": [
        "play something by a string quartet",
        "it is too quiet in here",
        "skip this song",
        "turn the speakers down upstairs",
        "put on my running playlist",
        "switch off the radio",
        "who is singing this",
        "play the album again from the start",
        "I would like some jazz",
        "could you make the track louder",
        "pause the podcast",
    ],
    "timer": [
        "wake me at seven",
        "count down ten minutes for the pasta",
        "switch off the alarm",
        "how long is left on the eggs",
        "remind me in an hour",
        "snooze for five more minutes",
        "start a stopwatch",
        "ring at noon tomorrow",
        "cancel tomorrow's alarm",
        "could you time the bread for forty minutes",
        "tell me when half an hour is up",
    ],
}

# The mean of the tokens that are not padding, then one linear layer.
HEAD = """head (float[batch, length, 384] last_hidden_state, int64[batch, length] attention_mask)
    => (float[batch_size, 4] logits) {
    mask = Cast<to=1>(attention_mask)
    count = ReduceSum<axes=[1]>(mask)
    share = Div(mask, count)
    shares = Unsqueeze<axes=[2]>(share)
    weighted = Mul(last_hidden_state, shares)
    pooled = ReduceSum<axes=[1], keepdims=0>(weighted)
    logits = Gemm(pooled, head_weight, head_bias)
}"""


def classifier() -> onnx.ModelProto:
    model = onnx.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    head = onnx.parser.parse_graph(HEAD)  # Written for the file's opset, 11.
    model.graph.node.extend(head.node)
    model.graph.output[0].CopyFrom(head.output[0])
    weight = np.random.default_rng(0).normal(0, 0.02, (384, 4)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "head_weight"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(4, np.float32), "head_bias"))
    return model


def encode(tokenizer: CompiledTokenizer, sentences: list[str]) -> dict[str, list[list[int]]]:
    encodings = tokenizer.encode_batch(sentences)
    return {
        "input_ids": [encoding.ids for encoding in encodings],
        "attention_mask": [encoding.attention_mask for encoding in encodings],
        "token_type_ids": [encoding.type_ids for encoding in encodings],
    }


def examples(part: slice) -> tuple[np.ndarray, np.ndarray]:
    pairs = [(text, label) for label, texts in enumerate(SENTENCES.values()) for text in texts[part]]
    return np.array([text for text, _ in pairs]), np.array([label for _, label in pairs])


def finetune(session: TrainingSession, tokenizer: CompiledTokenizer, epochs: int) -> None:
    sentences, labels = examples(slice(-HELD_OUT))
    batches = len(labels) // BATCH_SIZE
    session.register_linear_scheduler(warmup_steps=batches // 2, total_steps=epochs * batches)
    random = np.random.default_rng(0)
    for epoch in range(1, epochs + 1):
        losses = []
        for rows in np.array_split(random.permutation(len(labels)), batches):
            feeds = encode(tokenizer, sentences[rows].tolist()) | {"labels": labels[rows]}
            losses.append(session.train_step(feeds)["loss"])
            session.optimizer_step()
            session.scheduler_step()
            session.lazy_reset_grad()
        print(f"epoch {epoch}: loss {np.mean(losses):.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("intents.onnx"))
    arguments = parser.parse_args()
    settings = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    settings.padding = Padding()  # To the longest of each batch.
    tokenizer = settings.compile()

    with tempfile.TemporaryDirectory() as artifacts:
        optimizer = AdamW(learning_rate=2e-4, weight_decay=0.01, max_grad_norm=1)
        generate_artifacts(classifier(), artifacts, loss="cross_entropy", optimizer=optimizer)
        session = TrainingSession.from_directory(artifacts)
    with session:
        print(f"training {len(session.gradients)} tensors, {session.to_buffer().size:,} weights")
        finetune(session, tokenizer, arguments.epochs)
        session.export_for_inference(arguments.output, ["logits"])

    sentences, labels = examples(slice(-HELD_OUT, None))
    logits = Session(arguments.output).run(encode(tokenizer, sentences.tolist()))["logits"]
    print(f"held out: {np.sum(logits.argmax(1) == labels)} of {len(labels)} right, with {arguments.output}")


if __name__ == "__main__":
    main()
