"""What a program promises beyond its values: the commit point, memory, versions and threads."""

import multiprocessing
import resource
import sys
import threading
import time

import pytest
import torch
from torch.nn import functional as F

import lockstep
from lockstep.native.fork import llvm_lock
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


def in_threads(*jobs):
    threads = [threading.Thread(target=job) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def succeeds_in_a_child(job):
    def child():
        torch.set_num_threads(1)  # OpenMP's threads don't survive a fork
        job()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    return process.exitcode == 0


def test_threads_share_one_random_stream_with_eager(warm):
    def draw(x):
        return F.dropout(x)[:62].gt(0).mul(2 ** torch.arange(62)).sum()

    x, drawn = torch.ones(100_000), []
    compiled = warm(draw, x)
    torch.manual_seed(0)
    expected, state = sorted(draw(x).item() for _ in range(60)), torch.get_rng_state()
    torch.manual_seed(0)
    in_threads(*(lambda f=f: drawn.extend([f(x).item() for _ in range(20)]) for f in (compiled, compiled, draw)))
    assert sorted(drawn) == expected and torch.equal(torch.get_rng_state(), state)


def test_attention_products_and_long_rows_run_on_a_small_stack():
    def step(x, rows):
        attended = F.scaled_dot_product_attention(x, x, x)
        return torch.autograd.grad(attended.square().sum(), x), rows.sin().softmax(-1)

    def job():
        threading.stack_size(128 << 10)
        in_threads(lambda: results.append(compiled(*args)))
        torch.testing.assert_close(results, [expected])
        assert lockstep.stats(compiled).compiled

    args = torch.randn(1, 2, 300, 8, dtype=torch.float64, requires_grad=True), torch.randn(2, 60_000)
    compiled, expected, results = lockstep.compile(step), step(*args), []
    for _ in range(2):
        compiled(*args)
    assert succeeds_in_a_child(job)


@pytest.mark.parametrize(
    "use", [torch.Tensor.numpy, torch.Tensor.share_memory_, lambda result: result.untyped_storage().resize_(0)]
)
def test_a_result_is_ordinary_whatever_became_of_earlier_ones(warm, use):
    x = torch.ones(50_000)
    compiled = warm(lambda x: x + 1, x)
    for _ in range(3):
        use(compiled(x))
    result = compiled(x)
    assert not result.is_shared() and result.resize_(60_000)[:50_000].eq(2).all()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports and limits a process's address space")
@pytest.mark.filterwarnings("ignore::lockstep.EagerWarning")
@pytest.mark.parametrize("backend", ["aten", "fuse"])
@pytest.mark.parametrize(
    "large", [lambda y: y.sum(), lambda y: y, lambda y: y.cumsum(0)], ids=["arena", "result", "call"]
)
def test_running_out_of_memory_raises_eagers_error_and_is_survived(backend, large):
    def step(x, count):
        count += 1
        return large(x @ weight)

    def job():
        count = torch.zeros(())
        with open("/proc/self/statm") as file:
            used = int(file.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30), resource.RLIM_INFINITY))
        with pytest.raises(RuntimeError, match="can't allocate memory"):
            compiled(torch.ones(200_000, 5), count)
        compiled(torch.ones(9, 5), count)
        assert count == 2 and lockstep.stats(compiled).compiled

    compiled, weight = lockstep.compile(step, backend=backend), torch.ones(5, 5000)
    for rows in (3, 4, 5):
        compiled(torch.ones(rows, 5), torch.zeros(()))
    assert succeeds_in_a_child(job)


def test_a_fork_during_code_generation_can_compile():
    def generating():
        with llvm_lock:
            held.set()
            time.sleep(0.3)

    def job():
        compiled = lockstep.compile(lambda x: x.sinh() * 1.625)
        in_threads(lambda: [compiled(torch.ones(3)) for _ in range(2)])
        assert lockstep.stats(compiled).compiled

    held = threading.Event()
    (thread := threading.Thread(target=generating)).start()
    held.wait()
    assert succeeds_in_a_child(job)
    thread.join()
