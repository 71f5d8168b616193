import random
from functools import partial
from itertools import product
from math import prod

import pytest
import torch
from operators.against_eager import agree, nodes_of, programs, with_backward
from torch import nn
from torch.nn import functional as F

import lockstep
from lockstep.graph.ir import Op
from lockstep.graph.loops import Matmul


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


def winograd_points(graphs):
    """How many points each product over images or their tiles has, and 1 for a direct convolution."""
    batches = (prod(dim[0] for dim in node.axes()[0]) for node in nodes_of(graphs, Matmul) if node.ranks != (2, 2, 2))
    return sorted(batches)


@pytest.mark.parametrize(
    ("convolve", "shape", "outputs", "points"),
    [
        (partial(F.conv2d, padding=1), (2, 32, 12, 14), 40, [4, 4, 4]),
        (partial(F.conv2d, padding=(0, 2)), (3, 33, 13, 9), 32, [4, 4, 4]),
        (partial(F.conv2d, padding=1), (4, 128, 16, 18), 130, [4, 16, 16]),
        (partial(F.conv2d, padding=(2, 0)), (5, 128, 15, 17), 128, [4, 16, 16]),
        (partial(F.conv_transpose2d, padding=(1, 0)), (2, 32, 11, 14), 32, [4, 4, 4]),
        (partial(F.conv2d, padding=1), (2, 32, 6, 6), 40, [1, 1, 1]),
    ],
)
def test_wide_3_by_3_convolutions_take_fewer_products(convolve, shape, outputs, points):
    torch.manual_seed(0)
    x, weight = torch.randn(shape).relu(), torch.randn(outputs, shape[1], 3, 3) / 16
    with programs() as graphs:
        needs_no_library(with_backward(convolve), x.requires_grad_(), weight.requires_grad_())
    assert winograd_points(graphs) == points


def test_a_nan_reaches_only_the_windows_that_hold_it_and_flat_regions_stay_flat():
    x, weight = torch.full((4, 128, 16, 16), 0.3), torch.randn(128, 128, 3, 3)
    x[0, 5, 6, 9], x[1, :, :7] = torch.nan, 0
    compiled = lockstep.compile(F.conv2d)
    with programs() as graphs:
        result = [compiled(x, weight, None, 1, 1) for _ in range(2)][-1]
    assert lockstep.stats(compiled).compiled and winograd_points(graphs) == [16]
    assert torch.equal(result.isnan(), F.conv2d(x, weight, None, 1, 1).isnan())
    assert not result[1, :, :6].any()
    assert (result[2, :, 2:-2, 2:-2] == result[2, :, 2:3, 2:3]).all()


@pytest.mark.parametrize(("channels", "points"), [(32, [4, 4, 4]), (128, [4, 16, 16])])
def test_tiles_cover_images_of_any_size(channels, points):
    weight = torch.randn(channels, channels, 3, 3, dtype=torch.float64, requires_grad=True)

    def step(x):
        result = F.conv2d(x, weight, padding=1)
        return result.detach(), *torch.autograd.grad(result.square().mean(), (x, weight))

    compiled = lockstep.compile(step)
    for number, (height, width) in enumerate([(20, 18), (19, 21), (19, 21), (2, 3), (3, 2), (8, 6), (5, 7)]):
        x = torch.randn(3, channels, height, width, dtype=torch.float64, requires_grad=True)
        with programs() as graphs:
            torch.testing.assert_close(compiled(x), step(x))
        assert lockstep.stats(compiled).compiled == (number >= 2)
        assert winograd_points(graphs) == (points if number == 2 else [])
