"""Other people's backends behind Lockstep's capture."""

import importlib.util
import shutil
import sys

import pytest
import torch
from capture.harness import compare, small_model, weights
from torch.nn import functional as F

import lockstep

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("error::lockstep.EagerWarning")


class Watcher:
    """A backend that runs each graph as it is given."""

    def __init__(self):
        self.graphs, self.examples, self.runs = [], [], 0

    def __call__(self, module, examples):
        self.graphs.append(module)
        self.examples.append(examples)

        def run(*inputs):
            self.runs += 1
            before = [tensor.clone() for tensor in inputs]
            results = module(*inputs)
            torch.testing.assert_close(list(inputs), before, rtol=0, atol=0, equal_nan=True)
            return results

        return run

    @property
    def targets(self):
        return {node.target for module in self.graphs for node in module.graph.nodes}


def training(make_optimizer, make_model=small_model, shape=(6, 4)):
    def scenario(jit):
        model = make_model()
        optimizer = make_optimizer(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

        @jit
        def step(x):
            loss = model(x).square().mean()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            return loss.detach()

        return [step(torch.randn(shape)) for _ in range(6)], weights(model), list(model.buffers())

    return scenario


def convolutions():
    layers = torch.nn.Conv2d(2, 3, 3, bias=False), torch.nn.BatchNorm2d(3), torch.nn.ReLU(True), torch.nn.MaxPool2d(2)
    return torch.nn.Sequential(*layers).to(memory_format=torch.channels_last)


def attention():
    return torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)


TRAININGS = {
    "adamw": training(torch.optim.AdamW),
    "fused": training(lambda each: torch.optim.AdamW(each, fused=True)),
    "foreach": training(lambda each: torch.optim.RMSprop(each, foreach=True)),
    "convolutions": training(lambda each: torch.optim.SGD(each, 0.1, 0.9), convolutions, (4, 2, 6, 6)),
    "attention": training(lambda each: torch.optim.SGD(each, 0.1), attention, (3, 5, 8)),
}


@pytest.mark.parametrize("name", TRAININGS)
def test_a_callable_is_given_one_graph_for_a_whole_step_whatever_the_learning_rate(name):
    backend = Watcher()
    compare(TRAININGS[name], backend=backend)
    assert len(backend.graphs) == 1 and backend.runs >= 4
    assert isinstance(backend.graphs[0], torch.fx.GraphModule)
    assert aten.as_strided.default not in backend.targets


