"""A small classifier and data for the tests of the trainer and its command."""

import numpy as np
from onnx import numpy_helper, parser


def classifier(batch="batch", *, dropout=False):
    hidden = "d = Dropout(n, ratio)" if dropout else "d = Identity(n)"
    norm = "n = BatchNormalization(h, scale, shift, mean, var)" if dropout else "n = Identity(h)"
    model = parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]>
        classifier (float[{batch},4] x) => (float[{batch},3] logits) {{
            ratio = Constant<value = float {{0.25}}>()
            h = MatMul(x, w)
            {norm}
            {hidden}
            logits = Add(d, b)
        }}"""
    )
    weights = {"w": np.random.default_rng(0).normal(size=(4, 3)) / 4, "b": np.zeros(3)}
    if dropout:
        weights |= {"scale": np.ones(3), "shift": np.zeros(3), "mean": np.zeros(3), "var": np.ones(3)}
    model.graph.initializer.extend(
        numpy_helper.from_array(a.astype("f"), name) for name, a in weights.items()
    )
    return model


def samples(count=50, seed=1):
    x = np.random.default_rng(seed).normal(size=(count, 4)).astype(np.float32)
    return {"x": x, "labels": x[:, :3].argmax(axis=1)}
