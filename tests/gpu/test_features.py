"""The CPU's features on CUDA tensors. Each gives eager's results, and is compiled or says why not."""

import pytest
import torch
import transformers
from capture import test_decoding as decoding
from capture.harness import compare
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.gpu


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


def hooked(x, w):
    hidden = x @ w
    hidden.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return hidden.sin()


def packed(x, w):
    with torch.autograd.graph.saved_tensors_hooks(lambda each: each * 2, lambda each: each / 2):
        return (x @ w).sin()


def offloaded(x, w):
    with torch.autograd.graph.save_on_cpu():
        return (x @ w).sin()


def labels_of(x):
    return torch.arange(len(x), device=x.device) % 3


def ignoring(x, w):
    return F.cross_entropy((x @ w).repeat(1, 40), labels_of(x), ignore_index=1)


def padded(x, w):
    tokens = (x @ w)[None, None]
    return F.scaled_dot_product_attention(tokens, tokens, tokens, (labels_of(x) < 2)[None, None, None])[:, :, 0]


def aligned(x, w):
    scores, lengths = (x @ w).log_softmax(-1)[:, None], torch.tensor([2], device=x.device)
    return F.ctc_loss(scores, labels_of(x)[None, 1:3], lengths + 2, lengths)


def recurring_on_the_host(x, w):
    weight = w.cpu()
    return torch.rnn_tanh(x.cpu()[:, None], torch.zeros(1, 1, 8), [weight, weight], False, 1, 0.0, True, False, False)[
        0
    ].cuda()


COMPILED = {
    "a custom Function": lambda x, w: Cube.apply(x @ w),
    "a hook": hooked,
    "a checkpoint": lambda x, w: checkpoint(lambda x: (x @ w).sin(), x, use_reentrant=False),
    "vmap of grad": lambda x, w: torch.vmap(torch.func.grad(lambda row: (row @ w).sin().sum()))(x),
    "a forward derivative": lambda x, w: torch.func.jvp(lambda x: (x @ w).sin(), (x,), (x.cos(),))[1],
    "a recurrent layer on the host": recurring_on_the_host,
    "a second derivative": lambda x, w: torch.autograd.grad((x @ w).sin().sum(), w, create_graph=True)[0],
    "complex arithmetic": lambda x, w: (torch.complex(x @ w, x) * torch.polar(x.abs(), x)).abs(),
    "a bag": lambda x, w: F.embedding_bag(labels_of(x)[:4].view(2, 2), w, mode="sum"),
    "ignored labels": ignoring,
    "padding": padded,
    "a solve": lambda x, w: torch.linalg.solve(w + 4 * torch.eye(8, device=x.device), x.t()),
    "a tensor made in the step": lambda x, w: x @ w * torch.tensor([2.0] * 8, device=x.device),
    "one_hot": lambda x, w: x @ w * F.one_hot(labels_of(x), 8),
    "saved-tensor hooks": packed,
    "offloading": offloaded,
}
EAGER = {
    "a mask": (lambda x, w: (x @ w)[x > 0], "depends on"),
    "a mask on the host": (lambda x, w: x @ w * x.cpu()[x.cpu() > 0].sum(), "depends on"),
    "unique": (lambda x, w: w[labels_of(x).unique()], "depends on"),
    "repeat_interleave": (lambda x, w: (x @ w).repeat_interleave(labels_of(x), 0), "depends on"),
    "ctc_loss": (aligned, "ctc_loss"),
    "an FFT": (lambda x, w: torch.fft.rfft(x @ w).abs(), "complex tensors only on a CPU"),
    "a reentrant checkpoint": (lambda x, w: checkpoint(torch.sin, x @ w, use_reentrant=True), "CheckpointFunction"),
    "dropout in a checkpoint": (
        lambda x, w: checkpoint(lambda x: F.dropout(x @ w).sin(), x, use_reentrant=False),
        "random",
    ),
}


