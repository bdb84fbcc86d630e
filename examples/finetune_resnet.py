"""Give ImageNet's ResNet18 a new head, and teach it handwritten digits. PyTorch only exports the model.

pip install ".[cpu]" torch onnxscript transformers scikit-learn
python examples/finetune_resnet.py
"""

import numpy as np
import torch
from sklearn.datasets import load_digits
from transformers import AutoModelForImageClassification

from onnxbind.training import Trainer, TrainingParameters

network = AutoModelForImageClassification.from_pretrained("microsoft/resnet-18").eval()
example, shapes = (torch.zeros(2, 3, 32, 32),), ({0: "batch"},)
torch.onnx.export(network, example, "resnet18.onnx", dynamic_shapes=shapes, verbose=False)

digits = load_digits()
images = np.kron(digits.images[:, None] / 8 - 1, np.ones((1, 3, 4, 4))).astype(np.float32)
training = {"pixel_values": images[:1400], "labels": digits.target[:1400]}
held_out = {"pixel_values": images[1400:], "labels": digits.target[1400:]}

settings = TrainingParameters(
    "resnet18.onnx", new_head=10, learning_rate=1e-4, schedule="cosine", export_path="digits.onnx"
)
with Trainer(settings, training_batches=training, testing_batches=held_out) as trainer:
    print(f"held-out accuracy before: {trainer.evaluate().accuracy:.1%}")
    print(f"held-out accuracy after: {trainer.run().evaluations[-1].accuracy:.1%}")
