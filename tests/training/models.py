"""Small forward models, and sessions on them, for the tests of artifacts and of the session."""

import numpy as np
from onnx import ModelProto, numpy_helper, parser

from onnxbind.training import TrainingSession
from onnxbind.training._artifacts import build_artifacts


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def model_of(text: str, opset: int = 17, **weights) -> ModelProto:
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> model {text}')
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items()
    )
    return model


def session_on(model, *, backend=None, threads=1, **choices) -> TrainingSession:
    made = build_artifacts(model, **choices)
    models = made.training_model, made.eval_model, made.optimizer_model
    return TrainingSession(made.checkpoint, *models, backend=backend, threads=threads)


def linear(inputs=4, outputs=3) -> ModelProto:
    text = f"(float[n,{inputs}] x) => (float[n,{outputs}] y) {{ y = Gemm(x, w, b) }}"
    return model_of(text, w=normal(inputs, outputs), b=normal(outputs))


def batch(seed=0, size=5):
    return {"x": normal(size, 4, seed=seed), "labels": (np.arange(size) + seed) % 3}


def regularized() -> ModelProto:
    """Batch normalisation and dropout, as an exporter writes them for inference."""
    return model_of(
        """(float[n,4] x) => (float[n,3] y) {
            h = MatMul(x, w1)
            normed = BatchNormalization<momentum=0.8>(h, scale, bias, mean, var)
            dropped = Dropout(normed, ratio)
            y = MatMul(dropped, w2)
        }""",
        w1=normal(4, 8),
        scale=1 + normal(8, seed=1) / 4,
        bias=normal(8, seed=2),
        mean=normal(8, seed=3),
        var=1 + normal(8, seed=4) ** 2,
        ratio=np.float32(0.25),
        w2=normal(8, 3),
    )


def train(session, steps) -> list[float]:
    losses = []
    for step in steps:
        losses.append(float(session.train_step(batch(step)).at(0)))
        session.optimizer_step()
        session.lazy_reset_grad()
    return losses
