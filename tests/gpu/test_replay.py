"""Replaying captured graphs: on the fake GPU, and on a real one."""

import gc
import warnings
from dataclasses import replace

import pytest
import torch
from capture.harness import compare, weights
from ranks import ddp
from ranks.pair import LOOPBACK
from torch import nn
from torch.nn import functional as F

import lockstep
from lockstep.fuse.ir import Launch
from lockstep.graph import randomness
from lockstep.plan.replay import End
from lockstep.program import check
from lockstep.program.gpu import pipeline, workspace
from lockstep.program.gpu import program as programs

CALLS = 7


def both(make, batches):
    """Runs `make()`'s step on each batch, eagerly and compiled. Returns the compiled step."""
    seen = []
    for compiler in (lambda step: step, lockstep.compile):
        torch.manual_seed(0)
        step, state = make()
        step = compiler(step)
        seen.append(([step(*batch) for batch in batches], state, [each for _, each in randomness.save()]))
    torch.testing.assert_close(seen[1], seen[0], rtol=1e-4, atol=1e-5)
    assert lockstep.stats(step).compiled and not lockstep.stats(step).breaks
    return step


def training(device, **options):
    def make():
        model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 4)).to(device)
        stepper = torch.optim.AdamW(model.parameters(), lr=0.01, **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(stepper, 0.8)

        def step(x, labels):
            scores = model(x)
            loss = F.cross_entropy(scores, labels)
            loss.backward()
            stepper.step()
            scheduler.step()
            stepper.zero_grad()
            return loss.detach(), scores.detach()

        return step, list(model.parameters())

    return make


def batches(device, count=CALLS, rows=6):
    data = torch.Generator().manual_seed(1)
    made = [(torch.randn(rows, 8, generator=data), torch.randint(4, (rows,), generator=data)) for _ in range(count)]
    return [tuple(each.to(device) for each in batch) for batch in made]


def ends(program):
    return [(stage.end, stage.captured, stage.waits) for stage in program.replay.stages]


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}], ids=str)
def test_a_replay_takes_new_batches_rates_counts_and_seeds_and_keeps_old_results(device, calls, options):
    both(training(device, **options), batches(device))
    assert [replayed for _, replayed in calls] == [False, False, True, True, True, True]


def test_the_batch_and_the_scores_are_copied_and_no_parameter(device, calls):
    both(training(device), batches(device))
    program = calls[-1][0]
    (call,) = program._calls.values()
    assert sorted(program.replay.values[position].size for position in call.placement.copies) == [6 * 4, 6 * 8]


def test_gradients_accumulate_with_no_marker(device, calls):
    def make():
        weight = torch.randn(8, 4, device=device, requires_grad=True)
        return lambda x, labels: F.cross_entropy(x @ weight, labels).backward() or weight.grad.clone(), None

    both(make, batches(device))
    assert calls[-1][1]


def test_a_compiled_module_replays_its_forward_and_backward(device, calls):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 4)).to(device)
    seen = []
    for compiler in (lambda model: model, lockstep.compile):
        torch.manual_seed(0)
        compiler(model)
        losses = [model(x).square().sum() for x, _ in batches(device)]  # each backward waits for every forward
        seen.append([torch.autograd.grad(loss, list(model.parameters())) for loss in losses])
    torch.testing.assert_close(*seen)
    assert len({program for program, replayed in calls if replayed}) == 2


@pytest.mark.parametrize(("device_type", "graphs"), [("cpu", 2), ("cuda", 3)], ids=["joint", "in pieces"])
def test_a_step_under_ddp(fake_gpu, calls, monkeypatch, tmp_path, device_type, graphs):
    def scenario(jit):
        model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 4), nn.Dropout(0.2)))
        model.device_type = device_type  # which decides whether backward is in the forward's graph
        step = ddp.training_step(jit, "step", model)
        return [step(x) for x, _ in batches("cpu")], weights(model)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK["GLOO_SOCKET_IFNAME"])
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    try:
        compare(scenario, backend="fuse", graphs=graphs, breaks=graphs)
    finally:
        torch.distributed.destroy_process_group()
    assert len({program for program, replayed in calls if replayed}) >= graphs


