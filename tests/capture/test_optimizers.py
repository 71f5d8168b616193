"""Every optimizer and scheduler in `torch.optim`, inside a compiled step."""

import copy
import inspect
import math

import pytest
import torch
from capture.harness import compare, small_model, weights
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

import lockstep

OPTIMIZERS = [
    kind
    for kind in vars(optim).values()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer)
    if kind not in (optim.Optimizer, optim.LBFGS, optim.SparseAdam)
]
EXTRAS = {"momentum": 0.9, "weight_decay": 0.01, "amsgrad": True, "centered": True, "maximize": True}
FORMS = [
    pytest.param(kind, form, id=f"{kind.__name__}-{form}")
    for kind in OPTIMIZERS
    for form in ("plain", "extras", "foreach", "fused", "capturable")
    if form in ("plain", "extras", *inspect.signature(kind).parameters)
]


def train(make_optimizer, make_scheduler=None, steps=6, between=None):
    def scenario(jit):
        model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Tanh(), nn.Linear(8, 2, bias=False))
        optimizer = make_optimizer(list(model.parameters()))
        scheduler = make_scheduler and make_scheduler(optimizer)

        def step(x):
            optimizer.zero_grad()
            loss = (model(x) - 1).square().mean()
            loss.backward()
            optimizer.step()
            if isinstance(scheduler, schedulers.ReduceLROnPlateau):
                scheduler.step(loss.item())
            elif scheduler:
                scheduler.step()
            return loss.detach(), optimizer.param_groups[0]["lr"]

        g, results = jit(step), []
        for number in range(steps):
            results.append(copy.deepcopy(g(torch.randn(3, 4))))
            if between:
                between(number, model, optimizer)
        return results, weights(model), optimizer.state_dict()

    return scenario


@pytest.fixture
def capturable_on_cpu(monkeypatch):
    """The capturable forms are plain tensor code, which torch only refuses to run on the CPU."""
    for kind in OPTIMIZERS:
        module = inspect.getmodule(kind)
        monkeypatch.setattr(module, "_get_capturable_supported_devices", lambda **_: ["cpu"], raising=False)


@pytest.mark.parametrize(("kind", "form"), FORMS)
def test_optimizer(kind, form, capturable_on_cpu):
    accepted = inspect.signature(kind).parameters
    options = {name: EXTRAS[name] for name in EXTRAS if name in accepted} if form == "extras" else {}
    options |= {form: True} if form in accepted else {}
    jit = compare(train(lambda parameters: kind(parameters, lr=0.01, **options), steps=8))
    branches_on_step = kind is optim.RAdam and form != "capturable"
    assert jit.last.compilations == 1 + branches_on_step


@pytest.mark.parametrize("kind", [each for each in OPTIMIZERS if each is not getattr(optim, "Muon", None)])
def test_optimizer_in_generated_kernels(kind):
    compare(train(lambda parameters: kind(parameters, lr=0.01), steps=4), backend="fuse")


def test_lbfgs_calls_its_closure_many_times():
    def scenario(jit):
        w = torch.randn(3, requires_grad=True)
        optimizer = optim.LBFGS([w], max_iter=3, history_size=2)

        def closure():
            optimizer.zero_grad()
            loss = (w - 1).pow(4).sum()
            loss.backward()
            return loss

        g = jit(lambda: optimizer.step(closure))
        return [g().detach() for _ in range(5)], w

    jit = compare(scenario, graphs=None)
    assert jit.last.compilations or jit.warnings


SCHEDULERS = {
    "LambdaLR": lambda o: schedulers.LambdaLR(o, lambda step: min(1.0, (step + 1) / 5) * 0.99**step),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda step: 0.9),
    "StepLR": lambda o: schedulers.StepLR(o, 3),
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [4, 7]),
    "ConstantLR": schedulers.ConstantLR,
    "LinearLR": schedulers.LinearLR,
    "ExponentialLR": lambda o: schedulers.ExponentialLR(o, 0.9),
    "SequentialLR": lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o), schedulers.StepLR(o, 99)], [4]),
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 30),
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler([schedulers.LinearLR(o), schedulers.StepLR(o, 99)]),
    "ReduceLROnPlateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=99, threshold=0.9),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 3),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 4),
    "OneCycleLR": lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=30),
    "PolynomialLR": lambda o: schedulers.PolynomialLR(o, 30, 2),
    "SWALR": lambda o: optim.swa_utils.SWALR(o, 0.05, 20),
}


