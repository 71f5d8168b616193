"""Starts a script or a module as `python` does."""

from __future__ import annotations

import builtins
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from lockstep.amounts import bytes_in, check_interval
from lockstep.tools.run import hooks, imports, summary, tracebacks
from lockstep.tools.usage import UsageError

_launchers: list[ModuleType] = []  # the `__main__` that is running this, which must outlive its place in `sys.modules`


def load(argv: Sequence[str], is_module: bool, options: dict[str, Any], report: Path | None) -> Callable[[], None]:
    """Checks the input, and returns what runs the script. Its exceptions are for Python itself to report."""
    if not argv:
        raise UsageError("name a script, as in `lockstep run train.py`, or a module after -m")
    if report and (report.is_dir() or not report.absolute().parent.is_dir()):
        raise UsageError(f"--report needs a file in a folder that exists, not {report}")
    try:
        bytes_in(options.get("memory_budget", 1))
        check_interval(options.get("check"))
    except ValueError as error:
        raise UsageError(str(error).replace("memory_budget", "--memory-budget")) from None
    target = argv[0]
    is_folder = not is_module and pkgutil.get_importer(target) is not None  # or a zip file
    source = None if is_module or is_folder else Path(target).read_bytes()

    def run() -> None:
        _launchers.append(sys.modules["__main__"])
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update({"__annotations__": {}} if sys.version_info < (3, 14) else {}, __builtins__=builtins)
        sys.argv[:] = ["-m" if is_module else target, *argv[1:]]
        path = os.path.join(os.getcwd(), target)
        if not sys.flags.safe_path:
            sys.path[0] = os.getcwd() if is_module else path if is_folder else os.path.dirname(os.path.realpath(path))
        elif is_folder:
            sys.path.insert(0, path)
        hooks.install(options, target if is_module else None)
        summary.print_at_exit(report and report.absolute())
        try:
            if source is None:
                runpy._run_module_as_main(target if is_module else "__main__", is_module)  # type: ignore[attr-defined]
            else:
                vars(main).update(__loader__=SourceFileLoader("__main__", path), __file__=path, __cached__=None)
                exec(imports.prepare_script(source, compile(source, path, "exec", dont_inherit=True)), vars(main))
        except BaseException as error:
            _report_as_pythons(error)
            raise

    return run


def _report_as_pythons(error: BaseException) -> None:
    """By the time that Python calls the hook, the traceback has the launcher's frames too."""
    hook, first = sys.excepthook, error.__traceback__
    shown = tracebacks.without_lockstep(error, first and first.tb_next)

    def show(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
        sys.excepthook, sys.last_traceback = hook, shown
        hook(kind, error.with_traceback(shown), shown)

    sys.excepthook = show
