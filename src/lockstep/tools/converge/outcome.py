"""All the runs of one `converge` command, and the verdict on them."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from lockstep.tools.converge import verdict
from lockstep.tools.converge.record import Record


@dataclass
class Outcome:
    """`loss_before` and `loss_after` are eager's, on the first training batches with dropout off."""

    eager: Record
    perturbed: Record
    compiled: list[Record]
    steps: int = 0
    loss_before: float | None = None
    loss_after: float | None = None
    interrupted: bool = False

    @property
    def problems(self) -> list[str]:
        problems = [line for run in self.compiled for line in verdict.judge(self.eager, self.perturbed, run)]
        if self.eager.error:
            problems.append(f"Eager training failed {self.eager.error}")
        if self.loss_before is not None and self.loss_after is not None and not self.loss_after < self.loss_before:
            problems.append(
                f"The loss did not fall, even in eager: from {self.loss_before:.5g} to {self.loss_after:.5g}. "
                "Try another --lr or more --steps."
            )
        return problems

    @property
    def verdict(self) -> str:
        return "interrupted" if self.interrupted else "failed" if self.problems else "passed"

    def largest_gap(self, run: Record) -> float | None:
        """The largest relative difference from eager's loss."""
        return max(verdict.gaps(self.eager.losses, run.losses).tolist(), default=None)

    def as_json(self) -> dict[str, Any]:
        first, *others = (self._run_as_json(run) for run in self.compiled)
        return {
            "verdict": self.verdict,
            "problems": self.problems,
            "loss_before": self.loss_before,
            "loss_after": self.loss_after,
            "eager": self._run_as_json(self.eager),
            "perturbed": self._run_as_json(self.perturbed),
            "compiled": first,
            "also_compiled": others,
        }

    def _run_as_json(self, run: Record) -> dict[str, Any]:
        parting = verdict.first_parting(self.eager, self.perturbed, run)
        return asdict(run) | {
            "largest_gap": self.largest_gap(run),
            "parts_at_step": parting[0] if parting else None,
            "speedup": run.speedup(self.eager),
            "compile_seconds": run.compile_seconds,
        }
