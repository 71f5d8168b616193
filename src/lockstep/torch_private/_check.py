"""Looks up private names at import. In the middle of a call it would be too late to find one missing."""

from __future__ import annotations

import dis
import sys
from operator import attrgetter
from types import CodeType, ModuleType
from typing import Any

_LOADED_ON_DEMAND = ("_dynamo", "_guards")
_IN_SOME_BUILDS = ("distributed", "_cuda", "_CUDA", "_has_Standard_Deleter", "_free_And_Remove_DeleterFn")


def check_names(*attributes: tuple[object, tuple[str, ...]]) -> None:
    """Each module of this package ends with a call. Raises for a missing name that the module's code uses.

    The code doesn't show what an object's attributes are read from, so `attributes` lists those with an example owner.
    """
    caller = sys._getframe(1)
    _look_up_names(caller.f_code, caller.f_globals)
    for owner, names in attributes:
        attrgetter(*names)(owner)


def _look_up_names(code: CodeType, variables: dict[str, Any]) -> None:
    """Follows each dotted name that starts at a module. A name that the code also has as a string is optional."""
    owner = None
    for step in dis.get_instructions(code):
        name = step.argval
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(owner, ModuleType):
            is_optional = name in code.co_consts or name.startswith(_LOADED_ON_DEMAND + _IN_SOME_BUILDS)
            owner = None if is_optional else getattr(owner, name)
        else:
            owner = variables.get(name) if step.opname == "LOAD_GLOBAL" else None
        if isinstance(name, CodeType):
            _look_up_names(name, variables)