def test_a_failed_check_in_a_replay_changes_nothing(device, calls):
    def make():
        weight = torch.randn(8, 8, device=device)

        def step(x):
            y = F.dropout(x @ weight, 0.5)
            if y.abs().sum() > 1000:
                return weight.mul_(0.5).clone()
            return weight.add_(y.mean()).clone()

        return step, weight

    xs = [(x * (1000 if number == 5 else 1),) for number, (x, _) in enumerate(batches(device, 8))]
    both(make, xs)
    assert calls[4][1] and ends(calls[4][0]) == [(End.COMMIT, True, True), (End.LAST, True, False)]


def test_a_mask_after_a_librarys_draw_starts_a_new_graph(device, calls):
    def step(x, labels):
        return F.dropout(x * 2, 0.5), F.dropout(x, 0.5), F.dropout(x * 3, 0.5)

    both(lambda: (step, None), batches(device))
    assert calls[-1][1] and ends(calls[-1][0]) == [(End.DRAW, True, False), (End.LAST, True, False)]


@pytest.mark.parametrize("size", [8, 4000])
def test_copies_between_host_and_device_are_moved_out_of_the_graph(device, calls, size):
    def make():
        weight, total = torch.randn(8, 8, device=device), torch.zeros(size, dtype=torch.int16)

        def step(counts):
            y = counts.to(device, torch.float32).view(-1, 8) @ weight.round()
            total.add_(counts)
            return y.to("cpu", torch.int16), y.sum().item()

        return step, total

    both(make, [(torch.randint(9, (size,), dtype=torch.int16),) for _ in range(CALLS)])
    assert calls[-1][1] and ends(calls[-1][0]) == [(End.LAST, True, True)]


def test_a_call_on_the_host_splits_the_graph(device, calls):
    def step(x, labels):
        order = (x.cumprod(0) * 9).to("cpu", torch.int16).sort(0).values.to(device, torch.float32)
        return order.cumprod(1) + x

    both(lambda: (step, None), batches(device))
    assert calls[-1][1] and [captured for _, captured, _ in ends(calls[-1][0])] == [True, False, True]


