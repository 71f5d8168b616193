"""What a `converge` run was asked to do, with the defaults that depend on other choices."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from lockstep.tools.runners import WARM_UP_STEPS
from lockstep.tools.usage import UsageError

SMALL_BERT = "small-bert"
ROW_LENGTH = {"pretrain": 64, "finetune": 48}
_BATCH_SIZE = {"pretrain": 32, "finetune": 16}


@dataclass(frozen=True)
class Settings:
    task: str = "pretrain"
    model: str = SMALL_BERT
    data: Path | None = None
    text_column: str | None = None
    label_column: str | None = None
    steps: int = 500
    batch_size: int | None = None
    optimizer: str = "adamw"
    lr: float | None = None
    backends: tuple[str, ...] = ("fuse",)
    amp: str | None = None
    device: str = "cpu"
    seed: int = 0

    def __post_init__(self) -> None:
        if self.steps <= WARM_UP_STEPS:
            raise UsageError(f"--steps must be at least {WARM_UP_STEPS + 1}: the first steps record and compile")
        if self.data is None and (self.text_column or self.label_column):
            raise UsageError("--text-column and --label-column describe a file. Give it with --data")
        if self.label_column and self.task != "finetune":
            raise UsageError("--label-column is for --task finetune")

    @property
    def rows(self) -> int:
        return self.batch_size or _BATCH_SIZE[self.task]

    def learning_rate(self, pretrained: bool) -> float:
        """Trained weights take much smaller steps than random ones, and SGD much larger steps than Adam."""
        if self.lr is not None:
            return self.lr
        if self.optimizer == "sgd":
            return 2e-3 if pretrained else 5e-2
        return 3e-5 if pretrained else 1e-3 if self.task == "pretrain" else 3e-4
