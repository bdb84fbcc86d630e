"""Small PyTorch models that between them use the layers people train. `gradient_fixtures.py` exports them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional


class Example(NamedTuple):
    """`shape` has a name for each dynamic axis. With `tokens`, the input is integers below that number."""

    build: Callable[[], nn.Module]
    shape: tuple[int | str, ...]
    tokens: int = 0


class Apply(nn.Module):
    """`function(x, *layers)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def chain(*layers):
    return nn.Sequential(*layers)


def mlp():
    activations = [
        nn.ReLU(),
        nn.GELU(),
        nn.GELU("tanh"),
        nn.SiLU(),
        nn.ELU(),
        nn.SELU(),
        nn.CELU(),
        nn.Mish(),
    ]
    activations += [
        nn.PReLU(),
        nn.LeakyReLU(),
        nn.Softplus(),
        nn.Softsign(),
        nn.Hardswish(),
        nn.Hardsigmoid(),
    ]
    activations += [nn.Hardtanh(), nn.ReLU6(), nn.LogSigmoid(), nn.Tanhshrink(), nn.Softshrink(), nn.Tanh()]

    def forward(x, first, last, *each):
        hidden = first(x)
        return last(functional.glu(torch.cat([activation(hidden) for activation in each], -1))).log_softmax(
            -1
        )

    return Apply(forward, chain(nn.Linear(5, 4), nn.BatchNorm1d(4)), nn.Linear(40, 3), *activations)


def residual_cnn():
    def forward(x, stem, body, shortcut, squeeze, head):
        x = stem(x)
        x = functional.relu(body(x) + shortcut(x))
        return head(x * squeeze(x))

    return Apply(
        forward,
        chain(nn.Conv2d(3, 4, 5, 2, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        chain(nn.Conv2d(4, 4, 3, 2, 1, groups=4), nn.ReLU6(), nn.Conv2d(4, 6, 3, 1, 2, dilation=2, groups=2)),
        nn.Conv2d(4, 6, 1, 2, bias=False),
        chain(nn.AdaptiveAvgPool2d(1), nn.Conv2d(6, 6, 1), nn.Hardsigmoid()),
        chain(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(6, 3)),
    )


def unet():
    def forward(x, down, up, norm, head):
        low = down(functional.avg_pool2d(x, 3, 2, 1, count_include_pad=False))
        wide = functional.interpolate(up(low), size=x.shape[2:], mode="bilinear")
        doubled = functional.interpolate(norm(torch.cat([x, wide], 1)), scale_factor=2)
        return head(doubled)

    return Apply(
        forward,
        chain(
            nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"), nn.InstanceNorm2d(4, affine=True), nn.ELU()
        ),
        nn.ConvTranspose2d(4, 2, 3, 2, 1, output_padding=1, groups=2),
        nn.GroupNorm(2, 4),
        chain(nn.Conv2d(4, 4, 2, padding="same"), nn.PixelShuffle(2)),
    )


def resizes():
    def forward(x, conv):
        x = conv(x)
        results = [
            functional.interpolate(x, scale_factor=1.5, mode="bicubic"),
            functional.interpolate(x, size=(5, 4), mode="bilinear", align_corners=True),
            functional.interpolate(x, scale_factor=0.6, mode="nearest"),
            functional.interpolate(x.flatten(2), scale_factor=2.0, mode="linear"),
            functional.interpolate(x.unsqueeze(1), scale_factor=2.0, mode="trilinear"),
        ]
        return torch.cat([result.flatten(1) for result in results], 1)

    return Apply(forward, nn.Conv2d(2, 2, 1))


def audio_cnn():
    return chain(
        nn.Conv1d(2, 4, 70, 3, 35),
        nn.GroupNorm(4, 4),
        nn.GELU(),
        nn.ConstantPad1d((2, 0), 0.5),
        nn.Conv1d(4, 4, 2, dilation=2, groups=2),
        nn.AvgPool1d(2),
        nn.ReplicationPad1d(1),
        nn.ConvTranspose1d(4, 2, 4, 2, 1),
        nn.MaxPool1d(2, ceil_mode=True),
    )


def volume_cnn():
    return chain(
        nn.Conv3d(1, 3, (2, 3, 3), (1, 2, 1), (0, 1, 1)),
        nn.BatchNorm3d(3),
        nn.LeakyReLU(),
        nn.AvgPool3d(2, 1),
        nn.ConvTranspose3d(3, 2, 2, 2),
        nn.MaxPool3d(2),
    )


def classic_cnn():
    def forward(x, features):
        x = features(x)
        pooled = [functional.max_pool2d(x, 2, 1, dilation=2), functional.lp_pool2d(x, 2, 2), x.amax((2, 3))]
        pooled += [functional.unfold(x, 2), functional.normalize(x), functional.pixel_unshuffle(x, 2)]
        return torch.cat([item.flatten(1) for item in pooled], 1)

    return Apply(
        forward,
        chain(
            nn.Conv2d(1, 4, 3, padding=1, padding_mode="circular"),
            nn.LocalResponseNorm(3, 0.5),
            nn.AvgPool2d(2, ceil_mode=True),
        ),
    )


def spatial_transformer():
    def forward(x, locate):
        grid = locate(x).permute(0, 2, 3, 1)
        modes = [
            ("bilinear", "zeros"),
            ("bilinear", "reflection"),
            ("nearest", "border"),
            ("bicubic", "zeros"),
        ]
        return sum(functional.grid_sample(x, grid, mode, padding, False) for mode, padding in modes)

    return Apply(forward, nn.Conv2d(2, 2, 3))


def encoder():
    def forward(tokens, words, places, layer, head):
        x = words(tokens) + places(torch.arange(tokens.shape[1]))
        return head(layer(x, src_key_padding_mask=tokens == 0)[:, 0])

    layer = nn.TransformerEncoderLayer(8, 2, 12, activation="gelu", batch_first=True)
    return Apply(forward, nn.Embedding(40, 8), nn.Embedding(32, 8), layer, nn.Linear(8, 3))


def decoder():
    """Rotary positions, grouped queries, a gated feed-forward layer and tied embeddings."""

    def forward(tokens, words, norm, qkv, gated, out):
        x = words(tokens)
        batch, length = tokens.shape
        angles = torch.arange(length)[:, None] * torch.tensor([1.0, 0.1, 1.0, 0.1])

        def rotated(value):
            first, second = value.chunk(2, -1)
            return value * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

        normed = norm(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        q, k, v = (
            part.view(batch, length, -1, 4).transpose(1, 2) for part in qkv(normed).split([8, 4, 4], -1)
        )
        k, v = (value.expand(-1, 2, -1, -1) for value in (rotated(k), v))
        mixed = functional.scaled_dot_product_attention(rotated(q), k, v, is_causal=True)
        x = x + mixed.transpose(1, 2).reshape(batch, length, 8)
        gate, value = gated(x).chunk(2, -1)
        return torch.einsum("bld,vd->blv", x + out(functional.silu(gate) * value), words.weight)

    return Apply(
        forward, nn.Embedding(13, 8), nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(8, 12), nn.Linear(6, 8)
    )


def vision_transformer():
    def forward(x, patches, qkv, norm):
        x = torch.roll(patches(x), 1, 2).flatten(2).transpose(1, 2)
        x = torch.cat([norm.weight.expand(x.shape[0], 1, -1), x], 1)
        q, k, v = qkv(norm(x)).unflatten(-1, (3, 2, 2)).unbind(2)
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k)
        scores = scores.masked_fill(torch.ones_like(scores).tril(1) == 0, -torch.inf).softmax(-1)
        return torch.einsum("bhqk,bkhd->bqhd", scores, v).flatten(2).std(1)

    return Apply(forward, nn.Conv2d(1, 4, 9, 9), nn.Linear(4, 12), nn.LayerNorm(4))


def tensor_functions():
    def forward(x, linear):
        x = linear(x)
        best, where = x.topk(2)
        written = x.clone()
        written[:, 1:3] = best * 2
        results = [best, x.gather(1, where), x.scatter_add(1, where, best), written, x.cumsum(1), x.flip(1)]
        results += [
            x.sort(1)[0],
            x[:, ::2],
            x[:, [0, 0, 3]],
            x.repeat(1, 2),
            x.clamp(-0.3, 0.4),
            x.var(1, keepdim=True),
        ]
        results += [
            x.logsumexp(1, True),
            x.prod(1, True),
            x.max(1, True)[0],
            x.abs() ** x,
            torch.where(x > 0, x, x.exp()),
        ]
        return torch.cat(
            [*results, torch.stack(x.unbind(1), 1), x.norm(3, 1, True), torch.atan2(x, x.cos() + 2)], 1
        )

    return Apply(forward, nn.Linear(3, 5))


def recurrent(kind, **options):
    def forward(x, layer):
        outputs, state = layer(x)
        last = torch.cat(state) if isinstance(state, tuple) else state
        return torch.cat([outputs.flatten(), last.flatten()])

    return lambda: Apply(forward, kind(3, 4, **options))


def cells():
    def forward(x, lstm, gru):
        state = lstm(x[:, 0])
        return gru(x[:, 1], lstm(x[:, 1], state)[0])

    return Apply(forward, nn.LSTMCell(3, 4), nn.GRUCell(3, 4))


class Stepped(nn.Module):
    """A recurrence written by hand. Scripted, it exports as a Loop that appends to a sequence."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        state, states = torch.zeros_like(x[0]), []
        for at in range(x.size(0)):
            state = torch.tanh(self.linear(state) + x[at])
            states.append(state)
        return torch.stack(states)


EXAMPLES = {
    "scripted": Example(lambda: torch.jit.script(Stepped()), ("length", "batch", 3)),
    "mlp": Example(mlp, ("batch", 5)),
    "residual_cnn": Example(residual_cnn, ("batch", 3, "height", "width")),
    "unet": Example(unet, ("batch", 2, "height", "width")),
    "resizes": Example(resizes, ("batch", 2, "height", "width")),
    "audio_cnn": Example(audio_cnn, ("batch", 2, "length")),
    "volume_cnn": Example(volume_cnn, ("batch", 1, 4, "height", 5)),
    "classic_cnn": Example(classic_cnn, ("batch", 1, 7, 8)),
    "spatial_transformer": Example(spatial_transformer, ("batch", 2, "height", "width")),
    "encoder": Example(encoder, ("batch", "length"), tokens=40),
    "decoder": Example(decoder, ("batch", "length"), tokens=13),
    "vision_transformer": Example(vision_transformer, ("batch", 1, 20, 27)),
    "tensor_functions": Example(tensor_functions, ("batch", 3)),
    "rnn": Example(recurrent(nn.RNN, nonlinearity="relu", bias=False), ("length", "batch", 3)),
    "gru": Example(recurrent(nn.GRU, num_layers=2, batch_first=True), ("batch", "length", 3)),
    "lstm": Example(recurrent(nn.LSTM, num_layers=2, bidirectional=True), ("length", "batch", 3)),
    "cells": Example(cells, ("batch", 2, 3)),
}