@torch.library.custom_op("lockstep_gpu_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    return x * x.max().item()


counted.register_fake(torch.empty_like)


def test_a_custom_operator_is_called_between_graphs(device, calls):
    both(lambda: (lambda x, labels: counted(x.cumprod(0)).cumprod(1) + 1, None), batches(device))
    assert calls[-1][1] and [captured for _, captured, _ in ends(calls[-1][0])] == [True, False, True]


def test_a_parameter_that_moves_gets_another_graph(device, calls):
    weights = [nn.Parameter(torch.randn(8, 8, device=device), requires_grad=False) for _ in range(2)]
    x = torch.randn(3, 8, device=device)
    both(lambda: (lambda weight: (x @ weight).sin(), None), [(weights[number % 2],) for number in range(CALLS)])
    (call,) = calls[-1][0]._calls.values()
    assert [replayed for _, replayed in calls] == [False, False, True, True, True, True] and not call.placement.copies


def test_programs_share_one_arena_and_one_pool_and_survive_its_growth(device, calls):
    def step(x):
        return (x.t() @ x.sin()).cumprod(0) * 2

    compiled = [lockstep.compile(lambda x: step(x)), lockstep.compile(lambda x: step(x) + 1)]
    small, large = torch.randn(4, 4, device=device), torch.randn(4, 4, device=device)
    for number in range(8):
        if number == 4:
            ((space,),) = workspace._idle.values()
            space.reserve(len(space.arena) + 1)
        torch.testing.assert_close([compiled[0](small), compiled[1](large)], [step(small), step(large) + 1])
    assert [replayed for _, replayed in calls[2:]] == [True] * 12
    assert len({stage.pool() for capture in space.all_captures() for stage in capture.stages}) == 1
    assert len(space.all_captures()) == 2
    del compiled, calls[:]
    gc.collect()
    assert not space.all_captures()


@pytest.mark.parametrize(("module", "limit"), [(programs, "MOST_CAPTURES"), (workspace, "MOST_STEPS")])
def test_the_set_of_graphs_is_bounded(device, calls, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 2)
    weights = [nn.Parameter(torch.randn(8, 8, device=device), requires_grad=False) for _ in range(3)]
    with pytest.warns(RuntimeWarning, match="without a CUDA graph: as many graphs"):
        both(lambda: (lambda weight: (weight @ weight).sin(), None), [(weights[n % 3],) for n in range(10)])
    assert sum(replayed for _, replayed in calls[-3:]) == (2 if module is programs else 1)


@pytest.mark.cuda_runtime
def test_each_stream_has_its_own_graphs(device, calls, request):
    compiled, x = lockstep.compile(lambda x: (x @ x).sin()), torch.randn(8, 8, device=device)
    results = [compiled(x) for _ in range(4)]
    if device.type == "cuda":
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            results += [compiled(x) for _ in range(3)]
        side.synchronize()
    else:
        request.getfixturevalue("fake_gpu").current_stream = 1
        results += [compiled(x) for _ in range(3)]
    torch.testing.assert_close(results, [(x @ x).sin()] * 7)
    assert [replayed for _, replayed in calls] == [False, True, True] * 2 and len(calls[0][0]._calls) == 2


def test_a_change_of_the_libraries_settings_gets_another_graph(device, calls, monkeypatch):
    compiled, x = lockstep.compile(lambda x: (x @ x).sin()), torch.randn(8, 8, device=device)
    for number in range(5):
        if number == 3:
            monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
        torch.testing.assert_close(compiled(x), (x @ x).sin())
    assert [replayed for _, replayed in calls] == [False, True, False, True]


def test_a_capture_that_fails_says_so_once(device, calls, monkeypatch):
    launch = programs.Call._launch

    def synchronising(call, stage, capturing):
        launch(call, stage, capturing)
        call.arena[:1].sum().item()

    monkeypatch.setattr(programs.Call, "_launch", synchronising)
    with pytest.warns(RuntimeWarning, match="without a CUDA graph: capturing failed") as caught:
        step = both(training(device), batches(device))
    assert len(caught) == 1 and not any(replayed for _, replayed in calls)
    assert "capturing failed" in str(lockstep.explain(step))
    monkeypatch.setattr(programs.Call, "_launch", launch)
    both(training(device), batches(device))  # the generator and the allocator are none the worse
    assert calls[-1][1]


def test_a_graph_that_would_not_fit_is_not_captured(fake_gpu, calls):
    fake_gpu.room = 100
    with pytest.warns(RuntimeWarning, match="would run out of memory"):
        both(lambda: (lambda x, labels: x.cumprod(0) + 1, None), batches("cpu"))
    assert not fake_gpu.graphs and calls[-1][0].replay.pool_bytes == 6 * 8 * 4


def test_a_wrong_kernel_is_caught_by_the_first_call(device, calls, monkeypatch):
    def spoiled(node):
        if not isinstance(node, Launch):
            return node
        body = tuple(each._replace(op="sin") if each.op == "tanh" else each for each in node.kernel.body)
        return replace(node, kernel=node.kernel._replace(body=body))

    def wrong_pass(graph):
        return replace(graph, nodes=tuple(map(spoiled, graph.nodes)))

    passes = pipeline.gpu_passes
    monkeypatch.setattr(pipeline, "gpu_passes", lambda device: [*passes(device), wrong_pass])
    with pytest.warns(RuntimeWarning, match="differs from the aten backend .* and runs it on that backend"):
        step = both(training(device), batches(device))
    assert len(calls) == 1 and "differs from the aten backend" in str(lockstep.explain(step))


def test_a_wrong_replay_is_caught_by_the_first_one(fake_gpu, calls, monkeypatch):
    monkeypatch.setattr("gpu.fake.Graph.replay", lambda graph: [work() for work in graph.work[1:]])
    with pytest.warns(RuntimeWarning, match="differs from the aten backend .* and runs it on that backend"):
        step = both(training("cpu"), batches("cpu"))
    assert [replayed for _, replayed in calls] == [False, False, True]
    assert lockstep.stats(step).kernels


def test_a_check_that_does_not_fit_in_memory_is_skipped(fake_gpu, monkeypatch):
    def exhausted(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("lockstep.program.aten.AtenProgram.steps", exhausted)
    with pytest.warns(RuntimeWarning, match="unchecked"):
        both(training("cpu"), batches("cpu"))


def test_varying_sizes_are_checked_and_replayed(device, calls):
    def step(x):
        return F.dropout(x.sin(), 0.5) @ x.t()

    shapes = [(rows, 8) for rows in (3, 3, 5, 5, 5, 3, 3)]
    xs = {shape: torch.randn(shape, device=device) for shape in shapes}
    seen = []
    for function in (step, lockstep.compile(step, dynamic=True)):
        torch.manual_seed(0)
        seen.append([function(xs[shape]) for shape in shapes])
    torch.testing.assert_close(*seen)
    assert lockstep.stats(function).compilations == 1 and len({p for p, replayed in calls if replayed}) == 2


def test_a_new_kernel_for_a_later_shape_is_checked_too(device, calls, monkeypatch):
    compared, expected = [], check.Expected
    monkeypatch.setattr(check, "Expected", lambda *args: compared.append(len(args[1][0])) or expected(*args))
    compiled = lockstep.compile(torch.sin, dynamic=True)
    for length in (5, 5, 7, 32, 48):  # a length that 16 divides gets wider loads
        compiled(torch.randn(length, device=device))
    assert compared == [5, 32] and len({each for program, _ in calls for each in program.linked.sources.values()}) == 2


def test_a_later_shape_that_cannot_be_built_runs_on_aten(fake_gpu, calls, monkeypatch):
    compiled, x = lockstep.compile(torch.sin, dynamic=True), torch.randn(32)
    for _ in range(2):
        compiled(x[:5])
    monkeypatch.delenv("LOCKSTEP_STRICT")
    monkeypatch.setattr(fake_gpu, "load", lambda sources: 1 / 0)
    with pytest.warns(RuntimeWarning, match="runs some shapes on the aten backend.*ZeroDivisionError"):
        assert all(torch.equal(compiled(x), x.sin()) for _ in range(2))
    assert len(calls) == 1


def test_an_optimizer_on_a_machine_with_a_gpu_is_no_break(monkeypatch):
    class Stream:
        is_capturing = staticmethod(lambda: bool(torch.Stream("cpu").query()) and False)

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **options: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_stream", Stream)
    with warnings.catch_warnings():
        warnings.simplefilter("error", lockstep.EagerWarning)
        both(training("cpu"), batches("cpu", 4))


@pytest.mark.parametrize("read_by_a_product", [False, True])
def test_parts_of_a_buffer_are_written_in_place_after_the_commit_point(device, calls, read_by_a_product):
    def make():
        buffer, weight = torch.zeros(4000, 8, device=device), torch.randn(8, 8, device=device)

        def step(at, rows):
            old = buffer[:4] * 2
            buffer[at] = rows @ weight
            between = buffer[:4].sin()
            buffer[1].add_(1)
            return old + between + (buffer[:4] @ weight if read_by_a_product else buffer[:4])

        return step, buffer

    both(make, [(torch.tensor([1, n + 2], device=device), torch.randn(2, 8, device=device)) for n in range(CALLS)])
    assert (calls[-1][0].replay.memory.arena_bytes < 4000) != read_by_a_product
