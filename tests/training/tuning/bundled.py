"""The models that are trained from bundles."""

import numpy as np

from onnxbind.training import SGD, AdamW, LoRA
from tests.training.models import model_of, normal
from tests.training.tuning.exports import TEXT, facts_of, opened


def convolutional():
    text = """(float[n,1,6,6] x) => (float[n,3] y) {
        c = Conv(x, kernel) h = BatchNormalization(c, scale, bias, mean, var) r = Relu(h)
        d = Dropout(r, ratio) f = Flatten(d) y = MatMul(f, w)
    }"""
    vectors = {
        "scale": normal(2),
        "bias": normal(2, seed=1),
        "mean": normal(2, seed=2),
        "var": normal(2, seed=3) ** 2,
    }
    return model_of(text, kernel=normal(2, 1, 3, 3), w=normal(32, 3) / 4, ratio=np.float32(0.3), **vectors)


def session_and_batch(kind, folder):
    if kind == "cnn":
        session = opened(convolutional(), folder, optimizer=AdamW(learning_rate=0.01), max_grad_norm=0.5)
        return session, {"x": normal(5, 1, 6, 6), "labels": np.arange(5) % 3}
    if kind == "pointwise":
        text = "(float[n,2,1,1] x) => (float[n,3] y) { c = Conv(x, kernel) y = Flatten(c) }"
        model = model_of(text, kernel=normal(3, 2, 1, 1))
        session = opened(model, folder, optimizer=AdamW(learning_rate=0.01), max_grad_norm=0.5)
        return session, {"x": normal(5, 2, 1, 1), "labels": np.arange(5) % 3}
    if kind == "lora":
        return opened("llama_genai_fp32", folder, loss="causal_lm", lora=LoRA(2, dropout=0.1)), TEXT
    if kind == "qlora":
        return opened("llama_genai_int4", folder, loss="causal_lm", lora=LoRA(2), recompute=True), TEXT
    name = {"transformer": "bert_ts", "float16": "bert_ts_fp16"}[kind]
    return opened(name, folder, optimizer=SGD(learning_rate=0.002, momentum=0.9)), facts_of(name)[1]
