"""Prepares a lowered graph for a GPU: one memory for host and device values, and CUDA's own operators opened up."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from lockstep.graph import layout, schema, uses
from lockstep.graph.gpu import HostOp, Philox
from lockstep.graph.ir import Graph, Node, Op, Value
from lockstep.graph.loops import Loop, Scatter
from lockstep.graph.sizes import quotient
from lockstep.passes.emitter import Abilities
from lockstep.passes.terms import computing_dtype

aten = torch.ops.aten

_ATOMIC_SUMS = (torch.float32, torch.float64, torch.int32, torch.int64)
_WIDEST_LOAD = 16


def _accepts(node: Node) -> bool:
    """Scatters that can collide need atomic additions. Of colliding stores any one may win, as in eager on CUDA."""
    if not isinstance(node, Loop):
        return False
    if not (isinstance(node.action, Scatter) and node.can_collide()):
        return True
    combine, dtype = node.action.combine, node.action.target.dtype
    unordered = combine is None or (combine == "add" and dtype in _ATOMIC_SUMS)
    return unordered and not torch.are_deterministic_algorithms_enabled()


ABILITIES = Abilities(accepts=_accepts, enough_parts=256, fewest_band_rows=16, writes_parts=True)
"""A large GPU needs a few hundred blocks to be busy."""


def forget_devices(graph: Graph, device: torch.device) -> Graph:
    """The graph on new values that name no device, since all will live on `device`.

    So a copy between host and device is a plain copy, and arithmetic on step counts fuses like any other. Only a call
    that stays a library call needs to know what it had on the host.
    """
    moved = uses.renamed(graph, cache(lambda value: Value(value.dtype, value.size)))

    def marked(old: Node, new: Node) -> Node:
        on_host = tuple(view.value.device != device for view in old.views) if isinstance(old, Op) else ()
        if isinstance(new, Op) and any(on_host):
            return HostOp(new.op, new.args, new.kwargs, new.results, new.updates, new.where, on_host=on_host)
        return new

    return replace(moved, nodes=tuple(map(marked, graph.nodes, moved.nodes)))


def open_operators(graph: Graph, draws: Callable[[torch.dtype], bool]) -> Graph:
    """Turns dropout and cuDNN's batch norm into operators that have rules. `draws` says which dtypes' masks we can."""
    inputs = set(graph.tensors)
    nodes: list[Node] = []
    for node in graph.nodes:
        opened = None
        if type(node) is Op and not node.kwargs:
            if node.op is aten.native_dropout.default and node.args[0].value not in inputs:
                opened = _dropout(node, draws)  # an input's mask would depend on its address
            elif schema.name_of(node.op).startswith("cudnn_batch_norm"):
                opened = _batch_norm(node)
        nodes += opened or [node]
    return replace(graph, nodes=tuple(nodes))


def _dropout(node: Op, draws: Callable[[torch.dtype], bool]) -> list[Node] | None:
    (x, p, train), (result, mask) = node.args, node.results
    if train is False or type(p) is not float or not 0 < p < 1 or not x.numel or mask is None:
        return None
    lanes = _WIDEST_LOAD // x.dtype.itemsize
    steps = layout.walk(x, layout.memory_order(x.strides)).strides
    while lanes > 1 and (steps not in ((), (1,)) or quotient(x.offset, lanes) is None):
        lanes //= 2
    # ATen goes through memory in order when it loads several elements at once, and otherwise through the indices.
    in_memory_order = lanes > 1 and quotient(x.numel, 2) is not None
    if not (in_memory_order or layout.is_sequential(layout.walk(mask))) or not draws(x.dtype):
        return None
    dtype = computing_dtype(x.dtype)
    scale = 1 / (1 - p if dtype is torch.float64 else float(np.float32(1 - p)))
    scaled = Op(aten.native_dropout_backward.default, (x, mask, scale), {}, (result,), (), node.where)
    return [Philox(1 - p, dtype, lanes, mask.value, node.where), scaled]


def _batch_norm(node: Op) -> list[Node] | None:
    """cuDNN saves the same statistics as ATen. Where it also saves a workspace, both calls stay its own."""
    if node.op is aten.cudnn_batch_norm.default:
        *results, workspace = node.results
        if node.args[5] and workspace is not None and not workspace.numel:
            return [replace(node, op=aten.native_batch_norm.default, results=tuple(results))]
    elif node.op is aten.cudnn_batch_norm_backward.default:
        x, grad, *parameters, eps, workspace = node.args
        if not workspace.numel:
            args = (grad, x, *parameters, True, eps, [True] * 3)
            return [replace(node, op=aten.native_batch_norm_backward.default, args=args)]
    return None