def test_every_scheduler_is_listed():
    assert set(schedulers.__all__) - {"LRScheduler"} <= set(SCHEDULERS)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_scheduler(name):
    jit = compare(train(lambda parameters: optim.SGD(parameters, 0.1, momentum=0.9), SCHEDULERS[name], steps=16))
    assert sum(not stats.compiled for stats in jit.history) <= 5


def test_a_scheduler_does_not_recompile_a_fused_optimizer(backend):
    scenario = train(lambda parameters: optim.AdamW(parameters, fused=True), SCHEDULERS["ExponentialLR"])
    assert compare(scenario, backend=backend).last.compilations == 1


def test_parameter_groups_and_a_tensor_learning_rate(backend):
    def make(parameters):
        return optim.AdamW([{"params": parameters[:1], "lr": torch.tensor(0.1)}, {"params": parameters[1:]}])

    compare(train(make, lambda o: schedulers.ExponentialLR(o, 0.9)), backend=backend)


def test_changes_between_steps(backend):
    saved = {}

    def between(number, model, optimizer):
        if number == 2:
            saved["state"] = copy.deepcopy(optimizer.state_dict())
        elif number == 4:
            optimizer.load_state_dict(saved["state"])
        elif number == 5:
            optimizer.param_groups[0]["lr"] = 0.5
        elif number == 6:
            model[0].weight.requires_grad_(False)

    jit = compare(train(optim.Adam, steps=10, between=between), backend=backend)
    assert [stats.compiled for stats in jit.history] == [False] + [True] * 6 + [False] * 2 + [True]


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradient_accumulation(backend, set_to_none):
    def scenario(jit):
        model, seen = small_model(), [0]
        optimizer = optim.AdamW(model.parameters())

        def step(x):
            model(x).square().mean().div(3).backward()
            seen[0] += 1
            if seen[0] % 3 == 0:
                optimizer.step()
                optimizer.zero_grad(set_to_none)

        g = jit(step)
        for _ in range(14):
            g(torch.randn(3, 4))
        return weights(model), [parameter.grad for parameter in model.parameters()]

    jit = compare(scenario, backend=backend)
    assert all(stats.compiled for stats in jit.history[6:])


def test_closure(backend):
    def scenario(jit):
        model = small_model()
        optimizer = optim.Adam(model.parameters())

        def step(x):
            def closure():
                optimizer.zero_grad()
                loss = model(x).square().mean()
                loss.backward()
                return loss

            return optimizer.step(closure)

        g = jit(step)
        return [g(torch.randn(3, 4)).detach() for _ in range(4)], weights(model)

    compare(scenario, backend=backend)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduler_first", [False, True])
def test_the_step_method_alone_with_gradients_missing(backend, scheduler_first):
    def run(compile_step):
        torch.manual_seed(0)
        parameters = [nn.Parameter(torch.randn(3)) for _ in range(2)]
        optimizer = optim.Adam(parameters)
        scheduler = schedulers.ExponentialLR(optimizer, 0.9) if scheduler_first else None
        optimizer.step = step = compile_step(optimizer.step)
        scheduler = scheduler or schedulers.ExponentialLR(optimizer, 0.9)
        for number in range(8):
            for position, parameter in enumerate(parameters):
                parameter.grad = torch.randn(3) if number >= 3 * position else None
            optimizer.step()
            scheduler.step()
        return parameters, step

    want, _ = run(lambda step: step)
    got, step = run(lambda step: lockstep.compile(step, backend=backend, fullgraph=True))
    torch.testing.assert_close(got, want)
    assert lockstep.stats(step).compiled


class Lion(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01, "betas": (0.9, 0.99)})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            first, second = group["betas"]
            for p in filter(lambda p: p.grad is not None, group["params"]):
                state = self.state[p]
                if not state:
                    state.update(step=0, average=torch.zeros_like(p))
                state["step"] += 1
                direction = state["average"].lerp(p.grad, 1 - first).sign_()
                p.data.add_(direction, alpha=-group["lr"] / math.sqrt(state["step"]))
                state["average"].mul_(second).add_(p.grad.data, alpha=1 - second)


def test_hand_written_optimizer(backend):
    assert compare(train(Lion), backend=backend).last.compilations == 1
