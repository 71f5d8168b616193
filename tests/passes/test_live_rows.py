import pytest
import torch
from operators.against_eager import agree
from torch.nn import functional as F

import lockstep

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


def skips_rows(step, *args):
    compiled = lockstep.compile(step, fullgraph=True)
    for _ in range(2):
        compiled(*(arg.detach().requires_grad_(arg.requires_grad) for arg in args))
    return "Partition" in lockstep.explain(compiled)


SKIPPING = {
    "linear": lambda h, w, b, y: [loss_of(F.linear(h, w, b), y)],
    "no bias": lambda h, w, b, y: [loss_of(h @ w.t().contiguous(), y)],
    "summed and scaled": lambda h, w, b, y: [loss_of(F.linear(h, w) + b, y, reduction="sum") / 7],
    "soft cap": lambda h, w, b, y: [loss_of((F.linear(h, w, b) / 5).tanh() * 5, y)],
    "class weights": lambda h, w, b, y: [loss_of(F.linear(h, w), y, weight=b.detach().abs())],
    "late labels": lambda h, w, b, y: [loss_of(F.linear(h, w, b), y.roll(1))],
}
KEEPING = {
    "returned logits": lambda h, w, b, y: [loss_of(z := F.linear(h, w, b), y), z],
    "accuracy": lambda h, w, b, y: [loss_of(z := F.linear(h, w, b), y), z.argmax(-1)],
    "second loss": lambda h, w, b, y: [loss_of(z := F.linear(h, w, b), y) + z.square().mean()],
    "other labels": lambda h, w, b, y: [loss_of(z := F.linear(h, w, b), y) + loss_of(z, y.flip(0))],
    "label smoothing": lambda h, w, b, y: [loss_of(F.linear(h, w, b), y, label_smoothing=0.1)],
    "row temperature": lambda h, w, b, y: [loss_of(F.linear(h, w, b) * h[..., :1], y)],
}


@pytest.mark.parametrize("name", [*SKIPPING, *KEEPING])
def test_rows_are_skipped_only_where_nothing_sees_them(name):
    step = step_with((SKIPPING | KEEPING)[name])
    agree(step, *arguments(0.8), library_calls=None)
    assert skips_rows(step, *arguments(0.8)) == (name in SKIPPING)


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
