import random
from functools import partial
from itertools import product

import pytest
import torch
from operators.against_eager import agree, nodes_of, programs, with_backward
from torch import nn
from torch.nn import functional as F

import lockstep
from lockstep.graph.ir import Op


def random_case(seed):
    """A convolution of any rank and kind, with operands in any layout."""
    pick = random.Random(seed)
    torch.manual_seed(seed)
    rank, transposed = pick.choice([1, 2, 2, 2, 3]), pick.random() < 0.3
    groups, inputs, outputs = pick.choice([(1, 3, 5), (1, 32, 24), (1, 16, 1), (2, 4, 9), (3, 16, 8), (10, 1, 1)])
    kernel, stride, dilation = (
        [pick.choice(among) for _ in range(rank)] for among in ([1, 2, 3], [1, 1, 2, 3], [1, 1, 2])
    )
    reach = [(size - 1) * gap for size, gap in zip(kernel, dilation, strict=True)]
    padding = [pick.randint(0, most + (inputs > 1)) for most in reach]
    sizes = [most + pick.randint(4, 3 + 40 // rank**2) for most in reach]
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposed:
        settings["output_padding"] = [pick.randrange(step) for step in stride]
    shape = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    dtype = pick.choice([torch.float32, torch.float32, torch.float64])
    x, weight = torch.randn(pick.choice([1, 3]), groups * inputs, *sizes), torch.randn(*shape, *kernel) / 8
    x, weight = (
        each.movedim(1, -1).contiguous().movedim(-1, 1) if pick.random() < 0.3 else each for each in (x, weight)
    )
    function = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
    return partial(function, **settings), [
        each.to(dtype).requires_grad_() for each in (x, weight, torch.randn(groups * outputs))
    ]


def needs_no_library(function, *args):
    with programs() as graphs:
        agree(function, *args, library_calls=None)
    assert graphs and not nodes_of(graphs, Op)


@pytest.mark.parametrize("seed", range(24))
def test_any_convolution_and_its_gradients(seed):
    convolve, args = random_case(seed)
    needs_no_library(with_backward(convolve), *args)


def test_a_small_weight_gradient_is_summed_over_images():
    x, weight = torch.randn(3, 3, 20, 20), (torch.randn(8, 3, 3, 3) / 64).requires_grad_()
    needs_no_library(with_backward(lambda x, weight: F.conv2d(x, weight, padding=1) / 64), x, weight)


@pytest.mark.parametrize("groups", [1, 8])
def test_image_sizes_may_vary(groups):
    x, weight = torch.randn(3, 8, 9, 11, requires_grad=True), (torch.randn(8, 8 // groups, 3, 3) / 8).requires_grad_()

    def convolve(x):
        return F.conv2d(F.conv2d(x, weight, None, 2, 1, 1, groups), weight, None, 1, 1, 1, groups)

    def step(x):
        return torch.autograd.grad(convolve(x).square().mean(), (x, weight))

    compiled = lockstep.compile(step)
    with programs() as graphs:
        for height, width in [(9, 11), (9, 11), (12, 10), (12, 10), (7, 14), (16, 15), (10, 13)]:
            x = torch.randn(3, 8, height, width, requires_grad=True)
            torch.testing.assert_close(compiled(x), step(x))
    assert lockstep.stats(compiled).compiled and lockstep.stats(compiled).compilations == 2
    assert not nodes_of(graphs, Op)


class Network(nn.Module):
    """Leaves channels-last in each way that it can: by a flatten, a library call, a random mask and a result."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
        )
        self.branch = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.GroupNorm(2, 8), nn.Dropout(0.2))
        self.mix, self.head = nn.Conv2d(16, 4, 1), nn.Linear(4 * 5 * 5, 3)

    def forward(self, x):
        x = self.stem(x)
        y = self.branch(x)
        y[:, :2] *= 2
        y = self.mix(torch.cat([x, y * y.mean((2, 3), keepdim=True).sigmoid()], 1))
        return self.head(y.flatten(1)) + y.cumsum(2).mean(), y.tanh()


def test_a_network_in_one_graph():
    torch.manual_seed(0)
    agree(
        with_backward(lambda net, x: net(x)), Network().double(), torch.randn(2, 3, 10, 10).double(), library_calls=None
    )


def test_a_backward_that_runs_later_gets_the_values_as_they_were_saved():
    torch.manual_seed(0)
    eager, x = Network().double(), torch.randn(2, 3, 10, 10).double()
    compiled = Network().double()
    compiled.load_state_dict(eager.state_dict())
    lockstep.compile(compiled)
    with programs() as graphs:
        for net, seed in product((eager, compiled), range(3)):
            torch.manual_seed(seed)
            sum(part.square().mean() for part in net(x)).backward()
    assert lockstep.stats(compiled).compiled and len(graphs) > 1
    torch.testing.assert_close(*([weight.grad for weight in net.parameters()] for net in (compiled, eager)))
