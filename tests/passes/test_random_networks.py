"""Seeded random networks, for the passes that move or skip data. Their sizes coincide, to invite mix-ups."""

import random

import pytest
import torch
from fuse.thresholds import lower_thresholds
from operators.against_eager import agree
from torch.nn import functional as F

SIDE = 16

ON_TOKENS = [
    lambda x, y, w, v: F.linear(x, w, v),
    lambda x, y, w, v: x @ w + y,
    lambda x, y, w, v: F.layer_norm(x, v.shape, v, v),
    lambda x, y, w, v: x * (x.square().mean(-1, keepdim=True) + 1).rsqrt() * v,
    lambda x, y, w, v: F.dropout(F.gelu(x), 0.3) - y,
    lambda x, y, w, v: x.softmax(-1) * y,
    lambda x, y, w, v: x / (y.abs() + 1) * v[0],
    lambda x, y, w, v: x.clone().add_(v).relu_(),
    lambda x, y, w, v: x + y.mean(1, keepdim=True),
    lambda x, y, w, v: x + w[: x.shape[1]],
    lambda x, y, w, v: x.transpose(0, 1).contiguous().view(x.shape) * y.sum(-1, keepdim=True).tanh(),
    lambda x, y, w, v: (x.flatten(0, 1).t() @ y.flatten(0, 1) / SIDE).view(x.shape),
    lambda x, y, w, v: torch.where(y > 0, x, 0.5 * y),
    lambda x, y, w, v: F.silu(x[..., :8]).repeat(1, 1, 2) * x,
]

ON_IMAGES = [
    lambda x, y, w, v: F.conv2d(x, w[:4, :4, None, None], v[:4]),
    lambda x, y, w, v: F.conv2d(x, w.view(-1)[:144].view(4, 4, 3, 3), padding=1) + y,
    lambda x, y, w, v: F.conv2d(x.mT, w.view(-1)[:36].view(4, 1, 3, 3), padding=1, groups=4),
    lambda x, y, w, v: F.batch_norm(x, None, None, v[:4], v[4:8], training=True).relu_(),
    lambda x, y, w, v: F.interpolate(F.max_pool2d(x, 2), scale_factor=2) * y,
    lambda x, y, w, v: F.interpolate(F.avg_pool2d(x, 2), scale_factor=2, mode="bilinear"),
    lambda x, y, w, v: F.layer_norm(x.permute(0, 2, 3, 1), (4,)).permute(0, 3, 1, 2),
    lambda x, y, w, v: x.view(-1, 2, 2, 4, 4).transpose(1, 2).reshape(x.shape) if x.is_contiguous() else x.flip(1),
    lambda x, y, w, v: torch.cat([x[:, 1:], y[:, :1]], 1).softmax(1),
    lambda x, y, w, v: F.dropout(x, 0.2) * F.dropout2d(y.mean((2, 3), keepdim=True), 0.3),
    lambda x, y, w, v: F.pad(x, (1, 0, 0, 1), "reflect")[..., 1:, :-1].roll(1, 2),
    lambda x, y, w, v: (x.flatten(2) @ w).view(x.shape) + F.group_norm(y, 2),
    lambda x, y, w, v: F.pixel_unshuffle(F.pixel_shuffle(x, 2).sigmoid(), 2) + x.amax(1, keepdim=True),
]


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    lower_thresholds(monkeypatch)


def through(layers, pick, x, weight, vector):
    values = [x, x.cos()]
    for layer, other in pick:
        values.append(layers[layer % len(layers)](values[-1], values[other % len(values)], weight, vector))
    return values[-1]


def case(seed, *shape):
    choices = random.Random(seed)
    torch.manual_seed(seed)
    pick = [(choices.randrange(1000), choices.randrange(1000)) for _ in range(5)]
    shapes = (shape, (SIDE, SIDE), (SIDE,), (SIDE * SIDE, SIDE))
    return pick, [(torch.randn(each, dtype=torch.float64) / 2).requires_grad_() for each in shapes]


@pytest.mark.parametrize("seed", range(10))
def test_skipping_rows_changes_nothing(seed):
    pick, floats = case(seed, 2, SIDE // 2, SIDE)
    labels = torch.randint(SIDE * SIDE, (SIDE,)).masked_fill(torch.arange(SIDE) % 3 > 0, -100)

    def step(x, weight, vector, head, labels):
        hidden = through(ON_TOKENS, pick, x, weight, vector) @ weight
        if seed % 2:
            loss = F.cross_entropy(F.linear(hidden, head).flatten(0, 1), labels)
        else:
            loss = F.linear(hidden[:, seed % 8], head).square().mean()
        loss.backward()
        return loss.detach()

    agree(step, *floats, labels, library_calls=None)


@pytest.mark.parametrize("seed", range(8))
def test_moving_channels_changes_nothing(seed):
    pick, floats = case(seed, 4, 4, 4, 4)

    def step(x, weight, vector):
        result = through(ON_IMAGES, pick, ON_IMAGES[0](x, x, weight, vector), weight, vector)
        result.sin().sum().backward()
        return result.detach()

    agree(step, *floats[:3], library_calls=None)
