"""A write to part of an input touches no other element, and costs what its own elements cost."""

import ctypes
import faulthandler
import mmap
import multiprocessing

import pytest
import torch
from operators.against_eager import agree, compare, programs
from torch.nn import functional as F

import lockstep
from lockstep.plan.memory import plan_memory

ROWS, WIDTH = 8, 2 * mmap.PAGESIZE
INDEX, MASK = torch.tensor([3, 2]), (torch.arange(ROWS) // 2 == 1)[:, None]
SPREAD = INDEX[:, None].expand(2, WIDTH)

# Each writes rows 2 and 3 at most, given two rows of values.
WRITES = {
    "slice": lambda x, v: x.__setitem__(slice(2, 4), v),
    "row += ": lambda x, v: x[2].add_(v[0]),
    "columns": lambda x, v: x[2:4, ::3].mul_(2),
    "row from row": lambda x, v: x[2].copy_(x[5]),
    "swap": lambda x, v: x.__setitem__(INDEX, x[INDEX.flip(0)]),
    "out=": lambda x, v: torch.add(v, 1, out=x[2:4]),
    "library result": lambda x, v: x[2:4].normal_(),
    "index": lambda x, v: x.__setitem__(INDEX, v),
    "accumulate": lambda x, v: x.index_put_((INDEX,), v, accumulate=True),
    "index in a view": lambda x, v: x[1:, 5:].index_copy_(0, INDEX - 1, v[:, 5:]),
    "index in a transpose": lambda x, v: x.t().index_add_(1, INDEX, v.t(), alpha=2),
    "index_fill_": lambda x, v: x.index_fill_(0, INDEX, 7),
    "scatter_": lambda x, v: x.scatter_(0, SPREAD, v),
    "scatter_add_": lambda x, v: x.scatter_add_(0, SPREAD, v),
    "scatter_reduce_": lambda x, v: x.scatter_reduce_(0, SPREAD, v, "amin", include_self=False),
    "masked_fill_": lambda x, v: x.masked_fill_(MASK, 7),
    "mask in a view": lambda x, v: x[:, ::2].__setitem__(MASK[:, 0], 7),
    "several": lambda x, v: (x[2].zero_(), x.index_add_(0, INDEX, v), x[3].add_(x[2])),
    "read by a library call": lambda x, v: x.index_copy_(0, INDEX, v)[1:5, :9].cumsum(0),
}


def arguments(dtype=torch.float32):
    return torch.randint(9, (ROWS, WIDTH)).to(dtype), torch.randint(9, (2, WIDTH)).to(dtype)


def guarded(tensor):
    """A copy in which a write to any row but 2 and 3 ends the process."""
    pages, row = mmap.mmap(-1, tensor.nbytes), tensor[0].nbytes
    copy = torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
    for first, count in ((0, 2), (4, ROWS - 4)):
        start, size = ctypes.c_void_p(copy[first].data_ptr()), ctypes.c_size_t(count * row)
        assert ctypes.CDLL(None).mprotect(start, size, mmap.PROT_READ) == 0
    return copy


def survives(function, *args):
    def child():
        torch.set_num_threads(1)  # OpenMP's threads don't survive a fork
        faulthandler.disable()
        function(*args)
        assert lockstep.stats(function).compiled

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    return process.exitcode == 0


@pytest.mark.parametrize("backend", ["fuse", "aten", lambda module, examples: module], ids=["fuse", "aten", "foreign"])
@pytest.mark.parametrize("name", WRITES)
def test_no_other_row_is_written(name, backend):
    x, values = arguments()
    agree(WRITES[name], x, values, backend=backend, library_calls=None)
    compiled = lockstep.compile(WRITES[name], backend=backend)
    for _ in range(2):
        compiled(x, values)
    assert survives(compiled, guarded(x), values)


def test_the_guard_catches_a_whole_write():
    compiled, (x, values) = lockstep.compile(lambda x, v: x.mul_(1)), arguments()
    for _ in range(2):
        compiled(x, values)
    assert not survives(compiled, guarded(x), values)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_many_small_terms_are_added_to_a_16_bit_float_in_float32(dtype):
    def step(x, values):
        x[:, :64].index_add_(0, INDEX.repeat(2500), values[:, :64].repeat(2500, 1))
        WRITES["masked_fill_"](x[:, 100:109], values)

    compiled, (x, values) = lockstep.compile(step), arguments(dtype)
    agree(step, x, values, exactly=True)
    for _ in range(2):
        compiled(x, values)
    assert survives(compiled, guarded(x), values)


def replay(observations, actions, at, seen, taken, sample, weight):
    observations[at], actions[at] = seen, taken
    at += len(seen)
    loss = F.cross_entropy(observations[sample] @ weight, actions[sample])
    loss.backward()
    return loss.detach()


def decode(cache, position, token, weight):
    for layer in cache:
        layer.index_copy_(-2, position, (token @ weight).expand(2, *token.shape))
        token = F.scaled_dot_product_attention(token, *layer).cumsum(-1)
    position += token.shape[-2]
    return token


def replay_arguments(rows=4):
    buffers = torch.randn(5000, 16), torch.randint(5, (5000,))
    batch = torch.arange(rows), torch.randn(rows, 16), torch.randint(5, (rows,))
    return [*buffers, *batch, torch.tensor([1, 4000, 3]), torch.randn(16, 5, requires_grad=True)]


def decode_arguments(rows=2):
    return [torch.randn(2, 2, 1, 3, 500, 8), torch.arange(rows), torch.randn(1, 3, rows, 8), torch.randn(8, 8) / 4]


@pytest.mark.parametrize(("step", "make"), [(replay, replay_arguments), (decode, decode_arguments)])
def test_a_buffer_that_is_read_after_the_write_is_not_copied(step, make):
    args = make()
    with programs() as graphs:
        agree(step, *args, library_calls=None)
    assert graphs[0].undo and plan_memory(graphs[0]).arena_bytes < args[0].nbytes / 20


def test_the_number_of_rows_written_may_vary():
    compiled = lockstep.compile(replay)
    with programs() as graphs:
        for rows in (4, 6, 7, 9, 30):
            torch.manual_seed(rows)
            ours = replay_arguments(rows)
            torch.manual_seed(rows)
            theirs = replay_arguments(rows)
            torch.testing.assert_close((compiled(*ours), ours), (replay(*theirs), theirs))
    assert lockstep.stats(compiled).compiled and graphs[-1].undo and len(graphs) <= 2


@pytest.mark.filterwarnings("ignore::lockstep.EagerWarning")
@pytest.mark.parametrize("name", ["row += ", "accumulate", "several", "masked_fill_"])
@pytest.mark.parametrize("failure", ["branch", "library call"])
def test_an_early_write_is_undone_when_the_program_fails(name, failure):
    def step(x, values, sign):
        x[3].sub_(x[2])
        WRITES[name](x, values)
        total = (x[2:4].abs().sum() + 1) * sign
        if failure == "branch":
            return x[2] * 2 if total > 0 else x[2] * 3
        try:
            return torch.linalg.cholesky(total.view(1, 1))
        except torch.linalg.LinAlgError:
            return None

    compiled, (ours, values) = lockstep.compile(step), arguments()
    theirs = ours.clone()
    with programs() as graphs:
        for sign in torch.tensor([1.0, 1.0, 1.0, -1.0, 1.0]):
            torch.testing.assert_close((compiled(ours, values, sign), ours), (step(theirs, values, sign), theirs))
    assert len(graphs[0].undo) > 1


@pytest.mark.parametrize(
    "step",
    [
        lambda x, v: (x.clone(), x[2].add_(1), x.clone(), x[3].add_(1)),
        lambda x, v: (x[2:4] * 2, x.index_copy_(0, INDEX, v))[0] + x[2:4],
        lambda x, v: (x[INDEX], x.index_copy_(0, INDEX, v))[0].exp().sum(1),
        lambda x, v: v @ v.t() + (x[2:4] @ v.t(), x[2].zero_())[0],
        lambda x, v: (v.copy_(x[2:4]), x[2].zero_(), x[2:4].cumsum(0)),
    ],
)
def test_an_earlier_read_sees_the_old_elements(step):
    agree(step, *arguments(), library_calls=None)


def test_a_write_with_no_rule_to_a_large_tensor_runs_eagerly():
    def step(x, values):
        x.masked_scatter_(MASK, values * 2)
        return x[2].sum()

    x, values = arguments()
    assert "would have to copy" in compare(step, x, values).breaks[0].reason
    agree(step, x[:, :9].clone(), values[:, :9], library_calls=1)


@pytest.mark.filterwarnings("ignore::lockstep.EagerWarning")
@pytest.mark.parametrize("reads", [False, True])
def test_a_forward_keeps_a_copy_of_a_buffer_only_if_it_reads_it(reads):
    def forward(buffer, x):
        y = (x * buffer[2].clone() if reads else x).sin()
        buffer[2] += y.detach()
        return y.sum()

    compiled, seen = lockstep.compile(forward), []
    with programs() as graphs:
        for function in (forward, compiled):
            buffer, x = torch.ones(1000, 4), torch.arange(4.0, requires_grad=True)
            losses = [function(buffer, x) for _ in range(3)]
            seen.append((buffer, [torch.autograd.grad(loss, x, create_graph=True) for loss in losses]))
    torch.testing.assert_close(*seen)
    assert any(view.numel == 4000 for view in graphs[0].outputs) == reads
