"""What libraries put around a model's arithmetic: TorchScript functions, caches of shapes, and cuDNN's settings."""

import functools
import warnings

import pytest
import torch
from capture.backward_harness import compare_training, mlp, places, sizes
from capture.harness import compare
from torch import Tensor
from torch.nn import functional

HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this PyTorch has no torch.jit.script")


def script(function):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it is deprecated
        return torch.jit.script(function) if HAS_TORCHSCRIPT else function


def growing(function, count=6):
    def scenario(jit):
        g = jit(function)
        return [g(torch.randn(3 + k, 4)) for k in range(count)]

    return scenario


@script
def gate(x: Tensor, scale: float = 1.0, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    half = x.size(1) // 2
    if mask is not None:
        x = x * mask
    return torch.tanh(x[:, :half]) * functional.dropout(x[:, half:], 0.25), torch.full([1], scale)


@functools.lru_cache
def split_rows(shape, parts):
    return [shape[0] * parts, shape[1] // parts]


@places
@sizes
def test_training_through_helpers(place, varying):
    def build():
        model = mlp()

        def loss_of(x):
            with torch.backends.cudnn.flags(enabled=False):
                y = model(x).repeat(1, 2)
            gated, scale = gate(y.view(split_rows(y.shape, 2)).repeat(1, 2), scale=2)
            return (gated * scale).square().mean()

        return model, loss_of

    jit = compare_training(build, "fuse" if place == "in the step" else "eager", place, varying)
    assert jit.last.compilations <= (1 + varying) * (1 + (place == "after a break"))


@script
def appends(x: Tensor, widths: list[float]):
    widths.append(1.0)
    return x * len(widths) if torch.jit.is_scripting() else -x


@needs_torchscript
def test_a_script_gets_copies_and_knows_that_it_is_one():
    def f(x):
        widths = [2]
        return (
            appends(x, widths),
            appends(x, (1.0, 2.0)),
            widths,
            torch.jit.is_scripting(),
        )

    compare(growing(f))


@script
def compares_a_shape(x: Tensor):
    return x if x.shape[1:] == [4] else -x


@script
def joins_a_shape(x: Tensor):
    return x.view(x.shape[:1] + [2, 2])  # noqa: RUF005


def traced():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.trace(lambda x: x if len(x) == 1 else -x, torch.ones(1, 4))


@needs_torchscript
@pytest.mark.parametrize("helper", (compares_a_shape, joins_a_shape, HAS_TORCHSCRIPT and traced()))
def test_a_script_that_python_would_run_differently_is_a_break(helper):
    assert "TorchScript" in compare(growing(lambda x: helper(x) + 1), breaks=1).warnings[0]


@script
def refuses(x: Tensor):
    assert len(x) < 7
    return x + 1


@needs_torchscript
def test_a_script_raises_its_own_exception():
    def f(x):
        try:
            return refuses(x)
        except torch.jit.Error:
            return None

    assert compare(growing(f), graphs=None).history[3].compiled


@pytest.mark.parametrize("effect", ("count", "print", "draw"))
def test_a_cached_function_has_its_effects_only_on_a_miss(effect, capsys):
    def scenario(jit):
        missed = []

        @functools.cache
        def doubled(size):
            missed.append(size) if effect == "count" else print(size) if effect == "print" else torch.rand(())
            return 2 * size

        g = jit(lambda x: x * doubled(len(x)))
        return [g(torch.ones(size)) for size in (2, 3, 4, 3, 2, 3, 3, 3)], missed, capsys.readouterr().out

    compare(scenario)


def test_a_cache_that_is_out_of_date_still_decides():
    def scenario(jit):
        settings = {"factor": 2}
        scaled = functools.cache(lambda size: size * settings["factor"])
        g = jit(lambda x: x * scaled(len(x)))
        results = [g(torch.ones(size)) for size in (2, 3, 3, 3)]
        settings["factor"] = 5
        return results + [g(torch.ones(3)) for _ in range(4)]

    compare(scenario)


def test_cudnn_settings_last_beyond_the_call():
    def scenario(jit):
        def f(x):
            torch.backends.cudnn.benchmark = True
            return x + torch.backends.cudnn.benchmark

        g, results = jit(f), []
        for _ in range(4):
            with torch.backends.cudnn.flags(benchmark=False):
                results += g(torch.ones(2)), torch.backends.cudnn.benchmark
        return results

    compare(scenario)


@pytest.mark.parametrize("most", (1, None))
def test_a_cached_function_is_not_run_for_sizes_that_it_has_dropped(most):
    def scenario(jit):
        projection = functools.lru_cache(most)(lambda size: torch.randn(size))
        f = jit(lambda x: x * projection(len(x)))
        results = [f(torch.ones(size)) for size in (5, 5, 5, 7, 4, 6)]
        projection.cache_clear()
        return results, [f(torch.ones(size)) for size in (3, 8, 8, 8)], projection.cache_info().misses

    assert compare(scenario, graphs=None).history[2].compiled


@script
def scaled_by_a_power(x: Tensor, bits: int):
    return x * 2**bits


@needs_torchscript
def test_a_script_makes_a_float_where_python_makes_an_integer():
    compare(growing(lambda x: scaled_by_a_power(x.to(torch.uint8), 3) + 1), breaks=1, graphs=2)


def activation(x):
    return x.relu()


@script
def activated(x: Tensor):
    return activation(x)


@needs_torchscript
def test_a_script_keeps_the_helper_that_it_was_compiled_with(monkeypatch):
    def other(x):
        return x.tanh()

    compare(growing(lambda x: activated(x) + 1))
    monkeypatch.setitem(globals(), "activation", other)
    compare(growing(lambda x: activated(x) + 1), breaks=1)
