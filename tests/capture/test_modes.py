"""Torch function modes, and settings that a step changes for a while."""

import os

import pytest
import torch
from capture.backward_harness import compare_training, mlp, places, sizes, training
from capture.harness import compare
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode


@pytest.fixture
def default_device():
    torch.set_default_device("cpu")
    yield
    torch.set_default_device(None)


def with_factories():
    model = mlp(0.25)
    return model, lambda x: (model(x + torch.randn(8)) * torch.arange(len(x))[:, None]).square().mean()


@places
@sizes
def test_a_default_device(default_device, place, varying, backend):
    compare_training(with_factories, backend, place, varying)
    assert torch.overrides._get_current_function_mode() is not None


def test_an_item_of_an_outside_tensor_is_set_under_a_default_device(default_device):
    def scenario(jit):
        kept = torch.zeros(3, 2)

        @jit
        def step(x):
            kept[1] = kept[1] + x

        return [step(torch.ones(2)) for _ in range(3)], kept

    assert not compare(scenario).warnings


def test_a_change_of_default_device_is_noticed():
    def scenario(jit):
        make, devices = jit(lambda x: (torch.zeros(3), x + 1)), []
        x = torch.ones(2)
        for device in ("cpu", "meta", "cpu"):
            with torch.device(device):
                devices += [make(x)[0].device for _ in range(3)]
        return devices

    compare(scenario, graphs=None)


@places
def test_a_device_block(place, backend):
    def build():
        model, loss_of = with_factories()

        def on_device(x):
            with torch.device("cpu"):
                return loss_of(x) * (torch.get_default_device().type == "cpu")

        return model, on_device

    compare_training(build, backend, place)
    assert torch.overrides._get_current_function_mode() is None


class Watching(TorchFunctionMode):
    """Lists the calls that it sees, and scales linear layers by a factor that changes."""

    def __init__(self):
        self.seen, self.factor = [], 1.0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append((function.__name__, len(types)))
        result = function(*args, **(kwargs or {}))
        return result * self.factor if function is torch.nn.functional.linear else result


@places
@sizes
def test_a_mode_inside_the_step(place, varying, backend):
    def build():
        model, mode = mlp(0.25), Watching()

        def loss_of(x):
            mode.factor += 0.25
            with mode:
                return (model(x) + x.T.T / x.shape[0]).square().mean()

        return model, loss_of, mode.seen

    compare_training(build, backend, place, varying)


def test_a_mode_around_the_step_sees_only_the_step(backend):
    def scenario(jit):
        model, mode, batches = mlp(), Watching(), torch.randn(4, 5, 8).unbind()
        step = jit(lambda x: model(x).square().mean().backward())
        with mode:
            for x in batches:
                step(x)
        return mode.seen, model[0].weight.grad

    compare(scenario, backend=backend)


def test_a_break_under_a_mode(backend):
    def build():
        model, mode = mlp(), Watching()

        def loss_of(x):
            with mode:
                h = model(x)
                os.getpid()
                return model(h[x[:, 0] < 100]).square().mean()

        return model, loss_of, mode.seen

    assert compare(training(build), backend=backend, graphs=None).last.compiled


@places
@pytest.mark.parametrize("kernel", (SDPBackend.MATH, [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]))
def test_a_choice_of_attention_kernel(kernel, place, backend):
    def build():
        model = mlp()

        def loss_of(x):
            h = model(x).view(1, 1, -1, 8)
            with sdpa_kernel(kernel, set_priority=type(kernel) is list):
                return torch.nn.functional.scaled_dot_product_attention(h, h, h).square().mean()

        return model, loss_of

    compare_training(build, backend, place)
    assert torch.backends.cuda.flash_sdp_enabled()


@places
@sizes
def test_requires_grad_switched_off_and_on(place, varying, backend):
    def build():
        model = mlp()

        def loss_of(x):
            model[0].requires_grad_(False)
            reference = model(x * 2)
            model[0].requires_grad_(True)
            return (model(x) - reference).square().mean()

        return model, loss_of

    compare_training(build, backend, place, varying)
