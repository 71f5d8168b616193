"""What a program promises beyond its values: the commit point, memory, versions and threads."""

import threading

import pytest
import torch
from torch.nn import functional as F

import lockstep
from lockstep.program import memory


@pytest.fixture(params=["aten", "fuse"])
def warm(request):
    def compile_and_warm(function, *args):
        compiled = lockstep.compile(function, backend=request.param)
        for _ in range(2):
            compiled(*args)
        assert lockstep.stats(compiled).compiled
        return compiled

    return compile_and_warm


@pytest.mark.parametrize("bad", [-1, 10, 1 << 40])
def test_a_failed_check_leaves_only_what_eager_leaves(warm, bad):
    def step(counter, table, ids):
        counter += 1
        noise = F.dropout(table, 0.5)
        rows = F.embedding(ids, noise)
        table.mul_(2)
        return rows

    compiled = warm(step, torch.zeros(()), torch.ones(10, 4), torch.tensor([1, 2]))
    left = []
    for function in (step, compiled):
        torch.manual_seed(0)
        counter, table = torch.zeros(()), torch.ones(10, 4)
        with pytest.raises(IndexError, match="index out of range"):
            function(counter, table, torch.tensor([1, bad]))
        left.append((counter, table, torch.get_rng_state()))
    torch.testing.assert_close(*left)


def test_a_library_call_that_raises_repeats_no_write(warm):
    def step(counter, matrix):
        counter += 1
        return torch.linalg.cholesky(matrix)

    compiled, counter = warm(step, torch.zeros(()), torch.eye(3)), torch.zeros(())
    with pytest.raises(torch.linalg.LinAlgError):
        compiled(counter, -torch.eye(3))
    assert counter == 1


@pytest.mark.filterwarnings("ignore::lockstep.EagerWarning")
def test_inputs_that_start_to_overlap_see_each_others_writes(warm):
    def step(a, b):
        return a.add_(1) * b

    compiled = warm(step, torch.ones(4), torch.ones(4))
    pool = torch.arange(8.0)
    assert compiled(pool[:4], pool[2:6]).tolist() == [3, 8, 12, 20]
    assert compiled(pool[:4], pool[4:]).tolist() == [8, 15, 24, 35]
    assert lockstep.stats(compiled).compiled


def test_inputs_that_are_only_read_may_overlap_at_any_offset(warm):
    data = torch.arange(100.0)
    compiled = warm(lambda x, y: y - x, data[:10], data[1:11])
    assert compiled(data[33:43], data[36:46]).tolist() == [3] * 10
    assert (lockstep.stats(compiled).compiled, lockstep.stats(compiled).compilations) == (True, 1)


@pytest.mark.parametrize("hold", [lambda t: t, lambda t: t[5:], torch.Tensor.numpy, torch.Tensor.untyped_storage])
def test_a_reachable_result_is_never_overwritten(warm, hold):
    x = torch.zeros(100_000)
    compiled = warm(lambda x: x + 1, x)
    held = hold(compiled(x))
    for _ in range(4):
        compiled(x + 5)
    values = torch.empty(0).set_(held) if isinstance(held, torch.UntypedStorage) else torch.as_tensor(held)
    assert values.eq(1).all()


def test_a_dropped_result_gives_its_memory_to_the_next():
    compiled, x = lockstep.compile(lambda x: x + 1), torch.zeros(100_000)
    compiled(x)
    addresses, blockers = set(), []
    for _ in range(6):
        addresses.add(compiled(x).data_ptr())
        blockers.append(torch.empty_like(x))  # would take the memory if it had been freed
    assert lockstep.stats(compiled).compiled and len(addresses) == 1


