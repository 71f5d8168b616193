"""Lets `backward()` join the trace when everything that it will run is in the trace too."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from lockstep import torch_private
from lockstep.capture.contents import items_of
from lockstep.capture.expressions import Apply, Label, List
from lockstep.capture.policy import Hint, Kind
from lockstep.capture.registry import Break, rule
from lockstep.capture.tensors.inputs import hook_finders
from lockstep.capture.tensors.job import reduced_by_ddp
from lockstep.capture.tensors.operations import record
from lockstep.capture.tensors.recording import TensorRecording

_MOST_ROUNDS = 17  # of a loop around `backward` in one trace; fewer are taken for gradient accumulation


@rule(torch.autograd.backward)
def _backward(rec: TensorRecording, backward: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if rec.job is not None and reduced_by_ddp(_all_leaves(tensors)):
        raise Break("DistributedDataParallel reduces gradients during this backward, which runs as compiled pieces")
    if not rec.thread.setting(torch_private.enforces_grad_layout):
        raise Break("the layout of gradients is not being enforced")
    for leaf in _leaves(rec, tensors):
        rec.entry_grad(leaf)
    record(rec, backward, tensors, *args, **kwargs)
    where, policy, hint = (
        rec.attempt.where(),
        rec.attempt.policy,
        Hint(Kind.NO_TRAINING_LOOP),
    )  # the recorder then looks for the loop
    rec.backward_calls[where] += 1
    if rec.backward_calls[where] == _MOST_ROUNDS and policy.may_break and hint not in policy.hints:
        rec.attempt.abandon("each round of this loop is a training step, and is compiled on its own", hint)


@rule(torch.autograd.grad)
def _grad(rec: TensorRecording, grad: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("is_grads_batched"):
        raise Break("batched gradients are not supported")
    _leaves(rec, outputs)
    return record(rec, grad, outputs, *args, **kwargs)


def _leaves(rec: TensorRecording, roots: Any) -> list[torch.Tensor]:
    if rec.inputs.new_data:
        raise Break("backward may read a tensor whose data has just been set")
    roots = items_of(rec, roots) if type(roots) in (list, tuple) else [roots]
    for root in roots:
        rec.trace.variable(root)
    leaves = [root for root in roots if root.is_leaf]
    for node in _nodes([root.grad_fn for root in roots]):
        leaf = torch_private.leaf_of(node)
        if node in rec.inputs.earlier_nodes or (leaf is not None and not rec.trace.knows(leaf)):
            raise Break("backward reaches a graph that was built before an earlier break, or outside the call")
        if torch_private.is_python_node(node):
            raise Break(f"backward runs {node.name()}, which is written in Python")
        if leaf is not None:
            leaves.append(leaf)
    for find, place in hook_finders().items():
        if find(leaves):
            hooked = next(leaf for leaf in leaves if find([leaf]))
            if (ref := rec.outside.get(id(hooked))) is not None:  # so that this break ends when the hook is removed
                rec.guards.expect(Apply(find, List(ref)), True, Label("the presence of a hook on {}", ref))
            raise Break(f"backward runs a hook on {place}")
    rec.inputs.unhooked.update((id(leaf), rec.outside[id(leaf)]) for leaf in leaves if id(leaf) in rec.outside)
    rec.inputs.needs_backward = None
    return leaves


def _all_leaves(roots: Any) -> list[Any]:
    """The roots and all that lies behind them, in this segment or not. It guards nothing."""
    roots = list(roots) if type(roots) in (list, tuple) else [roots]
    nodes = _nodes([root.grad_fn for root in roots if isinstance(root, torch.Tensor)])
    return [*roots, *map(torch_private.leaf_of, nodes)]


def _nodes(roots: list[Any]) -> Iterator[Any]:
    seen: set[Any] = {None}
    while roots:
        node = roots.pop()
        if node not in seen:
            seen.add(node)
            yield node
            roots += [following for following, _ in node.next_functions]


_APPLY = vars(torch.autograd.Function)["apply"]


@rule(getattr(_APPLY, "__func__", _APPLY))
def _custom_function(rec: TensorRecording, _: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    raise Break(f"{cls.__name__} is a custom autograd Function")


@rule(torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook)
def _register_hook(rec: TensorRecording, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    raise Break("it puts a hook on a tensor")
