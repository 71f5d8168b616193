"""Autograd's nodes and engine, custom Functions and checkpointing."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch

from lockstep.torch_private._check import check_names
from lockstep.torch_private.operators import Operator


def is_python_node(node: Any) -> bool:
    return isinstance(node, torch._C._FunctionBase) and not hasattr(node, "counts_as_native")


def unhooked_saved_tensors(node: Any) -> Iterator[tuple[Any, torch.Tensor]]:
    """What a native node has saved, each with the slot that takes hooks. A stale or freed tensor is left out."""
    for name in () if isinstance(node, torch._C._FunctionBase) else _saved_names(node.__class__):
        with contextlib.suppress(RuntimeError):
            slots = getattr(node, f"_raw{name}")
            is_list = isinstance(slots, tuple)
            if all(slot.unpack_hook is None for slot in (slots if is_list else (slots,))):
                pairs = zip(slots, getattr(node, name), strict=True) if is_list else [(slots, getattr(node, name))]
                yield from (pair for pair in pairs if pair[1] is not None)


@cache
def _saved_names(kind: type) -> list[str]:
    return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]


def count_as_native(node: Any) -> None:
    """For the node of one of lowering's own Functions, whose backward only calls operators on what it saved."""
    node.counts_as_native = True


def leaf_of(node: Any) -> torch.Tensor | None:
    return node.variable if type(node) is torch._C._functions.AccumulateGrad else None


def next_sequence_number() -> int:
    """Autograd numbers the nodes that a thread makes, in order."""
    return torch.autograd._get_sequence_nr()


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def gradient_metadata(node: Any, number: int) -> tuple[tuple[int, ...], torch.dtype, torch.device]:
    metadata = node._input_metadata[number]
    return tuple(metadata.shape), metadata.dtype, metadata.device


def backward_keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def saves_tensors(node: Any) -> bool:
    return any(name.startswith("_raw_saved_") for name in dir(node))


def run_node(node: Any, number: int, gradient: torch.Tensor) -> None:
    """Run one autograd node on the gradient for one of its call's results. This frees nothing."""
    if isinstance(node, torch._C._FunctionBase):  # it can't be called, but raises in the same way for this
        list(node.saved_tensors)
    else:
        node(*(gradient if each == number else None for each in range(len(node._input_metadata))))


def says_saved_tensor_is_lost(error: Exception) -> bool:
    """Autograd has no type of exception for a saved tensor that has been freed or overwritten."""
    return "a second time" in str(error) or "modified by an inplace operation" in str(error)


FunctionContext = torch._C._FunctionBase
SAVED, DIRTY, MATERIALIZES = "to_save", "dirty_tensors", "materialize_grads"
CONTEXT_STATE = (SAVED, DIRTY, MATERIALIZES, "saved_for_forward", "non_differentiable", "output_grad_dtypes")
OPERATOR_AUTOGRAD = ("_setup_context_fn", "_backward_fn")

CHECKPOINT_EARLY_STOP, CHECKPOINT_DEBUG = "_enable_checkpoint_early_stop", "_checkpoint_debug_enabled"
allows_reentrant_checkpoint = torch.autograd._is_checkpoint_valid

push_saved_tensor_hooks = torch._C._autograd._push_saved_tensors_default_hooks
running_node = torch._C._current_autograd_node
pop_saved_tensor_hooks = torch._C._autograd._pop_saved_tensors_default_hooks


class _Identity(torch.autograd.Function):
    forward = staticmethod(lambda value: value)
    setup_context = staticmethod(lambda ctx, inputs, output: None)


@cache
def apply_takes_keywords() -> bool:
    """In PyTorch 2.11, a custom Function's `apply` raises if it is given any."""
    with contextlib.suppress(TypeError), torch._C._DisableFuncTorch():
        return _Identity.apply(value=True)
    return False


def function_of(node: Any) -> type | None:
    return getattr(node, "_forward_cls", None)


def offer_no_grad_buffers(function: Any) -> None:
    """Make a Function's `ctx.input_grad_buffers`, where PyTorch has that, say None for each of `needs_input_grad`."""
    if hasattr(context := function._backward_cls, "input_grad_buffers"):
        context.input_grad_buffers = property(lambda ctx: (None,) * len(ctx.needs_input_grad))


def is_wanted(node: Any) -> bool:
    """Whether the backward under way has any use for a gradient that is sent to this node."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # its answer for a leaf whose gradient `autograd.grad` was asked for
        return True


def registered_autograd(op: Operator) -> Any:
    """The object that holds a custom operator's Python backward under `OPERATOR_AUTOGRAD`, or None."""
    return torch._library.custom_ops.OPDEFS.get(op.name())


def stop_recomputation() -> Exception:
    return sys.modules["torch.utils.checkpoint"]._StopRecomputationError()


def stops_recomputation(error: BaseException) -> bool:
    return type(error).__name__ == "_StopRecomputationError" and type(error) is type(stop_recomputation())


def before_backward(notify: Callable[[], None]) -> None:
    """`torch.autograd.backward` and `grad` both start with this helper."""
    helper = torch.autograd._tensor_or_tensors_to_tuple

    def notifying(*args: Any) -> Any:
        notify()
        return helper(*args)

    torch.autograd._tensor_or_tensors_to_tuple = notifying  # type: ignore[assignment]


check_names((FunctionContext, (SAVED, DIRTY, MATERIALIZES, "_sequence_nr", "_input_metadata")))
