"""A program from the cache gives eager's results, and nothing that changes the program finds a stale one."""

import json
import math

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import lockstep
from lockstep import store
from lockstep.cache import codec, keys
from lockstep.native import jit
from lockstep.program import pipeline

pytestmark = pytest.mark.usefixtures("cache_folder")


@pytest.fixture
def lowerings(monkeypatch):
    """Gains an item whenever a trace is compiled afresh."""
    seen, compile_trace = [], pipeline.compile_trace
    monkeypatch.setattr(pipeline, "compile_trace", lambda *args, **more: seen.append(1) or compile_trace(*args, **more))
    return seen


def check(function, *args):
    compiled = lockstep.compile(function)
    for _ in range(2):
        result = compiled(*args)
    assert lockstep.stats(compiled).compiled and lockstep.stats(compiled).graphs
    torch.testing.assert_close(result, function(*args), equal_nan=True)


def bert():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=64, **sizes)).train()
    ids = torch.randint(64, (4, 12))
    return model, lambda: model(ids, labels=ids.masked_fill(ids % 3 > 0, -100)).loss


def convolutions():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)), torch.randn(2, 3, 8, 8)
    return model, lambda: model(x).square().mean()


def train(make, wrap, lr=1e-3, eager_steps=0):
    torch.manual_seed(0)
    model, loss_of = make()
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def step():
        loss = loss_of()
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        return loss.item()

    wrapped = wrap(step)
    losses = [step() for _ in range(eager_steps)] + [wrapped() for _ in range(6)]
    assert wrapped is step or (lockstep.stats(wrapped).compiled and lockstep.stats(wrapped).kernels)
    return losses


@pytest.mark.parametrize("make", [bert, convolutions])
def test_a_restart_lowers_nothing_even_at_another_step_and_rate(lowerings, make):
    cold = train(make, lockstep.compile)
    assert len(lowerings) == 1
    assert train(make, lockstep.compile) == cold
    resumed = {"lr": 3e-3, "eager_steps": 3}
    assert train(make, lockstep.compile, **resumed) == pytest.approx(train(make, lambda step: step, **resumed), 1e-4)
    assert len(lowerings) == 1


def test_sizes_stay_symbolic(lowerings):
    def function(x):
        return (x.softmax(-1) * torch.arange(x.shape[1])).sum(0) / x.shape[0]

    for _ in range(2):
        compiled = lockstep.compile(function, dynamic=True)
        for shape in [(3, 5), (3, 5), (7, 9), (4, 33)]:
            x = torch.randn(shape)
            torch.testing.assert_close(compiled(x), function(x))
        assert lockstep.stats(compiled).compiled
    assert len(lowerings) == 1


def scaled(factor):
    return lambda x: 1 / (x * factor)


def applied(name):
    return lambda x: getattr(torch, name)(x)


def branch(x):
    positive = bool(x.sum() > 0)
    return x + 1, positive


X = torch.arange(1.0, 10.0).reshape(3, 3)
NEIGHBOURS = {
    "a constant": [(scaled(c), X) for c in (2.0, 3.0, 0.0, -0.0, math.nan)],
    "a constant's type": [(scaled(c), X.int()) for c in (1, 1.0, True)],
    "the function": [(applied(name), X) for name in ("sin", "cos")],
    "dtype, shape and strides": [(scaled(2), x) for x in (X, X.double(), X[:2], X.T)],
    "a literal tensor": [(lambda x, row: x * torch.tensor(row), X, row) for row in ((1, 2, 3), (1, 2, 4))],
    "a number that is compiled in": [(lambda x, slope: functional.leaky_relu(-x, slope), X, s) for s in (0.1, 0.2)],
    "which argument is used": [(lambda *xs, i=i: xs[0] - xs[1] * xs[i], X, X + 1) for i in (0, 1)],
    "a branch's outcome": [(branch, X), (branch, -X)],
}


@pytest.mark.parametrize("change", NEIGHBOURS)
def test_traces_that_differ_in_one_thing_each_get_their_own_result(change):
    for _ in range(2):
        for function, *args in NEIGHBOURS[change]:
            check(function, *args)
    assert any(entry.kind == store.PROGRAM for entry in store.entries())


def test_settings_versions_and_the_cpu_are_in_the_key(lowerings, monkeypatch):
    def run():
        check(lambda x, n: functional.scaled_dot_product_attention(x, x, x) + n / 3, X[None, None], X.long())
        return len(lowerings)

    assert (run(), run()) == (1, 1)
    with sdpa_kernel(SDPBackend.MATH):
        assert run() == 2
    torch.set_default_dtype(torch.float64)
    try:
        assert run() == 3
    finally:
        torch.set_default_dtype(torch.float32)
    host = jit.host()
    changes = [
        (keys, "_SOURCE", "another"),
        (torch.version, "git_version", "another"),
        (keys.llvm, "llvm_version_info", (0, 0, 0)),
        (jit, "host", lambda: jit.Target(host.triple, host.cpu, host.features + ",")),
    ]
    for count, change in enumerate(changes, 4):
        monkeypatch.setattr(*change)
        assert run() == count


def test_another_librarys_operator_is_never_cached():
    for factor in (2, 3):
        with torch.library._scoped_library("cache_test", "DEF") as library:
            library.define("scale(Tensor x) -> Tensor")
            library.impl("scale", lambda x, factor=factor: x * factor, "CPU")
            library.impl("scale", torch.empty_like, "Meta")
            operator = torch.ops.cache_test.scale.default
            check(lambda x, operator=operator: operator(x + 1), X)
    assert not any(entry.kind == store.PROGRAM for entry in store.entries())


DAMAGE = {
    "empty": lambda content, other: b"",
    "truncated": lambda content, other: content[:-5],
    "a flipped bit": lambda content, other: content[:-20] + bytes([content[-20] ^ 1]) + content[-19:],
    "a later format": lambda content, other: content.replace(b"cache 1", b"cache 2", 1),
    "another entry's content": lambda content, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(cache_folder, lowerings, damage):
    functions = [applied("sin"), applied("cos")]
    for function in functions:
        check(function, X)
    paths = sorted(cache_folder.iterdir(), key=lambda path: path.suffix)
    contents = [path.read_bytes() for path in paths]
    for i, path in enumerate(paths):
        path.write_bytes(DAMAGE[damage](contents[i], contents[i - 1]))
    assert not any(store.read(path.suffix[1:], path.stem) for path in paths)
    for function in functions * 2:
        lockstep.reset()
        check(function, X)
    assert len(lowerings) == 4


@pytest.mark.parametrize("rows", [[["builtins.eval"]], ["torch.load", ["torch.dtype", 0]], [["builtins.list", 5]], 3])
def test_an_entry_can_name_nothing_outside_the_ir(rows):
    with pytest.raises(ValueError, match=r"not an encoded graph|not a constant"):
        codec.decode(json.dumps(rows).encode())
