"""How an `nn.Module` is called, and where it keeps its members and hooks."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from lockstep.torch_private._check import check_names

COMPILED_CALL, PLAIN_CALL = "_compiled_call_impl", "_call_impl"  # attributes of nn.Module
FORWARD_HOOKS = "_forward_hooks"
MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
IS_REPLICA = "_is_replica"  # set on the copies that DataParallel makes of a module


def only_finds_members(function: Any) -> bool:
    """Whether it is the stock `Module.__getattr__`, which looks in each of `MODULE_MEMBERS` and otherwise raises."""
    code = function.__code__ if type(function) is FunctionType else None
    if code is None or code.co_qualname != "Module.__getattr__" or code.co_consts[1:4] != MODULE_MEMBERS:
        return False
    return code.co_names == ("__dict__", "AttributeError", "type", "__name__")


MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__


def before_module_call(get: Callable[..., None]) -> None:
    """Each call starts by looking for a compiled one. `get` becomes the `__get__` of the default, which is None."""
    setattr(torch.nn.Module, COMPILED_CALL, type("NoCompiledCall", (), {"__get__": get})())


def may_have_parameters(module: torch.nn.Module) -> bool:
    return bool(vars(module).get("_parameters") or vars(module).get("_modules"))


check_names((torch.nn.Module(), (COMPILED_CALL, PLAIN_CALL, FORWARD_HOOKS, *MODULE_MEMBERS)))
