"""Decides which operators from outside ATen can be nodes of a trace.

A program calls an operator's kernel for the device on every run, but only for the sake of its results. Whatever the
dispatcher runs before that kernel is run once, by lowering.
"""

from __future__ import annotations

from typing import Any

from lockstep import torch_private

_RUN_BY_LOWERING = ("CompositeImplicitAutograd", "Autograd", "Autocast", "ADInplaceOrView")


def obstacle_to_tracing(op: Any) -> str | None:
    """Why a call has to run natively. `op` is an operator, or a packet of all its overloads."""
    is_packet = type(op) is torch_private.OperatorPacket
    for overload in [getattr(op, name) for name in op.overloads()] if is_packet else [op]:
        schema = torch_private.schema_of(overload)
        if not (schema.returns or schema.is_mutable) or torch_private.is_declared_effectful(overload):
            return "is called for its side effects, which have to come in their turn"
        keys = torch_private.keys_with_python_kernels(overload)
        if any(key.startswith(_RUN_BY_LOWERING) for key in keys):
            return "is composed in Python, which may read or change anything on each call"
    return None