def scenario(forward, later=False, rows=(6, 6, 6, 7, 9)):
    """`later` leaves backward outside the compiled call."""

    def run(jit):
        weight = (torch.randn(8, 8) / 4).cuda().requires_grad_()

        def loss(x):
            return forward(x, weight).square().mean()

        def step(x):
            (value := loss(x)).backward()
            return value.detach(), weight.grad.clone()

        loss, step = (jit(loss), step) if later else (loss, jit(step))
        return [step(torch.randn(count, 8).cuda()) for count in rows]

    return run


@pytest.mark.parametrize("name", COMPILED)
def test_compiled(name, calls):
    assert not compare(scenario(COMPILED[name]), backend="fuse").warnings
    assert calls


@pytest.mark.parametrize("name", ["a custom Function", "a hook", "a checkpoint", "padding"])
def test_compiled_with_backward_later(name, calls):
    assert not compare(scenario(COMPILED[name], later=True, rows=(6,) * 3), backend="fuse").warnings
    assert len({program for program, _ in calls}) >= 2


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize("name", EAGER)
def test_eager_with_a_warning(name, later):
    forward, cause = EAGER[name]
    assert cause in " ".join(compare(scenario(forward, later), backend="fuse", graphs=None).warnings)


def test_saved_tensor_hooks_with_backward_later_warn():
    assert "hook" in " ".join(compare(scenario(packed, later=True), backend="fuse", graphs=None).warnings)


def gradients(make, batch):
    def run(jit):
        model = make().cuda()

        @jit
        def step(x):
            out = model(x)
            return torch.autograd.grad((out[0] if type(out) is tuple else out).sin().mean(), list(model.parameters()))

        return [[grad._values() if grad.is_sparse else grad for grad in step(batch().cuda())] for _ in range(3)]

    return run


def test_sparse_gradients_warn():
    run = gradients(lambda: nn.Embedding(20, 4, sparse=True), lambda: torch.randint(20, (6,)))
    assert "sparse" in " ".join(compare(run, backend="fuse", graphs=None).warnings)


def test_a_recurrent_layer_is_unrolled_without_cudnn(monkeypatch, calls):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    assert not compare(gradients(lambda: nn.RNN(4, 4), lambda: torch.randn(3, 2, 4)), backend="fuse").warnings
    assert calls


def test_a_partial_write_copies_no_buffer(calls):
    def run(jit):
        cache = torch.zeros(2, 4000).cuda()
        step = jit(lambda at, new: cache.index_copy_(1, at, new.sin())[:, :9] * 2)
        return [step(torch.tensor([at, 8]).cuda(), torch.randn(2, 2).cuda()) for at in range(4)], cache

    assert not compare(run, backend="fuse").warnings
    assert calls[-1][0].replay.memory.arena_bytes < 4000


def test_a_decoding_loop_with_a_fixed_cache(calls):
    with torch.device("cuda"):
        jit = compare(
            decoding.scenario_of(decoding.greedy_with_a_fixed_cache, [(3, 6), (3, 6)]), backend="fuse", graphs=None
        )
    assert "decoding loop" in jit.warnings[0] and len(jit.warnings) == 1
    assert len(calls) > 3 and jit.last.compilations <= 4


def test_a_memory_budget(calls):
    def deep(x, w):
        for _ in range(12):
            x = (x @ w).sin()
        return x

    budget = 12 * 64 * 8 * 4
    assert not compare(scenario(deep, rows=(64, 60, 62)), backend="fuse", memory_budget=budget).warnings
    assert 0 < max(program.plan.arena_bytes for program, _ in calls) <= budget


def test_generation(calls):
    def run(jit):
        sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "num_hidden_layers": 1}
        model = jit(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=30, **sizes)).cuda().eval())
        return model.generate(torch.randint(3, 30, (1, 4)).cuda(), min_new_tokens=6, max_new_tokens=6, do_sample=False)

    assert not compare(run, backend="fuse").warnings
    assert len(calls) >= 3
