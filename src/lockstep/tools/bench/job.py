"""What one process is asked to measure."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from lockstep.tools.bench.workloads import Source, Workload, build
from lockstep.tools.runners import WARM_UP_STEPS
from lockstep.tools.training import AMP_DTYPES


@dataclass(frozen=True)
class Mode:
    """How every model of a benchmark is run. Figures compare only within one mode."""

    inference: bool = False
    amp: str | None = None
    device: str = "cpu"

    def build(self, make: Callable[[], Any], *, float64: bool = False) -> Workload:
        amp = AMP_DTYPES[self.amp] if self.amp and not float64 else None
        return build(make, torch.device(self.device), amp, inference=self.inference, float64=float64)

    @property
    def warm_up_steps(self) -> int:
        """On a GPU, graphs are captured a few steps after the code is compiled."""
        return WARM_UP_STEPS + (0 if torch.device(self.device).type == "cpu" else 7)

    def __str__(self) -> str:
        return f"{'inference' if self.inference else 'training'} {self.amp or 'fp32'} {torch.device(self.device).type}"


@dataclass(frozen=True)
class Job:
    source: Source
    runner: str
    mode: Mode
