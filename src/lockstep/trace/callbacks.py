"""Targets of `Call` nodes that hand Python functions to torch.

A recording passes functions that enter the interpreter, and a replay passes ones that run the trace's regions.
PyTorch's own autograd decides when they run, in both.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from lockstep import torch_private

_HOOKS = "lockstep.hooks"
LATER_BACKWARD = "_lockstep_backward"  # on the `ctx` of a Function whose backward was not recorded: its real one


def runs_callback(node: Any) -> bool:
    """Whether running an autograd node would run one of a trace's callbacks."""
    if getattr(torch_private.function_of(node), "__module__", None) == __name__ and not hasattr(node, LATER_BACKWARD):
        return True
    return any(hook() is not None for hook in node.metadata.get(_HOOKS, ()))


def function_class(name: str, methods: Sequence[tuple[str, Any]]) -> Any:
    """A custom autograd Function that has these methods and class attributes."""
    members = {key: _static(key, value) if callable(value) else value for key, value in methods}
    return type(name, (torch.autograd.Function,), {**members, "__module__": __name__})


def apply_function(name: str, methods: Sequence[tuple[str, Any]], *args: Any) -> Any:
    return function_class(name, methods).apply(*args)


def _static(name: str, method: Callable[..., Any]) -> Any:
    """PyTorch inspects a method's signature, so it has to be a plain function."""
    if name in ("backward", "vjp"):
        return staticmethod(lambda ctx, *grads: getattr(ctx, LATER_BACKWARD, method)(ctx, *grads))
    return staticmethod(lambda *args: method(*args))


def save_in_batch(ctx: Any, method: str, *tensors: Any) -> None:
    """Under `vmap`, a Function's `ctx` is a wrapper that notes the batch dims of what it saves."""
    getattr(ctx, method)(*tensors)


class RandomState:
    """That of the default generators. There are none for GPUs until CUDA has been started."""

    def __init__(self) -> None:
        self._states = [(each, each.get_state()) for each in (torch.default_generator, *torch.cuda.default_generators)]

    def restore(self) -> None:
        for generator, state in self._states:
            generator.set_state(state)


def random_state() -> RandomState:
    return RandomState()


def set_random_state(state: RandomState) -> None:
    state.restore()


def checkpoint(function: Callable[..., Any], determinism_check: str, early_stop: bool, *args: Any) -> Any:
    """The form that is not reentrant. `function` has to preserve the random state itself."""
    from torch.utils.checkpoint import checkpoint

    options: Any = {"determinism_check": determinism_check, "early_stop": early_stop}
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False, **options)


def add_hook(owner: Any, method: str, hook: Callable[..., Any]) -> RemovableHandle:
    """`owner` is a tensor or an autograd node, and `method` is its way of registering the hook."""
    handle = getattr(owner, method)(hook)
    node: Any = owner.grad_fn if isinstance(owner, torch.Tensor) else owner
    if node is not None:
        node.metadata.setdefault(_HOOKS, []).append(weakref.ref(hook))
    return handle


class SwappedHooks:
    def __init__(self, table: dict[int, Any], originals: dict[int, Any]) -> None:
        self._table, self._originals = table, originals

    def remove(self) -> None:
        """Put the originals back, except any that has removed itself meanwhile."""
        for key in self._originals.keys() & self._table.keys():
            if self._originals[key] is None:
                del self._table[key]
            else:
                self._table[key] = self._originals[key]
        self._originals = {}


def swap_hooks(leaf: torch.Tensor, kind: str, hooks: Sequence[Callable[..., Any]]) -> SwappedHooks:
    """Put `hooks` in the place of those in a leaf's table named `kind`. A stand-in has none, and gets them."""
    originals = dict(getattr(leaf, kind) or {})
    if not originals:
        originals = {getattr(leaf, torch_private.TENSOR_HOOKS[kind])(hook).id: None for hook in hooks}
    getattr(leaf, kind).update(zip(originals, hooks, strict=True))
    return SwappedHooks(getattr(leaf, kind), originals)


def remove_hooks(handle: RemovableHandle | SwappedHooks) -> None:
    handle.remove()
