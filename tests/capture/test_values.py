"""Branches on tensors, numbers that change, output, NumPy and random draws."""

import logging
import math
import random
import warnings
from collections.abc import Sized
from typing import Protocol

import numpy as np
import pytest
import torch
from capture.harness import compare, small_model, weights
from torch.nn import functional as F

import lockstep


def test_each_outcome_of_a_branch_gets_a_variant(backend):
    def scenario(jit):
        total, log = torch.zeros(2), []

        def f(x):
            total.add_(F.dropout(x))
            log.append("start")
            if x.sum() > 0:
                log.append("positive")
                return total * 2
            return -total

        g = jit(f)
        return [g(torch.full((2,), float(sign))) for sign in (1, 1, -1, -1, 1, -1, 1)], total, log

    jit = compare(scenario, backend=backend)
    assert [stats.compiled for stats in jit.history] == [False, True, False, True, True, True, True]


def test_logging_and_skipping_a_bad_loss_keep_the_step_whole(backend, capsys, caplog):
    logger = logging.getLogger("training")

    def scenario(jit):
        model, history = small_model(), {"losses": [], "best": math.inf, "steps": 0}
        optimizer = torch.optim.Adam(model.parameters())

        def step(x):
            loss = model(x).square().mean() * x.mean()
            value = loss.item()
            history["steps"] += 1
            if not math.isfinite(value):
                logger.warning("step %d: skipped", history["steps"])
                return
            history["losses"].append(value)
            history["best"] = min(history["best"], value)
            print(f"step {history['steps']}: {value:.3f} {loss:.2f}", round(value * 10, 1))
            logger.info("loss %.3f", loss)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        g = jit(step)
        caplog.clear()
        for scale in (1, 1, 1, math.inf, 1, math.nan, 1, 1):
            g(torch.rand(3, 4) * scale)
        records = [
            (each.getMessage(), each.lineno, each.funcName) for each in caplog.records if each.name == "training"
        ]
        return history, weights(model), capsys.readouterr().out, records

    with caplog.at_level(logging.INFO, "training"):
        assert compare(scenario, backend=backend).last.compilations == 2


def test_printing_a_tensor(capsys):
    def f(x, w):
        y = x * w
        print(y, x, w, f"{x}")
        x.add_(1)

    def scenario(jit):
        g, x, w = jit(f), torch.zeros(2), torch.nn.Parameter(torch.ones(2))
        for _ in range(4):
            g(x, w)
        return capsys.readouterr().out

    compare(scenario)


def test_warnings_name_the_users_line_on_every_call():
    def f(x):
        warnings.warn("careful", RuntimeWarning, stacklevel=1)
        return x + 1

    def scenario(jit):
        g = jit(f)
        with warnings.catch_warnings(record=True, action="always") as caught:
            results = [g(torch.ones(1)) for _ in range(3)]
        return results, [(str(each.message), each.filename, each.lineno) for each in caught]

    compare(scenario)


@pytest.mark.parametrize("pick", [min, max])
def test_the_extreme_of_floats_from_tensors_is_no_branch(backend, pick):
    def f(x, limit):
        a, b = x[0].item(), x[1].item()
        return [
            torch.ones(1) * pick(*values) for values in ((a, b), (0.0, a), (0.5, -0.5, b, limit), (pick(a, 1.0), b))
        ]

    def scenario(jit):
        g, values = jit(f), [2.0, -3.0, 0.0, -0.0, torch.nan, torch.inf]
        results = [torch.cat(g(torch.tensor([a, b]), 1.5)) for a in values for b in values]
        return results, [each.nan_to_num().signbit() for each in results]

    assert compare(scenario, backend=backend).last.compilations == 1


def test_item_used_in_tensor_arithmetic(backend):
    def f(x):
        peak = x.abs().max().item()
        return x / max(peak, 1e-3), torch.tensor(peak / 2), torch.full((2,), peak), int(peak), x.tolist()

    def scenario(jit):
        g = jit(f)
        return [g(torch.randn(3) * 5) for _ in range(5)]

    assert compare(scenario, backend=backend).last.compilations == 1


def test_a_size_from_a_tensor_is_speculated_until_it_changes(backend):
    def scenario(jit):
        g = jit(lambda x, n: (x * 2)[: n.max()].sum())
        return [g(torch.arange(12.0), torch.tensor([0, n])) for n in (*range(1, 9), 8, 8)]

    jit = compare(scenario, backend=backend)
    assert (jit.last.compilations, jit.warnings) == (2, [])
    assert "exact value of an integer" in compare(scenario, graphs=2, breaks=1, dynamic=False).warnings[0]


def test_changing_numbers_are_inputs(backend):
    def scenario(jit):
        g = jit(lambda x, step, rate: x * (rate / math.sqrt(step + 1)) + torch.tensor(step) + step % 3)
        return [g(torch.ones(2), step, 0.9**step) for step in range(8)]

    assert compare(scenario, backend=backend).last.compilations == 1