VIEWS = {
    "slices": lambda x: x[1:3, ::2] * x[0, :3] + x[2, 1],
    "permuted": lambda x: x.view(2, 2, 6).permute(2, 0, 1).softmax(0)[:, None].expand(6, 3, 2, 2) + 1,
    "overlapping": lambda x: x.unfold(1, 3, 1).sum(-1) + x.diagonal()[:, None],
    "written": lambda x: (x[1].mul_(2), x[:, 2].copy_(x[:, 0]), x.t()[3:].clamp_(min=0)),
    "split": lambda x: [part.sum() for part in x.sort(1).values.chunk(3, 1)],
    "empty": lambda x: torch.cat([x[:0] + 1, x]),
    "unread draw": lambda x: (torch.rand(3), x + torch.rand_like(x.t()).t())[1],
    "constant": lambda x: x[torch.tensor([2, 0])].long() * 3,
    "gaps": lambda x: x.flatten()[5:20].view(3, 5) + 1,
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_and_writes_reach_a_backend_intact(name):
    def scenario(jit):
        f, inputs = jit(VIEWS[name]), [torch.randn(5, 6)[1:] for _ in range(3)]
        return [f(x) for x in inputs], inputs

    compare(scenario, backend=Watcher())


def test_numbers_that_change_are_inputs():
    def f(x, n):
        y = x.clamp(min=-n, max=1.5).masked_fill(x > n, n) + torch.rsub(x, n, alpha=2).sub(x, alpha=n)
        return y.lerp_(x, n), x.long() * n, x.sum() * n, x.bfloat16().mul_(n), torch.empty(2).fill_(n)

    backend = Watcher()
    compare(lambda jit: [*map(jit(f), torch.randn(4, 5), (0.1, 0.2, 0.3, 0.4))], backend=backend)
    assert len(backend.graphs) == 1


def test_a_module_gives_a_forward_and_a_backward_graph():
    def scenario(jit):
        model = jit(small_model())
        for _ in range(3):
            model(torch.randn(6, 4)).sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    backend = Watcher()
    compare(scenario, backend=backend)
    assert (len(backend.graphs), backend.runs) == (2, 4)
    assert {(6, 4), (8, 4)} <= {tuple(example.shape) for example in backend.examples[0]}


def test_a_branch_that_goes_the_other_way_and_an_error_change_nothing():
    def scenario(jit):
        total = torch.zeros(3)

        @jit
        def f(x, index):
            total.add_(F.dropout(x, 0.5))
            return x[index] if x.sum() > 0 else -x[index]

        seen = [f(torch.full((3,), sign), torch.tensor([1])) for sign in (1.0, 1.0, -1.0, 1.0, -1.0)]
        with pytest.raises(IndexError):
            f(torch.ones(3), torch.tensor([7]))
        return seen, f(torch.ones(3), torch.tensor([0])), total

    compare(scenario, backend=Watcher())


def test_results_survive_a_backend_that_reuses_its_memory():
    def reusing(module, examples):
        kept = module(*examples)
        return lambda *inputs: [old.copy_(new) for old, new in zip(kept, module(*inputs), strict=True)]

    compare(lambda jit: [*map(jit(torch.sin), torch.randn(4, 3))], backend=reusing)


@pytest.mark.parametrize("dynamic", [None, True])
def test_each_shape_is_a_graph_of_its_own(dynamic):
    backend = Watcher()
    compare(lambda jit: [*map(jit(torch.sin), map(torch.randn, (3, 3, 5, 5, 3)))], backend=backend, dynamic=dynamic)
    assert len(backend.graphs) == 2


def test_a_backend_that_fails_is_named_and_the_step_runs_eagerly():
    def broken(module, examples):
        raise KeyError("no such kernel")

    f, x = lockstep.compile(torch.sin, backend=broken), torch.randn(3)
    f(x)
    with pytest.warns(lockstep.EagerWarning, match="the backend broken raised KeyError: 'no such kernel'"):
        torch.testing.assert_close(f(x), x.sin())
    assert not lockstep.stats(f).compiled


def test_only_the_line_with_an_operator_that_the_backend_names_runs_eagerly():
    def no_cosines(module, examples):
        if any(node.target is aten.cos.default for node in module.graph.nodes):
            raise NotImplementedError("aten::cos has no kernel")
        return module

    def f(x):
        y = x.sin()
        y = y.cos()
        return y * 2

    compare(lambda jit: [*map(jit(f), torch.randn(5, 3))], backend=no_cosines, graphs=2, breaks=1)


def test_changing_a_modules_backend_needs_no_reset():
    model, x, first, second = torch.nn.Linear(3, 2), torch.randn(4, 3), Watcher(), Watcher()
    want = model(x)
    for backend in (first, "fuse", second):
        lockstep.compile(model, backend=backend)
        for _ in range(3):
            torch.testing.assert_close(model(x), want)
        assert lockstep.stats(model).compiled and bool(lockstep.stats(model).kernels) is (backend == "fuse")
    assert first.runs == second.runs == 2


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_inductor_trains_with_eagers_dropout_masks():
    from torch._inductor import metrics

    before = metrics.generated_kernel_count
    with torch._inductor.config.patch(fx_graph_cache=False):
        compare(TRAININGS["attention"], backend="inductor")
    assert metrics.generated_kernel_count > before


def inference(device):
    def scenario(jit):
        model = jit(attention().eval().to(device))
        with torch.no_grad():
            return [model(torch.randn(3, 5, 8).to(device)) for _ in range(4)]

    return scenario


def test_openvino_runs_inference():
    from openvino.frontend.pytorch.torchdynamo import execute

    before = len(execute.compiled_cache)
    torch.backends.mha.set_fastpath_enabled(False)  # which is one opaque call
    try:
        compare(inference("cpu"), backend="openvino")
    finally:
        torch.backends.mha.set_fastpath_enabled(True)
    parts = [part for module in execute.partitioned_modules.values() for part in module.children()]
    assert len(execute.compiled_cache) > before and not any(part.perm_fallback for part in parts)


def test_a_backend_for_inference_refuses_to_train_before_anything_has_changed():
    model = small_model()
    step = lockstep.compile(lambda x: model(x).sum().backward(), backend="openvino")
    with pytest.raises(RuntimeError, match=r"'openvino' only does inference.*torch\.no_grad\(\)"):
        step(torch.randn(6, 4))
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "module", "package"), [("tensorrt", "torch_tensorrt", "torch-tensorrt"), ("openvino",) * 3]
)
def test_a_missing_backend_names_its_package(name, module, package, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"pip install {package}$"):
        lockstep.compile(abs, backend=name)


@pytest.mark.skipif(
    not torch.cuda.is_available() or not importlib.util.find_spec("torch_tensorrt"), reason="needs TensorRT and a GPU"
)
def test_tensorrt_runs_inference(caplog):
    model, x = small_model().eval().cuda(), torch.randn(6, 4, device="cuda")
    with torch.no_grad():
        want = model(x)
        lockstep.compile(model, backend="tensorrt")
        for _ in range(3):
            torch.testing.assert_close(model(x), want, rtol=1e-3, atol=1e-3)  # it uses TF32
    assert lockstep.stats(model).compiled and "conversion failed" not in caplog.text
