"""What is kept of a run. The fields' names are those of `result.json`."""

from __future__ import annotations

from dataclasses import dataclass, field
from statistics import median

from lockstep.tools.runners import WARM_UP_STEPS, Counters


@dataclass(frozen=True)
class Evaluation:
    loss: float
    accuracy: float
    ran_compiled: bool


@dataclass
class Record:
    """The lists have an entry for each step. The counts that follow them are those of the last step."""

    runner: str
    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    compilations: list[int] = field(default_factory=list)
    ran_compiled: list[bool] = field(default_factory=list)
    graphs: int | None = None
    breaks: int | None = None
    kernels: int | None = None
    library_calls: int | None = None
    evaluation: Evaluation | None = None
    error: str | None = None

    def add(self, loss: float, grad_norm: float, seconds: float, counters: Counters) -> None:
        self.losses.append(loss)
        self.grad_norms.append(grad_norm)
        self.seconds.append(seconds)
        self.compilations.append(counters.compilations - sum(self.compilations))
        self.ran_compiled.append(counters.compiled)
        self.graphs, self.breaks = counters.graphs, counters.breaks
        self.kernels, self.library_calls = counters.kernels, counters.library_calls

    def keep(self, steps: int) -> None:
        """Drop what an interrupted round added."""
        for series in (self.losses, self.grad_norms, self.seconds, self.compilations, self.ran_compiled):
            del series[steps:]

    @property
    def step_seconds(self) -> float | None:
        steady = self.seconds[WARM_UP_STEPS:]
        return median(steady) if steady else None

    @property
    def compile_seconds(self) -> float | None:
        """The time of the steps that recorded or compiled, beyond that of as many steady steps."""
        steady = self.step_seconds
        if steady is None or not any(self.ran_compiled):
            return None
        steps = zip(self.seconds, self.compilations, self.ran_compiled, strict=True)
        return max(0.0, sum(seconds - steady for seconds, new, compiled in steps if new or not compiled))

    @property
    def recompilations(self) -> int:
        return sum(self.compilations[WARM_UP_STEPS:])

    def speedup(self, eager: Record) -> float | None:
        """The median over steps of eager's time over this run's. The two are taken moments apart."""
        ratios = [theirs / ours for theirs, ours in zip(eager.seconds, self.seconds, strict=False)][WARM_UP_STEPS:]
        return median(ratios) if ratios else None
