"""The exceptions and the warning that cross stage boundaries, and how a fault in Lockstep itself is reported."""

from __future__ import annotations

import logging
import math
import os
import re
import sysconfig
import traceback
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

_TORCH = getattr(find_spec("torch"), "submodule_search_locations", None) or ()  # a source build is in no site-packages
_LIBRARY_FOLDERS = tuple(
    os.path.join(folder, "")
    for folder in (os.path.dirname(__file__), *_TORCH, *map(sysconfig.get_path, ("stdlib", "scripts")))
)
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")


@dataclass(frozen=True, slots=True)
class Location:
    """A line of the program being compiled. For a library's line, `origin` is the user's line that led to it."""

    file: str
    line: int
    origin: Location | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def brief(self) -> str:
        """With the path from the folder of installed packages, or from the working directory. Line 0 is left out."""
        text = _INSTALLED.sub("", str(self)).removesuffix(":0")
        try:
            return text.removeprefix(os.getcwd() + os.sep)
        except OSError:  # the directory has been removed
            return text


def is_users_file(file: str) -> bool:
    """False for the standard library, installed packages, PyTorch and Lockstep."""
    return not (file.startswith((*_LIBRARY_FOLDERS, "<frozen", "<lockstep")) or _INSTALLED.match(file))


class GraphBreak(RuntimeError):
    """Raised under `fullgraph=True` where part of the call would have run eagerly."""


class EagerWarning(UserWarning):
    """Part of a compiled call runs eagerly. The message names the line and the cause."""


class OverBudget(RuntimeError):
    """No program was found within `memory_budget`. `least` is the smallest budget, in bytes, that has one."""

    def __init__(self, budget: int, least: int) -> None:
        super().__init__(budget, least)
        self.budget = budget
        self.least = least

    def __str__(self) -> str:
        power = min(int(math.log10(self.least)) // 3, 4)
        amount = f"{self.least / 1000**power:g}{('B', 'KB', 'MB', 'GB', 'TB')[power]}"
        return f'the step does not fit in its memory budget. The least that it needs is memory_budget="{amount}"'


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


class Unsupported(Exception):
    """A backend can't compile a trace. The caller runs that code eagerly and reports the reason."""

    def __init__(self, reason: str, where: Location | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.where = where


class UnsupportedAtAnySize(Unsupported):
    """Compiling for the recorded sizes would work, but would cost too much to repeat for each size."""


class Rerun(Exception):
    """A program stopped before its commit point, so nothing visible has changed, the random state included.

    The caller runs the same code again in the interpreter, which takes the other branch or raises eager's error.
    `check` is the number of the trace's `Check` that failed, counted in trace order, or None for any other cause.
    """

    def __init__(self, reason: str, check: int | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.check = check


class Misfit(Rerun):
    """Some sizes or strides are outside what a program was compiled for. `where` is set if they depend on data."""

    def __init__(self, reason: str, where: Location | None = None) -> None:
        super().__init__(reason)
        self.where = where


def is_strict() -> bool:
    return os.environ.get("LOCKSTEP_STRICT", "0").lower() not in ("", "0", "false", "no", "off")


def in_one_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def in_place_of(error: BaseException, reason: str) -> str:
    """Returns `reason`. PyTorch's own message often describes nothing in the user's code, so it is only logged."""
    logging.getLogger("lockstep.breaks").debug("%s", reason, exc_info=error)
    return reason


def describe_fault(fault: Exception) -> str:
    """The reason to give for falling back after a fault in Lockstep. Under LOCKSTEP_STRICT, raises the fault."""
    if is_strict():
        raise fault
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(fault.__traceback__)]
    owner = getattr(fault, "obj", None)  # what lacks the attribute
    home = owner.__name__ if isinstance(owner, ModuleType) else type(owner).__module__
    is_missing = isinstance(fault, ImportError) or (isinstance(fault, AttributeError) and home.startswith("torch"))
    if is_missing and any(str(name).startswith(("lockstep.torch_private", "torch._ops")) for name in modules[-1:]):
        return in_place_of(fault, f"this PyTorch lacks a name that Lockstep uses ({in_one_line(fault)})")
    from_torch = isinstance(fault, RuntimeError) or any(str(name).startswith("torch") for name in modules[-1:])
    return in_place_of(fault, f"an internal fault ({type(fault).__name__ if from_torch else in_one_line(fault)})")
