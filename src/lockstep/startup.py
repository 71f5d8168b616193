"""Finds out, once, whether Lockstep can compile in this process. If it can't, everything runs eagerly.

This module loads with the standard library alone, so that it can say what else doesn't.
"""

from __future__ import annotations

import html
import importlib
import os
import platform
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from lockstep.errors import EagerWarning, GraphBreak, Location, Unsupported, in_one_line, is_strict, is_users_file


class Obstacle(NamedTuple):
    reason: str
    remedy: str
    error: Exception

    def __str__(self) -> str:
        return f"{self.reason}. {self.remedy}"


class Check(NamedTuple):
    """`run` raises `Unsupported` with the whole reason, or any other error, which then follows `failure`."""

    title: str
    run: Callable[[], object]
    failure: str
    remedy: str


def _system() -> None:
    if platform.system() == "Windows":
        raise Unsupported("llvmlite has no JITLink on Windows, and generated code is loaded with it")


def _python() -> None:
    from lockstep.capture.interpreter.opcodes import NEWEST_VERSION, VERSION

    if VERSION > NEWEST_VERSION:
        raise Unsupported(f"Python is newer than {'.'.join(map(str, NEWEST_VERSION))}")
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise Unsupported("this build of Python is free-threaded, and the native guards count on the GIL")
    if not importlib.import_module("lockstep.capture.values").CAN_COPY_INTS:
        raise Unsupported("this build of Python lays out its integers in an unknown way")


def _load(*modules: str) -> Callable[[], object]:
    return lambda: list(map(importlib.import_module, modules))


def _check_in(module: str) -> Callable[[], object]:
    return lambda: importlib.import_module(module).check()


_OTHER_TORCH = "Use a release of PyTorch that Lockstep's docs/install.md lists, or a newer Lockstep."
CHECKS = (
    Check("system", _system, "the system is not known", "Use Linux, which WSL provides, or macOS."),
    Check("Python", _python, "this Python can't be interpreted", "Use a release of CPython that Lockstep supports."),
    Check("PyTorch", _load("torch"), "PyTorch can't be imported", "Install it again."),
    Check("NumPy", _load("numpy"), "NumPy can't be imported", "Install it again."),
    Check("private names", _load("lockstep.torch_private"), "{torch} lacks a name that Lockstep uses", _OTHER_TORCH),
    Check("libtorch", _check_in("lockstep.native.symbols"), "libtorch_cpu can't be loaded", _OTHER_TORCH),
    Check("LLVM", _check_in("lockstep.native.jit"), "LLVM can't load machine code", "Install llvmlite again."),
    Check(
        "compiler",
        _load("lockstep.compiler", "lockstep.program.pipeline"),
        "the compiler can't be imported with {torch}",
        "Install the versions that Lockstep's docs/install.md lists, or a newer Lockstep.",
    ),
)


def run_checks() -> Iterator[tuple[Check, Obstacle | None]]:
    """Each check counts on those before it, so they stop at the first that fails."""
    for check in CHECKS:
        try:
            check.run()
        except Exception as error:
            failure = check.failure.format(torch=f"PyTorch {getattr(sys.modules.get('torch'), '__version__', '')}")
            reason = error.reason if isinstance(error, Unsupported) else f"{failure} ({in_one_line(error)})"
            yield check, Obstacle(reason, check.remedy, error)
            return
        yield check, None


@cache
def obstacle() -> Obstacle | None:
    return next((found for _, found in run_checks() if found), None)


def known_obstacle() -> Obstacle | None:
    """Runs no check, so it imports nothing."""
    return obstacle() if obstacle.cache_info().currsize else None


def can_compile(options: Mapping[str, Any]) -> bool:
    """`options` are those of `lockstep.compile`. The first False comes with a warning."""
    if (found := obstacle()) is None:
        return True
    if options.get("fullgraph") or is_strict():
        kind = GraphBreak if options.get("fullgraph") else RuntimeError
        raise kind(f"Lockstep can't compile here: {found}") from found.error
    _warn_once(str(found))
    return False


@cache
def _warn_once(text: str) -> None:
    callers = (Location(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
    where = next((each for each in callers if is_users_file(each.file)), Location("<lockstep>", 0))
    warnings.warn_explicit(f"Lockstep runs everything eagerly: {text}", EagerWarning, where.file, where.line)


class NothingCompiled(str):
    """Stands in for an `Explanation`, which needs the compiler."""

    def save(self, path: str | os.PathLike[str]) -> None:
        page = f"<!doctype html>\n<meta charset=utf-8>\n<title>Lockstep</title>\n<p>{html.escape(self)}</p>\n"
        Path(path).write_text(page, encoding="utf-8", errors="replace")
