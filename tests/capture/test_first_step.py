"""The recording of a first training step serves the later ones."""

import copy
import inspect
import textwrap
import types
import warnings

import pytest
import torch
from capture.harness import compare, small_model, weights
from capture.test_optimizers import OPTIMIZERS, train
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

import lockstep
from lockstep import torch_private


def compiled_calls(jit):
    return [stats.compiled for stats in jit.history]


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_the_second_call_is_compiled(kind):
    jit = compare(train(lambda parameters: kind(parameters, lr=0.01), steps=3))
    assert compiled_calls(jit) == [False, True, True]


def test_with_groups_and_a_scheduler(backend):
    def make(parameters):
        return optim.AdamW([{"params": parameters[:1], "lr": 0.1}, {"params": parameters[1:], "amsgrad": True}])

    jit = compare(train(make, lambda o: schedulers.ExponentialLR(o, 0.9), steps=4), backend=backend)
    assert compiled_calls(jit) == [False, True, True, True]


@pytest.mark.parametrize("form", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("extra", [{}, {"nesterov": True, "weight_decay": 0.1}, {"dampening": 0.5}], ids=str)
def test_the_first_momentum_buffer_has_eagers_bits(form, extra):
    def run(jit):
        p = nn.Parameter(torch.tensor([0.0, -0.0, 1.0, 2.0, 3.0]))
        optimizer = optim.SGD([p], 0.1, momentum=0.9, **form, **extra)
        step, buffers = jit(optimizer.step), []
        for _ in range(4):
            p.grad = torch.tensor([0.0, -0.0, 1e-42, torch.inf, 0.3])
            step()
            buffers.append(optimizer.state[p]["momentum_buffer"].view(torch.int32).tolist())
        return buffers

    jit = compare(run)
    assert compiled_calls(jit)[1] is not ("dampening" in extra or "fused" in form)


def test_two_optimizers(backend):
    def scenario(jit):
        models = small_model(), small_model()
        optimizers = optim.Adam(models[0].parameters()), optim.SGD(models[1].parameters(), 0.1, momentum=0.5)

        def step(x):
            for model, optimizer in zip(models, optimizers, strict=True):
                model.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()

        g = jit(step)
        for _ in range(3):
            g(torch.randn(3, 4))
        return [weights(model) for model in models], [optimizer.state_dict() for optimizer in optimizers]

    assert compiled_calls(compare(scenario, backend=backend)) == [False, True, True]


@pytest.mark.parametrize("made_inside", [False, True])
def test_a_new_optimizer_for_each_call(backend, made_inside):
    def scenario(jit):
        model = small_model()

        def step(x, optimizer):
            optimizer = optimizer or optim.Adam(model.parameters())
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            return list(optimizer.state.values())

        g = jit(step)
        return [g(torch.randn(3, 4), None if made_inside else optim.Adam(model.parameters())) for _ in range(5)]

    compare(scenario, backend=backend)


@pytest.mark.parametrize(
    "look",
    [
        lambda state, p: len(state),
        lambda state, p: bool(state),
        lambda state, p: p in state,
        lambda state, p: len(list(state)),
        lambda state, p: len(state[p]),
        lambda state, p: state.clear(),
    ],
)
def test_a_step_that_looks_at_the_state_first(backend, look):
    def scenario(jit):
        model = small_model()
        optimizer = optim.Adam(model.parameters())

        def step(x):
            before = look(optimizer.state, model[0].weight)
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            return before, len(optimizer.state)

        g, results = jit(step), []
        for number in range(9):
            if number in (1, 5):
                optimizer.state.clear()
            results.append(g(torch.randn(3, 4)))
        return results, weights(model), optimizer.state_dict()

    compare(scenario, backend=backend)


def test_a_failed_first_step_leaves_eagers_state():
    def run(jit):
        parameters = [nn.Parameter(torch.ones(2)) for _ in range(2)]
        optimizer = optim.Adam(parameters, lr=torch.tensor(0.1))
        optimizer.param_groups[0]["foreach"] = True
        for p in parameters:
            p.grad = torch.ones(2)
        step = jit(optimizer.step)
        with pytest.raises(RuntimeError, match="lr as a Tensor"):
            step()
        left = copy.deepcopy(optimizer.state_dict()["state"])
        optimizer.param_groups[0]["foreach"] = False
        for _ in range(3):
            step()
        return left, parameters

    compare(run)


@pytest.mark.parametrize("mistake", ["order", "overridden"])
def test_the_scheduler_still_warns(mistake):
    def make(jit, wrong):
        optimizer = optim.SGD([nn.Parameter(torch.ones(2))], 0.1)
        scheduler = schedulers.ExponentialLR(optimizer, 0.9)
        if not (wrong and mistake == "order"):
            optimizer.step()
        if wrong and mistake == "overridden":
            optimizer.step = lambda: None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            jit(scheduler)
        return [str(each.message) for each in caught], scheduler.get_last_lr()

    def scenario(jit):
        g = jit(lambda scheduler: scheduler.step())
        results = [make(g, wrong) for wrong in (False, False, True, True, False)]
        assert [len(messages) for messages, _ in results] == [0, 0, 1, 1, 0]
        return results

    compare(scenario, graphs=0)


CLEARING = {
    "optimizer": lambda model, optimizer: optimizer.zero_grad(),
    "module": lambda model, optimizer: model.zero_grad(),
    "by hand": lambda model, optimizer: [setattr(p, "grad", None) for p in model.parameters()],
}


@pytest.mark.parametrize("way", CLEARING)
def test_whatever_gradients_were_there_are_cleared(backend, way):
    def scenario(jit):
        model = small_model()
        model.unused = nn.Parameter(torch.ones(3))
        optimizer = optim.SGD(model.parameters(), 0.1)

        def step(x):
            CLEARING[way](model, optimizer)
            model(x).square().mean().backward()
            optimizer.step()

        g, results = jit(step), []
        for number in range(4):
            model.unused.grad = [None, torch.ones(3), torch.ones(3).to_sparse(), None][number]
            held = model[0].weight.grad
            g(torch.randn(3, 4))
            results.append(copy.deepcopy([held, [p.grad for p in model.parameters()]]))
        return results, weights(model)

    assert compiled_calls(compare(scenario, backend=backend)) == [False, True, True, True]


def test_gradients_that_are_zeroed_or_read_first_are_kept(backend):
    def scenario(jit):
        model = small_model()

        def step(x):
            before = model[0].weight.grad
            model[0].zero_grad()
            model[3].zero_grad(set_to_none=False)
            model(x).square().mean().backward()
            return before

        g, results = jit(step), []
        for _ in range(4):
            held = model[3].weight.grad
            results.append(copy.deepcopy([g(torch.randn(3, 4)), held, held is model[3].weight.grad]))
        return results

    compare(scenario, backend=backend)


def test_an_error_before_the_gradients_are_cleared_leaves_them(backend):
    p = nn.Parameter(torch.ones(3))

    @lockstep.compile(backend=backend)
    def step(index):
        loss = p[index].sum()
        p.grad = None
        loss.backward()

    for _ in range(2):
        step(torch.tensor([1]))
    assert lockstep.stats(step).compiled
    held = p.grad
    with pytest.raises(IndexError):
        step(torch.tensor([7]))
    assert p.grad is held
    assert held.tolist() == [0, 1, 0]


def test_a_scheduler_that_fails_the_start_up_check_is_recorded_twice(monkeypatch):
    monkeypatch.setattr(torch_private, "only_counts_and_updates", lambda step: False)
    jit = compare(train(optim.AdamW, lambda o: schedulers.ExponentialLR(o, 0.9), steps=4))
    assert compiled_calls(jit) == [False, False, True, True]


def test_the_start_up_check_notices_a_scheduler_step_that_does_something_else():
    step = schedulers.LRScheduler.step
    code = step.__code__
    twos = {}
    exec(textwrap.dedent(inspect.getsource(step)).replace("count += 1", "count += 2"), step.__globals__, twos)
    by_twos = twos["step"].__code__
    assert by_twos.co_names == code.co_names
    other_update = code.replace(co_names=(*code.co_names[:-1], "update"))
    assert torch_private.only_counts_and_updates(step)
    for changed in (by_twos, other_update):
        assert not torch_private.only_counts_and_updates(types.FunctionType(changed, step.__globals__, None, (None,)))


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("epoch", [None, 3])
def test_a_first_scheduler_step_that_is_given_an_epoch(epoch):
    def scenario(jit):
        optimizer = optim.SGD([nn.Parameter(torch.ones(2))], 0.1)
        scheduler = schedulers.ExponentialLR(optimizer, 0.9)
        optimizer.step()
        step = jit(lambda: scheduler.step(epoch=epoch))
        return [(step(), copy.deepcopy(scheduler.state_dict())) for _ in range(4)]

    assert compiled_calls(compare(scenario, graphs=0))[1] is (epoch is None)
