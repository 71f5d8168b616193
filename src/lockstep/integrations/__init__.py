"""Adapters to other libraries. `transformers` and `accelerate` are public, and the rest work behind the scenes."""

from __future__ import annotations

import importlib
from types import ModuleType

from lockstep import startup

if not startup.obstacle():
    from lockstep.integrations import _monitors  # noqa: F401  (importing it registers its rules)


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise ImportError(f'this integration needs {module}: pip install "torch-lockstep[{extra}]"') from error
