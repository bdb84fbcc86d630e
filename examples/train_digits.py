"""Train a small CNN, exported from PyTorch, on scikit-learn's handwritten digits.

PyTorch only defines the network and exports it untrained. Training and inference run on onnxruntime.

    pip install ".[cpu]" torch onnxscript scikit-learn
    python examples/train_digits.py digits-run
"""

import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from onnxbind import Session
from onnxbind.training import Evaluation, Trainer, TrainingParameters


def export_untrained(path: Path) -> None:
    import torch
    from torch import nn

    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )
    torch.onnx.export(
        network.eval(),
        (torch.zeros(2, 1, 8, 8),),
        path,
        input_names=["image"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
        external_data=False,
        verbose=False,
    )


def report(evaluation: Evaluation) -> None:
    print(f"step {evaluation.step}: loss {evaluation.loss:.3f}, accuracy {evaluation.accuracy:.1%}")


def main(folder: Path) -> float:
    """Gives the accuracy of the exported model on the images that training never saw."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "untrained.onnx").exists():
        export_untrained(folder / "untrained.onnx")
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, digits.target, test_size=0.2, stratify=digits.target, random_state=0
    )

    parameters = TrainingParameters(
        folder / "untrained.onnx",
        epochs=15,
        learning_rate=0.01,
        warmup_steps=20,
        schedule="linear",
        evaluation_period=135,
        checkpoint_path=folder / "checkpoint",
        resume=True,
        export_path=folder / "trained.onnx",
    )
    with Trainer(
        parameters,
        training_batches={"image": train_images, "labels": train_labels},
        testing_batches={"image": test_images, "labels": test_labels},
        on_evaluation=report,
    ) as trainer:
        print(trainer.describe())
        trainer.run()

    with Session(folder / "trained.onnx") as session:
        logits = session.run({"image": test_images})["logits"]
    accuracy = float(np.mean(logits.argmax(axis=1) == test_labels))
    print(f"{folder / 'trained.onnx'}: {accuracy:.1%} of {len(test_labels)} held-out images")
    return accuracy


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "digits-run"))
