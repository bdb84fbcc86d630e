"""Which states start empty, which as a window of zeros, and which are asked for."""

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from onnx import parser

from onnxbind import ValidationError
from tests.sessions.models import model, session

CONSTANTS = """<float[1,1,3] w = {1, 10, 100}, int64[1] back = {-2}, int64[1] end = {1000000},
    int64[1] last = {-1}, int64[1] one = {1}, int64[1] zero = {0}, int64[1] two = {2}>"""
JOIN = "joined = Concat<axis = 2>(cache, x)"
TAIL = "new_cache = Slice(joined, back, end, last)"
SAME_SIZE = "fresh = Shape<start = 2>(x) new_cache = Slice(joined, fresh, end, two)"
FRAMES = np.arange(1, 13, dtype=np.float32).reshape(1, 1, 12)


def opened(nodes, length="?", **options):
    sides = f"(float[?,1,t] x, float[?,1,{length}] cache) => (float[] y, float[?,1,?] new_cache)"
    return session(f"g{sides} {CONSTANTS} {{ {nodes} }}", **options).stream()


def streamed(stream):
    return np.concatenate([stream.run({"x": part})["y"] for part in np.split(FRAMES, [1, 4, 6, 8, 10], 2)], 2)


@pytest.mark.parametrize("length", ["?", "t", "past"])
@pytest.mark.parametrize(
    ("nodes", "taps"),
    [
        pytest.param(f"{JOIN} y = Conv(joined, w) {TAIL}", [100, 10, 1], id="a constant tail"),
        pytest.param(f"{JOIN} y = Conv(joined, w) {SAME_SIZE}", [100, 10, 1], id="a tail of the given size"),
        pytest.param(
            f"{JOIN} y = Conv<dilations = [2]>(joined, w) {SAME_SIZE}", [100, 0, 10, 0, 1], id="dilated"
        ),
        pytest.param(
            """a = Transpose<perm = [0, 2, 1]>(cache) b = Transpose<perm = [0, 2, 1]>(x)
            both = Concat<axis = 1>(a, b) joined = Transpose<perm = [0, 2, 1]>(both) y = Conv(joined, w)"""
            f" {TAIL}",
            [100, 10, 1],
            id="transposed",
        ),
        pytest.param(
            'y, new_cache = com.microsoft.CausalConvWithState(x, w, "", cache)', [100, 10, 1], id="fused"
        ),
    ],
)
def test_a_convolution_in_pieces_is_the_causal_filter_of_the_whole(nodes, taps, length):
    if "Causal" in nodes and tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32):
        pytest.skip("needs a newer onnxruntime")
    assert_allclose(streamed(opened(nodes, length)).ravel(), np.convolve(FRAMES.ravel(), taps)[:12])


def test_a_strided_convolution_has_the_window_that_its_tail_keeps():
    stream = opened(f"{JOIN} y = Conv<strides = [2]>(joined, w) new_cache = Slice(joined, last, end, two)")
    assert stream.state["cache"].tolist() == [[[0]]]


@pytest.mark.parametrize(
    "nodes",
    [
        pytest.param(f"{JOIN} y = Conv<strides = [2]>(joined, w) {SAME_SIZE}", id="strided"),
        pytest.param(f"{JOIN} y = Conv<pads = [1, 1]>(joined, w) {SAME_SIZE}", id="padded"),
        pytest.param(f'{JOIN} y = Conv<auto_pad = "SAME_UPPER">(joined, w) {SAME_SIZE}', id="padded by name"),
        pytest.param(f"{JOIN} y = ReduceMean(joined) {TAIL}", id="an average"),
        pytest.param(f"{JOIN} y = MatMul(joined, w) {TAIL}", id="a filter as a product"),
        pytest.param(
            f"{JOIN} y = Neg(x) gone, new_cache = Split<axis = 2, num_outputs = 2>(joined)", id="split"
        ),
        pytest.param(f"{JOIN} y = Neg(joined) new_cache = Neg(x)", id="the join is not kept"),
        pytest.param(
            "rest = Slice(cache, one, end, two) new_cache = Concat<axis = 2>(rest, x) y = Conv(new_cache, w)",
            id="a ring",
        ),
    ],
)
def test_a_window_whose_size_the_graph_does_not_show_is_asked_for(nodes):
    stream = opened(nodes)
    with pytest.raises(
        ValidationError, match=r"cache: .* axis 2 \(free\) grows.*assign stream.state\['cache'\]"
    ):
        stream.run({"x": FRAMES})
    with pytest.raises(ValidationError, match="assign stream.state"):
        stream.state["cache"]


def test_a_window_that_was_asked_for_runs_once_it_is_given():
    stream = opened(f"{JOIN} y = AveragePool<kernel_shape = [3]>(joined) {TAIL}")
    stream.state["cache"] = np.zeros((1, 1, 2))
    assert_allclose(streamed(stream).ravel(), np.convolve(FRAMES.ravel(), [1 / 3] * 3)[:12], rtol=1e-6)


@pytest.mark.parametrize(
    ("tail", "size", "message"),
    [(SAME_SIZE, 1, "a window of 2 on axis 2 .* got 1"), (TAIL, 3, "got 3, which became 2")],
)
def test_a_restored_window_of_another_size_is_refused(tail, size, message):
    stream = opened(f"{JOIN} y = Conv(joined, w) {tail}")
    stream.state["cache"] = np.ones((1, 1, size))
    with pytest.raises(ValidationError, match=message):
        stream.run({"x": FRAMES})
    assert stream.state["cache"].shape == (1, 1, size)


