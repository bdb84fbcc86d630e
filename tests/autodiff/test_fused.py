"""Each fused operator's spelling gives what onnxruntime's own kernel gives, and so does its gradient."""

import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper, parser

from onnxbind.autodiff import append_gradients

RANDOM = np.random.default_rng(0)
ANGLES = np.arange(12)[:, None] * 0.5 ** np.arange(8)
SHAPES = {
    "v": [32],
    "u": [32],
    "m": [32, 32],
    "qkv": [32, 96],
    "qkv_bias": [96],
    "uneven": [32, 64],
    "bias64": [64],
    "other": [2, 5, 32],
    "scores": [2, 2, 4, 4],
    "past": [2, 2, 2, 3, 16],
    "heads": [2, 2, 3, 16],
    "cache": [2, 1, 0, 16],
    "kernel": [4, 4, 3],
    "four": [4],
    "narrow": [32, 16],
    "table": [9, 32],
}
STORED = {name: (RANDOM.normal(size=shape) / 4).astype(np.float32) for name, shape in SHAPES.items()} | {
    "cos": np.cos(ANGLES, dtype=np.float32),
    "sin": np.sin(ANGLES, dtype=np.float32),
    "half_cos": np.cos(ANGLES[:, :4], dtype=np.float32),
    "half_sin": np.sin(ANGLES[:, :4], dtype=np.float32),
    "ends": np.int32([4, 2]),
    "bounds": np.int32([4, 3, 1, 0]),
    "mask": np.int32([[1, 1, 1, 1], [1, 1, 0, 0]]),
    "last": np.int32([3, 3]),
    "padded": np.int32([3, 1]),
    "total": np.int32(4),
    "places": np.int64([[0, 1, 2, 3], [5, 6, 7, 8]]),
    "start": np.int64([2]),
    "words": np.int32([[1, 2, 3, 4], [8, 8, 0, 2]]),
    "rows": np.int64([8, 32]),
}
GROUPED = "k = MatMul(x, narrow) y, pk, pv = @GroupQueryAttention<num_heads=2, kv_num_heads=1"
PACKED = "p = MatMul(x, uneven) y, pk, pv = @GroupQueryAttention<num_heads=2, kv_num_heads=1"
NODES = [
    "y = @Gelu(x)",
    "y = @BiasGelu(x, v)",
    "y = @FastGelu(x, v)",
    "y = @QuickGelu<alpha=1.5>(x)",
    "y = SimplifiedLayerNormalization<axis=-1, epsilon=0.01>(x, v)",
    "y = @SkipLayerNormalization<epsilon=0.01>(x, x, v, u, v)",
    'a, "", "", b = @SkipLayerNormalization(x, x, v) y = Mul(a, b)',
    'a, "", "", b = @SkipSimplifiedLayerNormalization<epsilon=0.01>(x, x, v, u) y = Mul(a, b)',
    "t = Reshape(x, rows) y, n = @EmbedLayerNormalization(words, mask, table, t, t, v, u, mask)",
    "y = @FusedMatMul<alpha=0.5, transB=1>(x, m)",
    "y = @FusedMatMul<transA=1>(x, x)",
    "y = @FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(x, x)",
    't = Reshape(x, rows) y = @FusedGemm<activation="Tanh", transB=1, beta=2.0>(t, m, v)',
    't = Reshape(x, rows) y = @FusedGemm<activation="LeakyRelu", activation_alpha=0.8>(t, m)',
    'y = @FusedConv<activation="Sigmoid", pads=[1,1]>(x, kernel, four, x)',
    'y = @FusedConv<activation="HardSigmoid", activation_params=[0.1, 0.4], strides=[2]>(x, kernel)',
    "y = @Attention<num_heads=2>(x, qkv, qkv_bias)",
    "y = @Attention<num_heads=4, unidirectional=1, scale=0.3>(x, qkv, qkv_bias)",
    "y = @Attention<num_heads=2>(x, qkv, qkv_bias, ends)",
    "y = @Attention<num_heads=2>(x, qkv, qkv_bias, bounds)",
    'y = @Attention<num_heads=2, mask_filter_value=-2.0>(x, qkv, qkv_bias, mask, "", scores)',
    "y = @Attention<num_heads=2, qkv_hidden_sizes=[16,16,32]>(x, uneven, bias64)",
    'y, present = @Attention<num_heads=2, unidirectional=1>(x, qkv, qkv_bias, "", past)',
    "y = @MultiHeadAttention<num_heads=2>(x, other, other, qkv_bias)",
    'y = @MultiHeadAttention<num_heads=2, scale=0.2>(x, x, x, "", mask, scores)',
    'y = @MultiHeadAttention<num_heads=2, unidirectional=1>(x, x, x, "", ends)',
    "y = @MultiHeadAttention<num_heads=2>(x, heads, heads)",
    'y, pk, pv = @MultiHeadAttention<num_heads=2>(x, x, x, "", "", "", heads, heads)',
    "y = @RotaryEmbedding(x, places, cos, sin)",
    "y = @RotaryEmbedding<interleaved=1>(x, start, cos, sin)",
    "y = @RotaryEmbedding<num_heads=2, rotary_embedding_dim=8>(x, places, half_cos, half_sin)",
    f"{GROUPED}>(x, k, k, cache, cache, last, total)",
    f"{GROUPED}, local_window_size=2, scale=0.5>(x, k, k, cache, cache, last, total)",
    f"{GROUPED}, softcap=0.5, smooth_softmax=1>(x, k, k, cache, cache, last, total)",
    f"{GROUPED}, do_rotary=1, rotary_interleaved=1>(x, k, k, cache, cache, last, total, cos, sin)",
    f'{PACKED}, do_rotary=1>(p, "", "", cache, cache, last, total, cos, sin)',
    f'{PACKED.replace("y,", "a,")}>(p, "", "", cache, cache, padded, total) '
    "c = Cast<to=1>(mask) axes = Constant<value_ints=[2]>() w = Unsqueeze(c, axes) y = Mul(a, w)",
]