def test_a_setting_that_keeps_changing_becomes_a_break():
    def scenario(jit):
        g = jit(lambda x, slope: F.leaky_relu(x.sin(), slope).cos())
        return [g(torch.randn(3), 0.01 * step) for step in range(1, 12)]

    jit = compare(scenario, graphs=2, breaks=1)
    assert "the value of slope keeps changing" in jit.warnings[0]


def test_zero_and_nan_settings_are_told_apart():
    def scenario(jit):
        g = jit(lambda x, value: F.pad(x, (1, 0), value=value).reciprocal())
        return [g(torch.ones(1), value) for value in (0.0, 0.0, -0.0, math.nan, math.nan)]

    compare(scenario)


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler(backend, fused):
    def scenario(jit):
        model = small_model()
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)

        def step(x):
            loss = (model(x) * x.sum()).mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            return scaler.get_scale()

        g = jit(step)
        return [g(torch.rand(3, 4) * scale) for scale in (1, 1, 1, 1e37, 1, 1e37, 1, 1)], weights(model)

    compare(scenario, backend=backend)


def test_numpy_inputs(backend):
    def f(array, scale, count):
        assert isinstance(array, np.ndarray) and isinstance(scale, np.floating) and not isinstance(count, int)
        x = torch.from_numpy(array) + torch.tensor(array, dtype=torch.float64) + torch.as_tensor(array).float()
        return scale * x * count + np.sqrt(scale), array.shape[0], len(array), scale * 2, torch.tensor(scale)

    def scenario(jit):
        g = jit(f)
        return [g(np.arange(3.0) + k, np.float32(k + 0.5), np.int64(k)) for k in range(4)]

    assert compare(scenario, backend=backend).last.compilations == 1


def test_writing_through_a_numpy_view(backend):
    def scenario(jit):
        array = np.zeros(2)
        g = jit(lambda: torch.from_numpy(array).add_(1).sum())
        return [g() for _ in range(3)], array.tolist()

    compare(scenario, backend=backend)


def test_tensor_constants_are_new_on_every_call(backend):
    def f(x):
        table = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
        table[0] += x
        return table, x.new_tensor([1, 2]) * torch.as_tensor(2.5), torch.Tensor([1, 2]) + torch.LongTensor([3])

    def scenario(jit):
        g = jit(f)
        return [g(torch.randn(2)) for _ in range(4)]

    compare(scenario, backend=backend)


def test_python_and_numpy_draws_stay_fresh(backend):
    def scenario(jit):
        random.seed(1)
        np.random.seed(1)
        own, generator = random.Random(2), np.random.default_rng(3)

        def f(x):
            mix = random.random() + own.uniform(1, 2) + np.random.beta(1, 1) + generator.normal()
            return random.randint(0, 9) + x * mix, mix

        g = jit(f)
        return [g(torch.ones(2)) for _ in range(5)], random.random(), own.random(), np.random.rand(), generator.random()

    jit = compare(scenario, graphs=None, backend=backend)
    assert jit.last.compiled and jit.last.compilations == 1


def test_a_python_draw_does_not_split_the_graph(backend):
    def scenario(jit):
        source, w = random.Random(5), torch.ones(2, requires_grad=True)

        def f(x):
            y = x * w * source.gauss(0, 1) + source.gauss(0, 1) + source.choice([1, 1, 1])
            (y * 2 if source.random() < 0.5 else y).sum().backward()

        g = jit(f)
        for _ in range(30):
            g(torch.ones(2))
        return w.grad, source.getstate()

    assert not compare(scenario, backend=backend).warnings


def test_many_branches_on_draws_become_breaks(small_segments_stay):
    def scenario(jit):
        source = random.Random(5)

        def f(x):
            for _ in range(12):
                x = x.sin() if source.random() < 0.5 else x + 1
            return x

        g = jit(f)
        return [g(torch.ones(2)) for _ in range(20)]

    compare(scenario, graphs=12, breaks=12)


def test_printing_to_an_object_that_the_step_reads():
    class Lines(list):
        def write(self, text):
            self.append(text)

    def scenario(jit):
        lines = Lines()
        g = jit(lambda x: (print("a", 1, file=lines), x * len(lines)))
        return [g(torch.ones(1))[1] for _ in range(2)], list(lines)

    compare(scenario, graphs=None)


def test_results_keep_their_structure_and_identity(backend):
    def f(x, box):
        y = x + 1
        y.note = "kept"
        box["y"] = y
        return x, y, y, x.max(0), x.shape, {"dtype": x.dtype}

    def scenario(jit):
        g, x, box = jit(f), torch.randn(2, 2), {}
        results = [g(x, box) for _ in range(3)]
        last = results[-1]
        return results, last[0] is x, last[1] is last[2] is box["y"], last[1].note, last[3].indices

    compare(scenario, backend=backend)


