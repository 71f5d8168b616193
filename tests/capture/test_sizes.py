"""Sizes that change between calls."""

import math
import os

import pytest
import torch
from capture.harness import compare, weights
from capture.test_models import TEXT_MODELS, text_model, timm
from torch.nn import functional as F

SHAPES = [(4, 5), (4, 7), (4, 9), (3, 6), (6, 11), (5, 8)]

ONE = (1,)
USES = {
    "view": lambda x: x.view(x.size(0) * x.shape[-1]).reshape(*x.shape[::-1]),
    "slices": lambda x: x[1:, : x.shape[1] // 2] + x[:-1, -(x.size(1) // 2) :],
    "factories": lambda x: torch.arange(len(x))[:, None] + x.new_ones(x.shape[:1] + ONE) + torch.zeros(x.size()),
    "scalars": lambda x: x.sum() / x.numel() + x.shape[1] ** -0.5 + math.prod(x.shape) + x.shape.numel(),
    "results": lambda x: (x.shape, x.t().stride(), x.nbytes, f"{x.shape} by {x.size(0):>3}", x.is_contiguous()),
    "comparisons": lambda x: x + 1 if x.shape == (x * 2).shape and x.is_same_size(-x) and x.size(1) > 3 else x,
    "order": lambda x: (x.shape != x.t().shape, x.shape < (9, 0), x.size() >= (1,), x.shape[:0] in {(): 1}),
    "keys": lambda x: x * {torch.Size([2]): 3}[x.new_ones(2).shape],
    "libraries": lambda x: F.mse_loss(x, x * 2),
    "limits": lambda x: F.pad(x, (0, max(20 - x.size(1), 0)))[:, : min(x.size(1), 50)],
    "broadcast": lambda x: x.new_ones(torch._C._infer_size(x[:, :1].shape, x[None].shape)),
    "in place": lambda x: (y := x * 2, y.size(0), y.unsqueeze_(0), y.size(0), y.size(1)),
}


def over(shapes, function):
    def scenario(jit):
        g = jit(function)
        return [g(torch.randn(shape)) for shape in shapes]

    return scenario


@pytest.mark.parametrize("name", USES)
def test_one_recording_serves_every_size(name, backend):
    jit = compare(over(SHAPES, USES[name]), backend=backend)
    assert [stats.compiled for stats in jit.history] == [False, False] + [True] * 4


@pytest.mark.parametrize(("dynamic", "recorded"), [(True, 1), (None, 2), (False, 6)])
def test_the_dynamic_option(dynamic, recorded):
    jit = compare(over(SHAPES * 2, USES["view"]), dynamic=dynamic)
    assert sum(not stats.compiled for stats in jit.history) == recorded


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.size(1) % 2 else x.sum(0),
        lambda x: sum(row * i for i, row in enumerate(x)),
        lambda x: x.new_zeros(math.ceil(x.size(1) / 3), math.floor(-x.size(0) / 2) + 9),
        lambda x: x.t().contiguous().add_(1).squeeze(),
        lambda x: torch.tensor([10, 20, 30, 40, 50, 60][x.size(0)]),
    ],
)
def test_code_that_depends_on_a_size(function, backend):
    compare(
        over([(4, 5), (4, 6), (3, 5), (1, 5), (0, 5), (3, 1), (4, 6), (4, 6), (4, 6)], function),
        graphs=None,
        backend=backend,
    )


def test_settings_and_counters_beside_sizes(backend):
    def scenario(jit):
        state = {"tokens": 0, "heads": 2, "offset": 1}

        def f(x):
            state["tokens"] += x.numel()
            y = x.view(len(x) // state["heads"], -1)
            return y / state["tokens"], torch.arange(x.size(1) + state["offset"]), state["tokens"] > 10**6

        g, results = jit(f), []
        for step, length in enumerate(range(3, 13)):
            state["offset"] = 1 + (step > 5)
            results.append(g(torch.ones(4, length)))
        return results, state

    assert compare(scenario, backend=backend).last.compilations == 2


def test_a_size_read_before_a_break(backend):
    def f(x):
        rows, length = x.shape
        y = x.sin()
        os.getpid()
        return y.view(rows, length, 1).expand(rows, length, 2) * 2

    assert compare(over(SHAPES, f), graphs=2, breaks=1, backend=backend).last.compilations == 2


def train(make_model, loss_of, batches):
    def scenario(jit):
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def step(batch):
            loss = loss_of(model, batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        g = jit(step)
        return [g(batch) for batch in batches()], weights(model)

    return scenario


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_text_model(name):
    def batches():
        for shape in SHAPES:
            ids = torch.randint(3, 40, shape)
            yield {"input_ids": ids, "labels": ids.clone(), "attention_mask": torch.ones_like(ids).tril(2)}

    jit = compare(train(lambda: text_model(name), lambda model, batch: model(**batch).loss, batches))
    assert [stats.compiled for stats in jit.history] == [False, False] + [True] * 4


def test_image_model():
    def batches():
        return [torch.randn(rows, 3, side, side) for rows, side in ((2, 32), (2, 40), (3, 36), (2, 48))]

    jit = compare(train(lambda: timm.create_model("resnet10t", num_classes=3), lambda m, x: m(x).mean(), batches))
    assert jit.last.compilations == 1


def test_a_parameter_that_is_an_argument_may_vary(backend):
    def scenario(jit):
        update = jit(lambda weight, grad: weight.sub_(grad / grad.norm(), alpha=0.1))
        weights = [torch.nn.Parameter(torch.randn(rows, columns)) for rows in (2, 5, 9) for columns in (3, 4, 7, 12)]
        with torch.no_grad():
            return [update(weight, torch.randn_like(weight)).clone() for weight in weights]

    assert compare(scenario, backend=backend).last.compilations == 1


def test_one_program_serves_the_backward_of_a_variance():
    def deviation(x):
        return torch.autograd.grad((x.requires_grad_() / x.std(1, keepdim=True)).var(), x)

    assert compare(over(SHAPES, deviation), backend="fuse").last.compilations == 1
