"""What `lockstep.verify` raises."""

from __future__ import annotations

from pathlib import Path

from lockstep.errors import Location


class CannotVerify(RuntimeError):
    """The step has an effect that can't be undone, or never ran compiled. Everything is as it was."""


class Mismatch(AssertionError):
    """Compiled and eager disagree. `stage` is "capture", "lower", "fuse" or, for any other backend, "backend".

    `kernel`, `where` and `script` are None where they could not be found.
    """

    def __init__(
        self,
        differences: list[str],
        stage: str,
        kernel: str | None = None,
        where: Location | None = None,
        script: Path | None = None,
    ) -> None:
        super().__init__(differences, stage, kernel, where, script)
        self.differences = differences
        self.stage = stage
        self.kernel = kernel
        self.where = where
        self.script = script

    def __str__(self) -> str:
        more = len(self.differences) - 5
        facts = {"first stage": self.stage, "first kernel": self.kernel, "your line": self.where, "script": self.script}
        return "\n".join(
            [
                "the compiled step differs from eager",
                *(f"  {name}: {fact}" for name, fact in facts.items() if fact is not None),
                *(f"  {difference}" for difference in self.differences[:5]),
                *([f"  and {more} more"] if more > 0 else []),
            ]
        )