def test_averaging_a_history_that_grows_becomes_a_break(backend):
    def scenario(jit):
        w, losses = torch.ones(2, requires_grad=True), []

        def step(x):
            loss = (w * x).square().sum()
            loss.backward()
            losses.append(loss.item())
            return sum(losses) / len(losses)

        g = jit(step)
        return [g(torch.randn(2)) for _ in range(12)], w.grad

    assert "len(losses) keeps changing" in compare(scenario, breaks=1, backend=backend).last.breaks[0].reason


def test_a_break_names_the_numpy_function():
    def scenario(jit):
        g = jit(lambda x: x * np.ptp([1.0, 2.0]))
        return [g(torch.ones(2)) for _ in range(3)]

    assert "ptp() is native code" in compare(scenario, breaks=1).last.breaks[0].reason


@pytest.mark.parametrize("rows", ((6,) * 12, (6, 7, 9, 4, 300, 8)))
def test_a_cumulative_average_in_batch_norm(rows, backend):
    def scenario(jit):
        model = torch.nn.Sequential(torch.nn.Linear(3, 4, bias=False), torch.nn.BatchNorm1d(4, momentum=None))
        step = jit(lambda x: model(x).sin().mean().backward())
        for number, size in enumerate(rows):
            step(torch.randn(size, 3) + number)
        return model.state_dict(), model[0].weight.grad

    assert not compare(scenario, backend=backend).warnings


SLICES = {
    "shifted": lambda x: x[:, 1:],
    "cut short": lambda x: x[:, :-2, 1:],
    "a column": lambda x: x[:, -1],
    "a transposed start": lambda x: x[:, :4, 0].t(),
    "one feature": lambda x: x[..., 0],
    "transposed": lambda x: x[:, 1:].transpose(0, 1),
}


@pytest.mark.parametrize("name", SLICES)
def test_one_program_serves_slices_of_any_length(name, backend):
    def scenario(jit):
        weight = torch.randn(1, requires_grad=True)

        @jit
        def step(x):
            (x * weight).reshape(-1).logsumexp(0).backward()
            return x.mul_(2).sum(0), x.stride()

        wholes = [torch.randn(3, length, 4) for length in (*range(5, 18), 700)]
        return [step(SLICES[name](whole)) for whole in wholes], wholes, weight.grad

    jit = compare(scenario, backend=backend)
    assert jit.last.compilations <= 2
    assert not jit.warnings


STEPPED = {
    "every other": lambda x: x[:, ::2, 0],
    "every third": lambda x: x.flatten(1)[:, 1::3],
    "rows": lambda x: x[:, ::2],
    "two dims": lambda x: x[:, ::2, ::3],
    "a step that varies": lambda x: x[:, :: 2 + x.size(1) % 3].transpose(0, 1),
}


@pytest.mark.parametrize("name", STEPPED)
def test_a_few_programs_serve_stepped_slices(name):
    """`reshape` makes a view at some lengths and a copy at others, which the write through it shows."""

    def scenario(jit):
        weight = torch.randn(1, requires_grad=True)

        @jit
        def step(x):
            (x * weight).logsumexp(1).sum().backward()
            return x.reshape(-1).mul_(2).sum(), x.stride()

        wholes = [torch.randn(3, length, 4) for length in (*range(9, 40), 700, 701, 11)]
        return [step(STEPPED[name](whole)) for whole in wholes], wholes, weight.grad

    jit = compare(scenario, backend="fuse")
    assert jit.last.compilations <= 3
    assert not jit.warnings


def test_a_protocol_among_an_abstract_classs_subclasses():
    class Countable(Sized, Protocol):
        def count(self): ...

    class New:
        pass

    step, value = lockstep.compile(lambda x, value: x + isinstance(value, Sized), backend="eager"), New()
    assert [step(torch.ones(()), value).item() for _ in range(3)] == [1, 1, 1] and lockstep.stats(step).compiled


@pytest.mark.parametrize("source", (lambda x: x.size(0), lambda x: x.sum().item()), ids=("size", "item"))
def test_a_sum_of_run_time_floats_is_rounded_as_pythons_is(source):
    """From 3.12 on, `sum` makes up for what each addition loses."""

    def step(x):
        n = source(x)
        lists = [n * 0.1] * 10, [n * 0.1, 1e16, -1e16], [3, n * 1e16, 1, n * -1e16, True, 0.3], [n * 1e308, 1.0, 2.0]
        numbers = sum(lists[0], 0.7), sum([x.size(0), 2, True]), sum(round(each, 3) for each in lists[0])
        return [x.double() * sum(each) for each in lists], numbers

    compiled = lockstep.compile(step, dynamic=True)
    for size in (3, 4, 8, 7):
        torch.testing.assert_close(compiled(torch.ones(size)), step(torch.ones(size)), rtol=0, atol=0)
    assert lockstep.stats(compiled).compiled and lockstep.stats(compiled).compilations == 1
