"""A signal handler never finds a replay half applied, and its exception always reaches the program."""

import ctypes
import functools
import operator
import signal
import types

import pytest
import torch
from capture.harness import compare

import lockstep
from lockstep.capture.tensors.builder import TraceBuilder
from lockstep.program import driver
from lockstep.trace.eager import EagerProgram

pytestmark = pytest.mark.filterwarnings("ignore::lockstep.EagerWarning")


@pytest.fixture
def handle():
    before = {}
    yield lambda number, handler: before.setdefault(number, signal.signal(number, handler))
    for number, handler in before.items():
        signal.signal(number, handler)


def signal_after(monkeypatch, owner, name, *numbers):
    """The signals arrive at the end of the next call of a method of Lockstep's."""
    method = getattr(owner, name)

    def interrupted(*args):
        setattr(owner, name, method)
        result = method(*args)
        for number in numbers:
            signal.raise_signal(number)
        return result

    monkeypatch.setattr(owner, name, interrupted)


def expire(*_):
    raise TimeoutError


def counting_step():
    w, state = torch.zeros(1), types.SimpleNamespace(steps=0)

    def step():
        w.add_(1)
        state.steps += 1

    return lockstep.compile(step, backend="eager"), lambda: (w.item(), state.steps)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGALRM", "SIGHUP"])
def test_a_handler_set_after_compiling_sees_a_whole_step(name, handle, monkeypatch):
    (step, progress), seen, number = counting_step(), [], getattr(signal, name)
    step(), step()
    handle(number, save := lambda *_: seen.append(progress()))
    signal_after(monkeypatch, EagerProgram, "__call__", number)
    step()
    assert seen == [(3, 3)] and signal.getsignal(number) is save and lockstep.stats(step).compiled


def test_an_uncommon_signal_is_held_once_a_recording_has_seen_its_handler(handle, monkeypatch):
    (step, progress), seen = counting_step(), []
    handle(signal.SIGWINCH, lambda *_: seen.append(progress()))
    step(), step()
    signal_after(monkeypatch, EagerProgram, "__call__", signal.SIGWINCH)
    step()
    assert seen == [(3, 3)]


def test_every_handler_runs_though_one_raises(handle, monkeypatch):
    (step, progress), seen = counting_step(), []
    step(), step()
    handle(signal.SIGUSR1, expire), handle(signal.SIGUSR2, lambda *_: seen.append(progress()))
    signal_after(monkeypatch, EagerProgram, "__call__", signal.SIGUSR1, signal.SIGUSR2)
    with pytest.raises(TimeoutError):
        step()
    assert seen == [(3, 3)]


def test_an_exception_during_the_guards_of_a_single_operator(handle, monkeypatch):
    armed = []

    def probe():
        if armed:
            signal.raise_signal(armed.pop())
        return False

    monkeypatch.setitem(lockstep.torch_private.THREAD_HOOKS, "the test's probe", (probe,))
    f, x = lockstep.compile(lambda x: x + 1), torch.ones(2)
    f(x), f(x)
    handle(signal.SIGUSR1, expire), armed.append(signal.SIGUSR1)
    with pytest.raises(TimeoutError):
        f(x)
    assert f(x).tolist() == [2, 2] and lockstep.stats(f).compiled and lockstep.stats(f).compilations == 1


@pytest.mark.parametrize("leaves_grad", [False, True])
def test_ctrl_c_is_held_only_where_python_has_changes_left_to_make(leaves_grad, monkeypatch):
    """The signal arrives while the kernels run."""
    w, handlers, real = torch.zeros(2, requires_grad=True), [], driver.walker()
    interrupt = functools.partial(ctypes.PyDLL(None)["raise"], int(signal.SIGINT))

    def step():
        w.sum().backward()
        with torch.no_grad():
            w.add_(w.grad)
        w.grad = w.grad if leaves_grad else None

    def walk(*args):
        handlers.append(signal.getsignal(signal.SIGINT))
        return [*map(operator.call, [interrupt, functools.partial(real, *args)])][1]  # no bytecode between the two

    compiled = lockstep.compile(step)
    compiled()
    w.grad, version = None, w._version
    monkeypatch.setattr(driver, "walker", lambda: walk)
    with pytest.raises(KeyboardInterrupt):
        compiled()
    assert (w.tolist(), w._version, w.grad is not None) == ([2, 2], version + 1, leaves_grad)
    assert [handler is signal.default_int_handler for handler in handlers] == [not leaves_grad]


def test_an_exception_during_compilation_is_not_the_backends_fault(handle, monkeypatch):
    step, progress = counting_step()
    step()
    handle(signal.SIGUSR1, expire)
    signal_after(monkeypatch, EagerProgram, "__init__", signal.SIGUSR1)
    with pytest.raises(TimeoutError):
        step()
    assert progress() == (1, 1)
    step()
    assert progress() == (2, 2) and lockstep.stats(step).compiled


def test_a_handler_does_not_run_among_the_stand_ins_of_lowering(handle, monkeypatch):
    from lockstep.lower.rehearsal import Rehearsal

    w, seen = torch.ones(2), []
    f = lockstep.compile(lambda: w.sin().cos(), backend="aten")
    f()
    handle(signal.SIGUSR1, lambda *_: seen.append((w * 2).tolist()))
    signal_after(monkeypatch, Rehearsal, "call", signal.SIGUSR1)
    f()
    assert seen == [[2, 2]] and lockstep.stats(f).compiled


def test_an_exception_caught_during_a_recording_is_not_replayed(handle, monkeypatch):
    def step(x):
        try:
            return x.sin().cos()
        except TimeoutError:
            return None

    f, x = lockstep.compile(step, backend="eager"), torch.zeros(1)
    handle(signal.SIGUSR1, expire)
    signal_after(monkeypatch, TraceBuilder, "add_call", signal.SIGUSR1)
    assert f(x) is None
    assert [f(x).item() for _ in range(3)] == [1, 1, 1] and lockstep.stats(f).compiled


def test_an_exception_ends_a_loop_that_makes_no_calls(handle):
    def spin():
        while True:
            pass

    handle(signal.SIGVTALRM, expire)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
    with pytest.raises(TimeoutError):
        lockstep.compile(spin)()


def test_an_exception_at_a_break_unwinds_the_users_blocks(handle, monkeypatch):
    pause = lockstep.disable(lambda: None)

    def step(x):
        with torch.no_grad():
            y = x * 2
            pause()
        return y

    f = lockstep.compile(step, backend="eager")
    f(torch.ones(1)), f(torch.ones(1))
    handle(signal.SIGUSR1, expire)
    signal_after(monkeypatch, EagerProgram, "__call__", signal.SIGUSR1)
    with pytest.raises(TimeoutError):
        f(torch.ones(1))
    assert torch.is_grad_enabled()


def test_a_step_that_swaps_handlers_gets_its_own_back(handle):
    def scenario(jit):
        def step(x):
            y = x * 2
            old = signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            signal.signal(signal.SIGUSR1, old)
            return y, old is expire

        f = jit(step)
        return [f(torch.ones(1)) for _ in range(3)], signal.getsignal(signal.SIGUSR1) is expire

    handle(signal.SIGUSR1, expire)
    assert compare(scenario, graphs=None).last.graphs == 1