def run(model, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})


@pytest.mark.parametrize("nodes", NODES)
def test_against_the_kernel(nodes):
    if "local_window_size" in nodes:
        pytest.importorskip("onnxruntime", "1.24")  # Before, its window holds one key more.
    body = nodes.replace("@", "com.microsoft.") + " s = Sin(y) loss = ReduceSum<keepdims=0>(s)"
    head = '<ir_version: 8, opset_import: ["": 18, "com.microsoft": 1]>'
    model = parser.parse_model(f"{head} g (float[2,4,32] x) => (float[] loss, float[] y) {{ {body} }}")
    used = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(STORED[n]), n) for n in used & STORED.keys()
    )
    x = np.random.default_rng(1).normal(size=(2, 4, 32)).astype(np.float32)
    spelt = append_gradients(model, "loss", ["x"]).model
    assert not [node for node in spelt.graph.node if node.domain]
    _, y, gradient = run(spelt, x)
    np.testing.assert_allclose(y, run(model, x)[1], atol=1e-4)
    step = 0.01 * gradient / np.linalg.norm(gradient)
    above, below = (np.sin(run(model, x + side * step)[1].astype(float)).sum() for side in (1, -1))
    assert (above - below) / 0.02 == pytest.approx(np.linalg.norm(gradient), rel=0.01)


def test_rounding_passes_the_gradient_on_within_its_range():
    model = parser.parse_model("""<ir_version: 8, opset_import: ["": 18]>
        g (float[3] x) => (float[3] y) <float s = {0.1}, int8 z = {0}> {
            q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)
        }""")
    _, gradient = run(append_gradients(model, "y", ["x"]).model, np.float32([0.26, -12.7, 20]))
    np.testing.assert_allclose(gradient, [1, 1, 0])
