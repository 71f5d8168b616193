"""The ways to run a step, by name, each with an account of what it compiled."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import lockstep
from lockstep import startup
from lockstep.tools.training import Training
from lockstep.tools.usage import UsageError

EAGER = "eager"
TUNED = "tuned"
TORCH_COMPILE = "torch.compile"
REDUCE_OVERHEAD = "reduce-overhead"
PEERS = (TORCH_COMPILE, REDUCE_OVERHEAD)
"""The second is torch.compile in that mode, which replays CUDA graphs."""
_LOCKSTEP = "lockstep:"

WARM_UP_STEPS = 3
"""A first step that sets state up may need a second one recorded, and then the third is compiled."""


@dataclass(frozen=True)
class Counters:
    """`compilations` is a running total. The rest describe the latest call, and are None where nobody counts them."""

    compiled: bool = False
    compilations: int = 0
    graphs: int | None = None
    breaks: int | None = None
    kernels: int | None = None
    library_calls: int | None = None


@dataclass(frozen=True)
class Runnable:
    call: Callable[[Any], Any]
    counters: Callable[[], Counters] = Counters


def runner_of_backend(backend: str) -> str:
    """The runner that a `--backend` value names. The prefix keeps Lockstep's `eager` backend apart from eager."""
    if backend in PEERS:
        return backend
    if obstacle := startup.obstacle():
        raise UsageError(f"Lockstep can't compile here: {obstacle}")
    try:
        lockstep.compile(lambda: None, backend=backend)
    except (ValueError, ImportError) as error:
        raise UsageError(f"--backend: {error}, {TORCH_COMPILE!r} or {REDUCE_OVERHEAD!r}") from error
    return _LOCKSTEP + backend


def is_lockstep(runner: str) -> bool:
    return runner.startswith(_LOCKSTEP)


def compiles(runner: str) -> bool:
    return runner in PEERS or is_lockstep(runner)


def prepare(runner: str, training: Training | None, function: Callable[[Any], Any], *, same_dropout: bool) -> Runnable:
    """Make `function`, a method of `training` if there is one, run the runner's way.

    `same_dropout` asks for eager's random numbers from a runner that would otherwise draw its own.
    """
    if is_lockstep(runner):
        return _with_lockstep(function, runner.removeprefix(_LOCKSTEP))
    if runner in PEERS:
        from lockstep.tools.peer import with_torch_compile

        return with_torch_compile(training, function, same_dropout, cuda_graphs=runner == REDUCE_OVERHEAD)
    if runner == TUNED and training is not None:
        # The switch is in each group's settings, so the optimizer and its scheduler need not be built again.
        for group in training.optimizer.param_groups:
            if "fused" in group:
                group.update(fused=True, foreach=None)
    return Runnable(function)


def _with_lockstep(function: Callable[[Any], Any], backend: str) -> Runnable:
    compiled = lockstep.compile(function, backend=backend)

    def counters() -> Counters:
        stats = lockstep.stats(compiled)
        ran = stats.compiled and stats.graphs > 0
        return Counters(ran, stats.compilations, stats.graphs, len(stats.breaks), stats.kernels, stats.library_calls)

    return Runnable(compiled, counters)
