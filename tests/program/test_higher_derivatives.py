"""`create_graph=True`, and writes in place, where the history reaches back past a compiled call."""

import os

import pytest
import torch
from capture.backward_harness import mlp, sizes
from capture.harness import compare, weights
from capture.test_functions import Exp
from torch import nn
from torch.utils.checkpoint import checkpoint

from lockstep.lower.symbols import Symbols


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


class Through(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.block, self.function = mlp(0.25), function

    def forward(self, x):
        return self.function(self.block, x)


def convolutions():
    layers = nn.Conv2d(2, 8, 3, padding=1), nn.SiLU(), nn.Conv2d(8, 8, 3, padding=1), nn.Tanh()
    return nn.Sequential(nn.Unflatten(1, (2, 2, 2)), *layers, nn.Flatten(), nn.Linear(32, 1))


MODELS = {
    "dropout": lambda: mlp(0.25),
    "convolutions": convolutions,
    "normalised": lambda: nn.Sequential(mlp(), nn.LayerNorm(8), nn.GELU(), mlp()),
    "a Function": lambda: Through(lambda block, x: block(Exp.apply(block(x)))),
    "a checkpoint": lambda: Through(lambda block, x: checkpoint(block, block(x), use_reentrant=False)),
    "a view": lambda: Through(lambda block, x: block(x).sin() + x),
}


def penalised(make, order, rows):
    def scenario(jit):
        model = make()
        forward, optimizer, losses = jit(model), torch.optim.SGD(model.parameters(), lr=0.01), []
        for count in rows:
            x = torch.randn(count, 8, requires_grad=True)
            derivative = y = forward(x)
            for _ in range(order - 1):
                derivative = slope(derivative.square(), x)
            optimizer.zero_grad()
            losses.append(derivative.square().mean() + y.mean())
            losses[-1].backward()
            optimizer.step()
        return [loss.detach() for loss in losses], weights(model)

    return scenario


def convolutions_need_exact_sizes():
    """Whether PyTorch's formula for their second derivative does, as in PyTorch 2.11."""
    with (symbols := Symbols()).mode:
        x = torch.empty(symbols.new_symbol(5), 2, 3, 3, requires_grad=True)
        derivative = slope(torch.conv2d(x, torch.empty(2, 2, 1, 1, requires_grad=True)), x)
        try:
            derivative.sum().backward()
        except RuntimeError as error:
            assert "symbolic sizes" in str(error)
            return True
    return False


@sizes
@pytest.mark.parametrize("name", MODELS)
def test_second_derivatives_are_compiled(name, varying):
    jit = compare(penalised(MODELS[name], 2, (5, 6, 7, 4) if varying else (5,) * 4), backend="fuse")
    repeats = varying and name == "convolutions" and convolutions_need_exact_sizes()
    assert ["repeats" in each for each in jit.warnings] == [True] * repeats


@sizes
def test_batch_norm(varying):
    """PyTorch's formula for its second derivative needs the exact size of the batch."""
    make = lambda: nn.Sequential(mlp(), nn.BatchNorm1d(8), mlp())  # noqa: E731
    jit = compare(penalised(make, 2, (5, 6, 7, 4) if varying else (5,) * 4), backend="fuse")
    assert ["repeats" in each for each in jit.warnings] == [True] * varying


def test_third_derivatives_are_compiled():
    assert not compare(penalised(MODELS["dropout"], 3, (5,) * 4), backend="fuse").warnings


def test_across_a_break():
    def scenario(jit):
        model = mlp()

        @jit
        def step(x):
            x.requires_grad_()
            h = model(x)
            os.getpid()
            slope(model(h), x).square().mean().backward()

        for _ in range(4):
            step(torch.randn(5, 8))
        return [each.grad for each in model.parameters()]

    jit = compare(scenario, backend="fuse", graphs=None)
    assert jit.last.compiled
    assert not any("repeats" in each for each in jit.warnings)


def test_a_batched_second_derivative_repeats_the_forward_in_eager():
    def scenario(jit):
        model = jit(mlp(0.25))
        function = lambda x: model(x).square().sum()  # noqa: E731
        return [torch.autograd.functional.hessian(function, torch.randn(2, 8), vectorize=True) for _ in range(3)]

    assert ["repeats" in each for each in compare(scenario, backend="fuse").warnings] == [True]


@sizes
@pytest.mark.parametrize("part", (False, True), ids=("whole", "view"))
@pytest.mark.parametrize("order", (1, 2))
@pytest.mark.parametrize("backend", ("eager", "fuse"))
def test_a_write_to_a_tensor_with_an_earlier_history(order, part, varying, backend):
    def scenario(jit):
        model, results = mlp(), []

        @jit
        def block(h, x):
            h += model(x)
            return model(h.tanh_())

        for rows in (5, 6, 7, 4) if varying else (5,) * 4:
            x = torch.randn(rows, 8, requires_grad=True)
            whole = torch.cat([model(x), x]) if part else model(x)
            loss = block(whole[rows:] if part else whole, x).sum() + whole.square().sum()
            (loss if order == 1 else slope(loss, x).square().sum()).backward()
            results.append((whole.detach(), x.grad))
        return results, [each.grad for each in model.parameters()]

    assert not compare(scenario, backend=backend).warnings
