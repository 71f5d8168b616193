import pytest
import torch
from operators.against_eager import agree, nodes_of, programs
from torch.nn import functional as F

import lockstep
from lockstep.fuse import chunks
from lockstep.fuse.chunks import chunk_counts, in_chunks
from lockstep.graph.loops import Matmul
from lockstep.graph.signature import Binding
from lockstep.graph.sizes import measured
from lockstep.plan.allocator import DeferredAllocator
from lockstep.plan.memory import plan_memory

ROWS, WIDTH, CLASSES = 70, 16, 300


def arguments(share_ignored, classes=CLASSES):
    torch.manual_seed(0)
    labels = torch.randint(0, classes, (ROWS,)).masked_fill(torch.rand(ROWS) < share_ignored, -100)
    floats = torch.randn(2, ROWS // 2, WIDTH), torch.randn(classes, WIDTH), torch.randn(classes)
    return *(tensor.requires_grad_() for tensor in floats), labels


def step_with(head):
    def step(hidden, weight, bias, labels):
        loss, *others = head(hidden, weight, bias, labels)
        loss.backward()
        return [tensor.detach() for tensor in (loss, *others)]

    return step


def loss_of(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels, **options)


def live_products(step, *args, batch=None):
    """Check against eager, and count the products that run on a measured number of rows, or one row of each batch."""
    with programs() as graphs:
        agree(step, *args, library_calls=None)
    return sum(bool(measured(*node.left.shape)) or batch in node.left.shape for node in nodes_of(graphs, Matmul))


SKIPPING = {
    "linear": lambda h, w, b, y: [loss_of(F.linear(h, w, b), y)],
    "no bias": lambda h, w, b, y: [loss_of(h @ w.t().contiguous(), y)],
    "summed and scaled": lambda h, w, b, y: [loss_of(F.linear(h, w) + b, y, reduction="sum") / 7],
    "soft cap": lambda h, w, b, y: [loss_of((F.linear(h, w, b) / 5).tanh() * 5, y)],
    "class weights": lambda h, w, b, y: [loss_of(F.linear(h, w), y, weight=b.detach().abs())],
    "late labels": lambda h, w, b, y: [loss_of(F.linear(h, w, b), y.roll(1))],
    "bias in place": lambda h, w, b, y: [loss_of(F.linear(h, w).add_(b), y)],
    "row temperature": lambda h, w, b, y: [loss_of(F.linear(h, w, b) * h[..., :1].sigmoid(), y)],
}
IN_BACKWARD = {
    "returned logits": lambda h, w, b, y: [loss_of(z := F.linear(h, w, b), y), z],
    "accuracy": lambda h, w, b, y: [loss_of(z := F.linear(h, w, b), y), z.argmax(-1)],
}
KEEPING = {
    "second loss": lambda h, w, b, y: [loss_of(z := F.linear(h, w, b), y) + z.square().mean()],
    "other labels": lambda h, w, b, y: [loss_of(z := F.linear(h, w, b), y) + loss_of(z, y.flip(0))],
    "label smoothing": lambda h, w, b, y: [loss_of(F.linear(h, w, b), y, label_smoothing=0.1)],
}


@pytest.mark.parametrize("name", [*SKIPPING, *IN_BACKWARD, *KEEPING])
def test_rows_are_skipped_only_where_nothing_sees_them(name):
    step = step_with((SKIPPING | IN_BACKWARD | KEEPING)[name])
    assert live_products(step, *arguments(0.8)) == (3 if name in SKIPPING else 2 if name in IN_BACKWARD else 0)


def rms_norm(x, weight):
    return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


class Encoder(torch.nn.Module):
    """Its tokens mix once, and are then on their own through two products."""

    def __init__(self, norm, width=WIDTH):
        super().__init__()
        self.norm, self.scale = norm, torch.nn.Parameter(torch.rand(width) + 0.5)
        self.mix, self.up, self.down = (torch.nn.Linear(width, width) for _ in range(3))
        self.head = torch.nn.Linear(width, CLASSES)

    def forward(self, x):
        x = self.mix(x).cumsum(1) / 8
        return self.norm(x + F.dropout(self.down(F.gelu(self.up(x))), 0.2), self.scale)


NORMS = {"layer": lambda x, weight: F.layer_norm(x, weight.shape, weight, weight * 2), "rms": rms_norm}
HEADS = {
    "labels": lambda net, x, y: loss_of(net.head(net(x)), y),
    "first token": lambda net, x, y: net.head(net(x)[:, 0]).square().mean(),
    "last token": lambda net, x, y: net.head(net(x)[:, -1, :].tanh()).square().mean(),
}


@pytest.mark.parametrize("width", [WIDTH, ROWS])  # square matrices must not be mistaken for their transposes
@pytest.mark.parametrize(
    ("head", "norm"), [("labels", "layer"), ("labels", "rms"), ("first token", "layer"), ("last token", "rms")]
)
def test_skipping_reaches_back_to_where_tokens_last_mix(head, norm, width):
    def step(net, x, labels):
        (loss := HEADS[head](net, x, labels)).backward()
        return loss.detach()

    labels = arguments(0.7)[-1]
    count = live_products(step, Encoder(NORMS[norm], width), torch.randn(5, ROWS // 5, width), labels, batch=5)
    assert count == 9


def test_two_tokens_that_are_read_keep_every_row():
    def step(net, x):
        hidden = net(x)
        (hidden[:, 0] * hidden[:, 5]).sum().backward()

    assert live_products(step, Encoder(rms_norm), torch.randn(2, 20, WIDTH), batch=2) == 0


@pytest.mark.parametrize("classes", [CLASSES, 40_000])
@pytest.mark.parametrize("share_ignored", [0, 0.97, 1])
def test_any_number_of_rows_may_be_ignored(share_ignored, classes):
    agree(step_with(SKIPPING["summed and scaled"]), *arguments(share_ignored, classes), library_calls=3)


def test_a_label_out_of_range_raises_eagers_error():
    step, args = lockstep.compile(step_with(SKIPPING["linear"])), arguments(0.5)
    for _ in range(4):
        step(*args)
    assert lockstep.stats(step).compiled
    grad = args[1].grad.clone()
    args[-1][3] = CLASSES
    with pytest.raises(IndexError, match="out of bounds"):
        step(*args)
    assert torch.equal(args[1].grad, grad)


@pytest.mark.parametrize("share_ignored", [0, 0.6, 1])
def test_many_logits_are_never_in_memory_together(share_ignored):
    rows, classes = 1700, 8200
    labels = torch.randint(0, classes, (rows,)).masked_fill(torch.rand(rows) < share_ignored, -100)
    floats = torch.randn(2, rows // 2, 5), torch.randn(classes, 5), torch.randn(classes)
    step = step_with(lambda h, w, b, y: [loss_of(F.linear(h, w, b), y, reduction="sum") / rows])
    with programs() as graphs:
        agree(step, *(tensor.requires_grad_() for tensor in floats), labels, library_calls=3 * 4)
    plan = plan_memory(in_chunks(graphs[0], chunk_counts(graphs[0])), deferred=(arena := DeferredAllocator()))
    assert Binding(arena.offsets(Binding({}).size)).size(plan.arena_bytes) < 0.4 * rows * classes * 4


SELECTED = {
    "by row": (lambda z, y: F.cross_entropy(z, y, reduction="sum"), True),
    "across rows": (lambda z, y: z.softmax(0).square().sum(), False),
    "another row": (lambda z, y: (z * z[torch.zeros_like(y)]).sum(), False),
    "another row's sum": (lambda z, y: (z.tanh() * z.sum(1)[torch.zeros_like(y), None]).sum(), False),
}


@pytest.mark.parametrize("name", SELECTED)
def test_rows_that_a_mask_selects_go_in_chunks_too(name, monkeypatch):
    monkeypatch.setattr(chunks, "_FEWEST_ROWS", 16)
    monkeypatch.setattr(chunks, "_FEWEST_ELEMENTS", 1)
    loss, by_row = SELECTED[name]
    step = step_with(lambda h, w, b, y: [loss(h.flatten(0, 1)[y >= 0] @ w.t() / 8, y[y >= 0]) / ROWS])
    with programs() as graphs:
        agree(step, *arguments(0.3, classes=40), library_calls=None)
    assert (in_chunks(graphs[0], chunk_counts(graphs[0])) is not graphs[0]) is by_row


def test_byte_labels_are_not_mistaken_for_the_ignored_one():
    *floats, labels = arguments(0, classes=256)
    labels[:9] = -100 % 256
    assert live_products(step_with(SKIPPING["linear"]), *floats, labels.to(torch.uint8)) == 3


def test_an_operator_that_reads_beyond_its_view_gets_every_row():
    def first_rows(x, weight):
        return torch.as_strided_copy((x @ weight)[:, 0], (3, 4), (4, 1))

    assert live_products(first_rows, torch.randn(3, 8, 4), torch.randn(4, 4), batch=3) == 0