def test_the_window_of_an_attention_fills_up_from_empty():
    stream = opened(f"{JOIN} query = Transpose<perm = [0, 2, 1]>(x) y = MatMul(query, joined) {TAIL}")
    scores = [stream.run({"x": FRAMES[..., at : at + 1]})["y"].ravel().tolist() for at in range(4)]
    assert scores == [[1], [2, 4], [3, 6, 9], [8, 12, 16]]


@pytest.mark.parametrize(
    "nodes",
    [
        pytest.param(
            f"{JOIN} new_cache = Identity(joined) y = Slice(joined, back, end, last)", id="cut elsewhere"
        ),
        pytest.param(
            f"{JOIN} new_cache = Slice(joined, zero, one, one) y = Neg(x)", id="cut on another axis"
        ),
        pytest.param(f"{JOIN} new_cache = Slice(joined, zero, end, last) y = Neg(x)", id="a slice of all"),
        pytest.param(
            """first = Constant<value = int64 {0}>() row = Gather<axis = 1>(cache, first)
            flat = Squeeze(x, one)
            both = Concat<axis = -1>(row, flat) new_cache = Unsqueeze(both, one) y = Neg(x)""",
            id="unstacked",
        ),
        pytest.param(
            """yes = Constant<value = bool {1}>() y = Neg(x) new_cache = If(yes) <
            then_branch = a() => (float[] t) { t = Concat<axis = 2>(cache, x) },
            else_branch = b() => (float[] t) { t = Identity(x) }>""",
            id="in a branch",
        ),
    ],
)
def test_a_cache_that_is_kept_whole_starts_empty(nodes):
    stream = opened(nodes)
    stream.run({"x": FRAMES[..., :5]})
    stream.run({"x": FRAMES[..., 5:]})
    assert stream.state["cache"].tolist() == FRAMES.tolist()


def test_a_name_picks_the_axis_of_a_cache_that_grows_in_another_shape():
    text = """g(float[?] x, float[1,past] h) => (float[1,total] hn) <int64[1] all = {-1}> {
        flat = Reshape(h, all)
        joined = Concat<axis = 0>(flat, x)
        hn = Flatten<axis = 0>(joined)
    }"""
    stream = session(text).stream()
    stream.run({"x": [1, 2]})
    assert stream.state["h"].tolist() == [[1, 2]]


def test_a_cache_grows_inside_a_function():
    text = """<ir_version: 10, opset_import: ["": 21, "own": 1]>
        g(float[1,?] x, float[1,?] h) => (float[1,?] hn) { hn = own.Append(h, x) }
        <domain: "own", opset_import: ["": 21]> Append(a, b) => (c) { c = Concat<axis = 1>(a, b) }"""
    stream = session(parser.parse_model(text)).stream()
    stream.run({"x": [[1, 2]]})
    assert stream.state["h"].tolist() == [[1, 2]]


def softmax_attention(query, keys, values):
    weights = np.exp(query @ keys.swapaxes(-1, -2) / np.sqrt(query.shape[-1]))
    return weights / weights.sum(-1, keepdims=True) @ values


@pytest.mark.parametrize("hidden", ["", "k = Neg(key)"], ids=["fed", "computed"])
def test_onnxs_own_attention_in_steps_is_attention_over_all_tokens(hidden):
    text = f"""g(float[?,?,n,?] q, float[?,?,n,?] key, float[?,?,n,?] v, float[?,?,?,?] a, float[?,?,?,?] b)
        => (float[] y, float[?,?,?,?] c, float[?,?,?,?] d) {{
        {hidden or "k = Identity(key)"} y, c, d = Attention(q, k, v, "", a, b)
    }}"""
    stream = session(model(text, opset=23), "reference").stream()
    rng = np.random.default_rng(0)
    q, key, v = (rng.normal(size=shape).astype("f") for shape in [(3, 4, 5, 8), (3, 1, 5, 8), (3, 1, 5, 6)])
    keys = -key if hidden else key
    for start, stop in [(0, 2), (2, 3), (3, 5)]:
        y = stream.run({"q": q[:, :, start:stop], "key": key[:, :, start:stop], "v": v[:, :, start:stop]})[
            "y"
        ]
        expected = softmax_attention(q[:, :, start:stop], keys[:, :, :stop], v[:, :, :stop])
        assert_allclose(y, expected, atol=1e-5)


def test_a_sliding_cache_has_the_size_of_its_window():
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32):
        pytest.skip("needs a newer onnxruntime")
    text = """g(float[b,1,8] x, int32[b] lengths, int32 total, float[b,1,past,8] k, float[b,1,past,8] v)
        => (float[b,1,8] y, float[b,1,kept,8] p, float[b,1,kept,8] q) {
        y, p, q = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1, local_window_size = 3,
            sliding_window_cache = 1>(x, x, x, k, v, lengths, total)
    }"""
    stream = session(text).stream()
    x = np.random.default_rng(0).normal(size=(2, 8, 8)).astype("f")
    for at in range(8):
        new = x[:, at : at + 1]
        seen = x[:, max(0, at - 2) : at + 1]
        y = stream.run({"x": new, "lengths": np.int32([at, at]), "total": np.array(at + 1, np.int32)})["y"]
        assert_allclose(y, softmax_attention(new, seen, seen), atol=1e-5)
    assert stream.state["k"].shape == (2, 1, 3, 8)