def test_a_write_advances_the_version_as_in_eager(warm):
    def step(seen, unseen, listed):
        seen.add_(1)
        unseen.data.add_(1)
        torch._foreach_add_([listed], 1)

    compiled = warm(step, *torch.zeros(3, 2).clone().unbind())
    advanced = []
    for function in (step, compiled):
        tensors = [torch.zeros(2) for _ in range(3)]
        function(*tensors)
        advanced.append([tensor._version > 0 for tensor in tensors])
    assert lockstep.stats(compiled).compiled and advanced[0] == advanced[1]


def test_a_returned_loss_has_a_used_history(warm):
    def step(weight):
        loss = weight.sin().sum()
        loss.backward()
        weight.grad = None
        return loss

    weight = torch.ones(3, requires_grad=True)
    loss = warm(step, weight)(weight)
    assert loss.requires_grad and not loss.is_leaf
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_tensor_constant_is_fresh_each_call(warm):
    compiled = warm(lambda: torch.tensor([1.0, 2.0]))
    compiled().add_(10)
    assert compiled().tolist() == [1, 2]


def test_threads_do_not_share_scratch_memory(warm):
    def step(x):
        return (x @ x).softmax(-1) @ x

    compiled, wrong = warm(step, torch.randn(96, 96)), []

    def work(seed):
        x = torch.randn(96, 96, generator=torch.Generator().manual_seed(seed)) / 4
        wrong.extend(seed for _ in range(50) if not torch.allclose(compiled(x), step(x), atol=1e-5))

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong and lockstep.stats(compiled).compiled


def test_reset_frees_the_arena():
    compiled, x = lockstep.compile(lambda x: (x @ x) @ x), torch.eye(8)
    for _ in range(2):
        compiled(x)
    assert memory._idle
    lockstep.reset()
    assert not memory._idle
    assert torch.equal(compiled(x), x)


@pytest.mark.filterwarnings("ignore::lockstep.EagerWarning")
def test_a_tensor_whose_memory_is_not_its_values_is_not_taken_for_a_plain_one(warm):
    compiled, x = warm(lambda x: x + 1, torch.ones(3)), torch.ones(3, requires_grad=True)
    (zero,) = torch.autograd.grad(x.sgn().sum(), x)
    negated = torch._neg_view(torch.ones(3))
    assert zero.data_ptr() == 0
    for _ in range(3):
        assert (compiled(zero).tolist(), compiled(negated).tolist()) == ([1] * 3, [0] * 3)


def test_results_that_are_views_keep_their_bases(warm):
    def views(x):
        doubled = x * 2
        return doubled, doubled[1:], x[1:]

    compiled, seen = warm(views, torch.ones(4)), []
    for function in (views, compiled):
        x, weight = torch.arange(4.0), torch.ones(3, requires_grad=True)
        whole, part, of_input = function(x)
        part.add_(weight)
        of_input.mul_(weight)
        (whole * x).sum().backward()
        seen.append(weight.grad)
    assert lockstep.stats(compiled).compiled
    torch.testing.assert_close(*seen)


def test_only_a_result_of_data_has_its_own_version(warm):
    weight = torch.ones(3, requires_grad=True)
    through_data, detached = warm(lambda: (weight.data, weight.detach(), weight.detach() + 1))()[:2]
    through_data.mul_(2)
    assert weight._version == 0 and weight[0] == 2
    detached.mul_(2)
    assert weight._version == 1


def test_what_a_custom_operator_keeps_is_left_alone(warm):
    table, seen = torch.arange(4.0), []

    @torch.library.custom_op("lockstep_tests::remembering", mutates_args=())
    def remembering(x: torch.Tensor) -> torch.Tensor:
        seen.append(x)
        return table

    remembering.register_fake(torch.empty_like)
    compiled = warm(lambda x: (remembering(x * 2).exp().view(2, 2) @ x.view(2, 2)).sum(), torch.ones(4))
    seen.clear()
    for value in (2.0, 3.0):
        compiled(torch.full((4,), value))
    assert [x.tolist() for x in seen] == [[4] * 4, [6] * 4] and table.tolist() == [0, 1, 2, 3]
