import pytest
import torch
from operators.against_eager import nodes_of, programs
from torch import nn
from torch.nn import functional as F

import lockstep
from lockstep.graph.loops import Matmul
from lockstep.plan.memory import plan_memory

WIDTH, LAYERS = 128, 12


def training(kind, clip=False):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    optimizer = kind(model.parameters(), lr=0.01)

    def step(x, labels):
        F.cross_entropy(model(x), labels).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()

    return model, step


@pytest.mark.parametrize(
    ("kind", "clip"), [(torch.optim.SGD, False), (torch.optim.Adam, False), (torch.optim.SGD, True)]
)
def test_a_gradient_is_freed_at_once_unless_a_clip_needs_them_all(kind, clip):
    (eager, step), (model, other) = training(kind, clip), training(kind, clip)
    compiled, x, labels = lockstep.compile(other), torch.randn(5, WIDTH), torch.arange(5)
    with programs() as graphs:
        for each in (step, compiled) * 4:
            each(x, labels)
    assert lockstep.stats(compiled).compiled
    gradients_held = plan_memory(graphs[-1]).arena_bytes / (4 * WIDTH**2)
    assert gradients_held > LAYERS if clip else gradients_held < 3

    before = [weight.clone() for weight in model.parameters()]
    with pytest.raises(IndexError):
        compiled(x, labels + WIDTH)
    assert all(map(torch.equal, before, model.parameters()))
    if kind is torch.optim.SGD:
        torch.testing.assert_close(model.state_dict(), eager.state_dict())


def test_a_shared_weights_gradients_are_added_by_the_products():
    weight, x = torch.randn(16, 16).div(4).requires_grad_(), torch.randn(5, 16)

    def gradient(x):
        return torch.autograd.grad((((x @ weight).tanh() @ weight).tanh() @ weight).sum(), weight)

    compiled = lockstep.compile(gradient)
    with programs() as graphs:
        torch.testing.assert_close([compiled(x) for _ in range(2)][-1], gradient(x))
    assert sum(node.onto is not None for node in nodes_of(graphs, Matmul)) == 2
