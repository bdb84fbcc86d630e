"""Tiny PyTorch models that between them make onnxruntime-training 1.19 emit each of its operators."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F


@dataclass
class Recipe:
    """`shape` is the input's without the batch. With `tokens`, the input holds integers below that number.

    `frozen` lists beginnings of parameter names.
    With no `loss`, the model's output is one. `runs` is false where 1.19.2 has no kernel for its own graph,
    crashes on it, or gets the gradient wrong (a Conv's automatic padding, a broadcast that it cannot see).
    """

    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    loss: str | None = "MSELoss"
    opset: int = 17
    dynamic: bool = True
    tokens: int = 0
    frozen: tuple[str, ...] = ()
    runs: bool = True


class Formula(nn.Module):
    """`function(self, x)`, with the given layers, and a random parameter for each given shape."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(torch.randn(part) / 2) if isinstance(part, tuple) else part)

    def forward(self, x):
        return self.function(self, x)


def after_linear(function, shape=(3, 4), *, loss="MSELoss", opset=17, dynamic=True, runs=True, **shapes):
    """A linear layer, which makes the input of `function` need a gradient, and then `function`."""

    def build():
        first = nn.Linear(shape[-1], shape[-1])
        return Formula(lambda m, x: function(m, m.first(x)), first=first, **shapes)

    return Recipe(build, shape, loss, opset, dynamic, runs=runs)


def stack(layers, shape, loss="MSELoss", **options):
    return Recipe(lambda: nn.Sequential(*layers()), shape, loss, **options)


def mlp(activation, loss, **options):
    return stack(lambda: [nn.Linear(4, 5), activation(), nn.Linear(5, 3)], (4,), loss, **options)


def tanh_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def rms_norm(x, scale):
    return scale * (x / torch.sqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def attend(m, x, causal):
    batch, length, width = x.shape
    q, k, v = (part.reshape(batch, length, 2, -1).transpose(1, 2) for part in m.qkv(x).split(width, dim=-1))
    scores = q @ k.transpose(-1, -2) / 2.0
    if causal:
        scores = scores.masked_fill(torch.ones(length, length).tril() == 0, -1e9)
    return (scores.softmax(-1) @ v).transpose(1, 2).reshape(batch, length, width)


def bert():
    def forward(m, ids):
        x = m.norm(m.words(ids) + m.positions[: ids.shape[1]])
        x = m.norm(x + attend(m, x, causal=False))
        return m.head(torch.tanh((x + m.down(F.gelu(m.up(x))))[:, 0]))

    linears = {
        "qkv": nn.Linear(4, 12),
        "up": nn.Linear(4, 6),
        "down": nn.Linear(6, 4),
        "head": nn.Linear(4, 3),
    }
    return Formula(forward, words=nn.Embedding(7, 4), positions=(6, 4), norm=nn.LayerNorm(4), **linears)


def decoder():
    def forward(m, ids):
        x = m.words(ids)
        x = x + attend(m, rms_norm(x, m.scale), causal=True)
        gate, value = m.up(x).chunk(2, dim=-1)
        x = tanh_gelu(x + m.down(F.silu(gate) * value))
        return (x @ m.words.weight.T).mean(1)

    linears = {"qkv": nn.Linear(4, 12), "up": nn.Linear(4, 6), "down": nn.Linear(3, 4)}
    return Formula(forward, words=nn.Embedding(7, 4), scale=(4,), **linears)


def rotate_halves(m, x):
    return x * m.angle.cos() + torch.cat([-x[..., 2:], x[..., :2]], -1) * m.angle.sin()


def overwrite_row(m, x):
    return x.tanh().index_put((torch.tensor([1]),), x[:1] * 2)


def token_loss(x, **options):
    return F.cross_entropy(x.transpose(1, 2), PICKS, ignore_index=2, **options)


class Contrib(torch.autograd.Function):
    """Exports as one of onnxruntime's own activations with a bias, which its model optimizer writes."""

    @staticmethod
    def forward(context, x, bias, name):
        return F.gelu(x + bias, approximate="tanh" if name == "FastGelu" else "none")

    @staticmethod
    def symbolic(graph, x, bias, name):
        return graph.op(f"com.microsoft::{name}", x, bias).setType(x.type())


class Quantized(torch.autograd.Function):
    """Exports as the pair of nodes that quantization-aware training puts in a model."""

    @staticmethod
    def forward(context, x):
        return x.tanh()

    @staticmethod
    def symbolic(graph, x):
        grid = [
            graph.op("Constant", value_t=value) for value in (torch.tensor(0.005), torch.tensor(100).byte())
        ]
        return graph.op("DequantizeLinear", graph.op("QuantizeLinear", x, *grid), *grid)


def recurrent(kind, read, **options):
    def build():
        layer = kind(4, 3, batch_first=True, **options)
        return Formula(lambda m, x: read(*m.layer(m.first(x))), first=nn.Linear(4, 4), layer=layer)

    return Recipe(build, (3, 4))


def conv2d(*layers, shape=(2, 7, 6), **options):
    return stack(lambda: [nn.Conv2d(2, 4, 1), *(layer() for layer in layers)], shape, **options)


def cnn():
    return [
        *(nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU6()),
        *(nn.Conv2d(4, 4, 3, stride=2, groups=4), nn.ReLU(), nn.AdaptiveAvgPool2d(1)),
        *(nn.Flatten(), nn.Linear(4, 3)),
    ]


def batch_norm_mlp():
    return [nn.BatchNorm1d(4), nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 2)]


CLASSES = "CrossEntropyLoss"
WEIGHTS = torch.tensor([0.5, 1.0, 2.0, 3.0])
PICKS = torch.tensor([[0, 2, 2], [3, 0, 1], [1, 1, 1]])

RECIPES = {
    "relu_mse": mlp(nn.ReLU, "MSELoss"),
    "leaky_l1": mlp(lambda: nn.LeakyReLU(0.2), "L1Loss"),
    "sigmoid_bce": mlp(nn.Sigmoid, "BCEWithLogitsLoss"),
    "tanh_static": mlp(nn.Tanh, CLASSES, dynamic=False),
    "gelu_20": mlp(nn.GELU, CLASSES, opset=20),
    "relu_12": mlp(nn.ReLU, CLASSES, opset=12),
    "relu_mse_11": mlp(nn.ReLU, "MSELoss", opset=11),
    "frozen_first": mlp(nn.SiLU, CLASSES, frozen=("0.weight", "0.bias", "2.bias")),
    "dropout": mlp(lambda: nn.Dropout(0.5), "MSELoss"),
    "batch_norm_mlp": stack(batch_norm_mlp, (4,)),
    "batch_norm_frozen": stack(batch_norm_mlp, (4,), frozen=("0.weight", "0.bias", "2.weight", "2.bias")),
    "cnn": stack(cnn, (2, 6, 6), CLASSES),
    "cnn_static_13": stack(cnn, (2, 6, 6), CLASSES, dynamic=False, opset=13),
    "conv_strided": conv2d(lambda: nn.Conv2d(4, 2, (3, 2), stride=(3, 2), padding=(1, 0))),
    "conv_grouped_dilated": conv2d(lambda: nn.Conv2d(4, 6, 2, dilation=2, groups=2, bias=False)),
    "conv_same": conv2d(lambda: nn.Conv2d(4, 2, 2, padding="same"), runs=False),
    "conv_frozen": conv2d(lambda: nn.Conv2d(4, 2, 3), frozen=("0.bias", "1.weight")),
    "conv_transposed": conv2d(
        lambda: nn.ConvTranspose2d(4, 2, 3, stride=2, padding=1, output_padding=1), runs=False
    ),
    "conv_1d": stack(
        lambda: [
            nn.Conv1d(2, 4, 3, stride=2),
            nn.BatchNorm1d(4),
            nn.MaxPool1d(2),
            nn.Conv1d(4, 2, 2, groups=2),
        ],
        (2, 14),
    ),
    "conv_3d": stack(lambda: [nn.Conv3d(1, 2, 2), nn.Conv3d(2, 2, 2), nn.MaxPool3d(2)], (1, 4, 5, 4)),
    "max_pool_overlapping": conv2d(lambda: nn.MaxPool2d(3, stride=2, padding=1, ceil_mode=True)),
    "average_pool": conv2d(lambda: nn.AvgPool2d(2), runs=False),
    "average_pool_static": conv2d(lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False), dynamic=False),
    "resize_nearest": conv2d(lambda: nn.Upsample(scale_factor=2), runs=False),
    "resize_linear": conv2d(lambda: nn.Upsample(scale_factor=2, mode="bilinear"), runs=False),
    "bert": Recipe(bert, (5,), CLASSES, tokens=7),
    "bert_14": Recipe(bert, (5,), CLASSES, tokens=7, opset=14),
    "bert_static_12": Recipe(bert, (5,), CLASSES, tokens=7, opset=12, dynamic=False),
    "bert_frozen": Recipe(bert, (5,), CLASSES, tokens=7, frozen=("qkv.weight", "up.bias", "words.weight")),
    "decoder": Recipe(decoder, (5,), CLASSES, tokens=7),
    "decoder_static_18": Recipe(decoder, (5,), CLASSES, tokens=7, opset=18, dynamic=False),
    "torch_encoder": stack(lambda: [nn.TransformerEncoderLayer(4, 2, 6, 0.0, batch_first=True)], (3, 4)),
    "tanh_gelu": after_linear(lambda m, x: tanh_gelu(x)),
    "quick_gelu": after_linear(lambda m, x: x * torch.sigmoid(1.702 * x)),
    "glu": after_linear(lambda m, x: F.glu(x)),
    "rms_norm": after_linear(lambda m, x: rms_norm(x, m.scale), scale=(4,)),
    "layer_norm_wide": after_linear(lambda m, x: F.layer_norm(x, (3, 4), m.w, m.b), w=(3, 4), b=(3, 4)),
    "rotary": after_linear(rotate_halves, angle=(3, 4)),
    "softmaxes": after_linear(lambda m, x: x.softmax(1) + x.log_softmax(1) + x.log_softmax(-1)),
    "softmaxes_12": after_linear(lambda m, x: x.softmax(1) + x.log_softmax(-1), opset=12),
    "slices": after_linear(lambda m, x: x[:, 1:, ::2] * x[:, :-1, 1::2] + x[:, :2, -2:]),
    "slices_reversed": after_linear(lambda m, x: x.flip(2)[:, 1:] * x[:, :2], runs=False),
    "slices_siblings": after_linear(lambda m, x: x[:, 0] * x[:, 1] + x[:, 2], dynamic=False),
    "concat": after_linear(lambda m, x: torch.cat([x, x * x, m.w.expand(x.shape[0], 1, 4)], 1), w=(1, 1, 4)),
    "concat_batch": after_linear(lambda m, x: torch.cat([x, m.w, x.tanh()])[1:][: x.shape[0]], w=(1, 3, 4)),
    "gathers": after_linear(lambda m, x: x[:, :, PICKS].sum(2) * x[:, -1, 1:].unsqueeze(1), dynamic=False),
    "gather_elements": after_linear(lambda m, x: x.gather(2, PICKS.expand(x.shape[0], 3, 3))),
    "gather_mask": after_linear(lambda m, x: x * m.w[m.w > 0].sum(), w=(3, 4)),
    "scatter": after_linear(lambda m, x: x.scatter(2, PICKS[1].expand(x.shape[0], 3, 3), x[..., :3] * 2)),
    "elementwise": after_linear(
        lambda m, x: (x.abs() + 1).log().sqrt() / x.exp() - x.erf().pow(2) * m.w, w=()
    ),
    "extremes": after_linear(
        lambda m, x: torch.max(x, m.w) + torch.min(x, -m.w) + x.clamp(-0.2, 0.3), w=(4,)
    ),
    "where_tril": after_linear(
        lambda m, x: torch.where(x > 0, x.tril(), m.w * (x * x + 1).reciprocal()), w=(4,)
    ),
    "reductions": after_linear(
        lambda m, x: x.norm(dim=2, keepdim=True) * x.mean((1, 2), keepdim=True) + x.sum()
    ),
    "reductions_18": after_linear(lambda m, x: x.norm(dim=2) * x.mean(2), opset=18),
    "reductions_12": after_linear(lambda m, x: x.logsumexp(2) * x.mean(2) + x.sum(1)[:, 1:], opset=12),
    "scatter_nd": after_linear(overwrite_row, dynamic=False),
    "quantized": after_linear(lambda m, x: Quantized.apply(x)),
    "unseen_broadcast": after_linear(lambda m, x: x * x[: x.shape[0] - 2] - x[x.shape[0] - 1 :], runs=False),
    "relu_max_pool": conv2d(nn.ReLU, lambda: nn.MaxPool2d(2), nn.ReLU, lambda: nn.MaxPool2d(2, stride=1)),
    "bias_gelu": after_linear(lambda m, x: Contrib.apply(x, m.w, "BiasGelu"), w=(4,)),
    "bias_fast_gelu": after_linear(lambda m, x: Contrib.apply(x, m.w, "FastGelu"), w=(4,)),
    "gelu_tanh_20": mlp(lambda: nn.GELU("tanh"), CLASSES, opset=20),
    "token_loss": after_linear(lambda m, x: token_loss(x), loss=None, dynamic=False),
    "token_loss_weighted": after_linear(lambda m, x: token_loss(x, weight=WEIGHTS), loss=None, dynamic=False),
    "token_loss_summed": after_linear(lambda m, x: token_loss(x, reduction="sum"), loss=None, dynamic=False),
    "token_loss_each": after_linear(lambda m, x: token_loss(x, reduction="none"), dynamic=False),
    "pad_tile_topk": after_linear(
        lambda m, x: F.pad(x, (1, 2)).repeat(1, 2, 1) * x.topk(2).values[:, :1, 1:]
    ),
    "matmuls": after_linear(lambda m, x: (m.w @ x.transpose(1, 2) * 0.5 @ x).sum(1), w=(2, 4)),
    "matmul_batches": after_linear(
        lambda m, x: (x.transpose(0, 1) @ x.permute(1, 2, 0)).sum((0, 1))[:, None]
    ),
    "lstm": recurrent(nn.LSTM, lambda states, last: states),
    "lstm_last": recurrent(nn.LSTM, lambda states, last: last[0][0] * last[1][0]),
    "lstm_stacked": recurrent(nn.LSTM, lambda states, last: states, num_layers=2),
    "gru_frozen": stack(
        lambda: [Formula(lambda m, x: m.layer(x)[0], layer=nn.GRU(4, 3, batch_first=True)), nn.Linear(3, 2)],
        (3, 4),
        frozen=("0.layer",),
    ),
    "gru": recurrent(nn.GRU, lambda states, last: states * last[0].unsqueeze(1)),
}
