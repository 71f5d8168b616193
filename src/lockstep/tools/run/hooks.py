"""Connects a run to torch, the compiler, the trainers and child processes, each once the script has imported it."""

from __future__ import annotations

import functools
import importlib
import logging
import runpy
import sys
from pathlib import Path
from typing import Any

from lockstep import startup
from lockstep.tools.run import imports, probes
from lockstep.tools.run.state import this_run

_LIGHTNING = ("lightning.pytorch.strategies.strategy", "pytorch_lightning.strategies.strategy")


def install(options: dict[str, Any], main_module: str | None = None) -> None:
    this_run.options = options
    imports.install(main_module)
    imports.when_imported("lockstep.torch_private", _connect_torch)  # which may be what is importing torch
    imports.when_imported("torch", _load_private_names)
    imports.when_imported("lockstep.wrappers", _connect_compiler)
    for name in ("transformers.trainer", *_LIGHTNING):
        imports.when_imported(name, functools.partial(_adopt, name))
    imports.when_imported("multiprocessing.spawn", lambda: _connect_children(main_module))


def _load_private_names() -> None:
    try:
        importlib.import_module("lockstep.torch_private")
    except Exception:
        if startup.can_compile(this_run.options):
            raise


def _adopt(module: str) -> None:
    if startup.can_compile(this_run.options):
        from lockstep.integrations import _automatic

        if module in _LIGHTNING:
            _automatic.adopt_lightning(sys.modules[module], this_run.options)
        else:
            _automatic.adopt_trainers(this_run.options)


def _connect_torch() -> None:
    import torch

    from lockstep.tools.run import watch

    watch.start()
    dynamo = torch.compile

    @functools.wraps(dynamo)
    def compile(model: Any = None, **options: Any) -> Any:
        caller = str(sys._getframe(1).f_globals.get("__name__"))
        if options.get("disable") or (caller.startswith("torch.") and caller != torch.nn.Module.__module__):
            return dynamo(model, **options)  # PyTorch's own uses, as in `torch.cond`, need Dynamo
        if not startup.can_compile(this_run.options):
            return dynamo(model, **options)
        from lockstep.tools.run.torch_compile import compile_for_script

        return compile_for_script if model is None else compile_for_script(model)

    torch.compile = compile


def _connect_compiler() -> None:
    from lockstep import wrappers
    from lockstep.capture.journal import Journal

    Journal.warns = False  # the summary says it all
    log = logging.getLogger("lockstep")  # which stays out of the script's own log, whatever level that is set to
    log.propagate = False
    log.setLevel(logging.WARNING)
    wrappers.on_new_dispatcher.append(this_run.dispatchers.append)
    hide_from_capture()


def hide_from_capture() -> None:
    """Code that is being recorded is in a step already, so it has nothing to report and no span to run."""
    from lockstep.capture.registry import rule
    from lockstep.capture.values import BY_IDENTITY
    from lockstep.tools.run import watch

    BY_IDENTITY.add(probes.Statement)
    rule(watch.on_module, watch.on_step)(lambda *_: None)
    rule(probes.Statement.skips)(lambda *_: False)


def _connect_children(main_module: str | None) -> None:
    """A spawned process unpickles this dict before it loads the script."""
    spawn: Any = sys.modules["multiprocessing.spawn"]
    plain_data = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: plain_data(name) | {"lockstep": _Child(main_module)}


class _Child:
    def __init__(self, main_module: str | None) -> None:
        self._main_module = main_module

    def __reduce__(self) -> Any:
        return _start_child, (this_run.options, self._main_module)


def _start_child(options: dict[str, Any], main_module: str | None) -> None:
    from lockstep.tools.run import summary

    install(options, main_module)
    summary.print_at_exit(None, is_child=True)
    loader: Any = runpy
    plain_code_of = loader._get_code_from_file

    def prepared_code_of(*args: Any) -> Any:
        """Before Python 3.12.4 or so, the file's name comes with the code."""
        found = plain_code_of(*args)
        code = imports.prepare_script(Path(args[-1]).read_bytes(), found[0] if type(found) is tuple else found)
        return (code, found[1]) if type(found) is tuple else code

    loader._get_code_from_file = prepared_code_of
