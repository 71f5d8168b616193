"""Replaces the higher-order operators in Dynamo's graphs with calls that do what the user's code does in eager.

Dynamo writes them for a backend that traces backward too. Called as they are, some draw new dropout masks when they
recompute a forward, and others lose second derivatives.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from lockstep import torch_private
from lockstep.capture.recording import Recording
from lockstep.capture.registry import Break, rule

# Eager calls these same operators, or their plain call does just what eager does.
_AS_THEY_ARE = frozenset(
    "cond switch while_loop while_loop_stack_output map_impl scan associative_scan flex_attention "  # noqa: SIM905
    "wrap_with_autocast wrap_with_set_grad_enabled register_hook print out_dtype hints_wrapper strict_mode "
    "dynamo_bypassing_wrapper run_with_rng_state flat_apply call_torchbind auto_functionalized "
    "auto_functionalized_v2 triton_kernel_wrapper_mutation".split()
)
_FUNCTION_OPTIONS = {"non_differentiable_idx", "saved_for_backward_idx", "dirty_idx"}


def graphs_in(module: GraphModule) -> list[GraphModule]:
    return [each for each in module.modules() if isinstance(each, GraphModule)]


def replace_operators(module: GraphModule) -> torch.fx.Node | None:
    """Rewrites one graph in place. Returns the first node whose meaning in eager is not known, if there is one."""
    for node in module.graph.nodes:
        if not isinstance(node.target, torch_private.HigherOrderOperator):
            continue
        match node.target.name():
            case "wrap":
                node.op, node.target = "call_method", "forward"
            case "invoke_subgraph":  # its second argument only names the region
                node.op, node.target, node.args = "call_method", "forward", (node.args[0], *node.args[2:])
            case "tag_activation_checkpoint" | "wrap_activation_checkpoint":
                body = module.get_submodule(node.args[0].target)
                node.target, node.kwargs = _checkpoint, _checkpoint_options(body, node.kwargs)
            case "autograd_function_apply" if node.kwargs.keys() <= _FUNCTION_OPTIONS:
                node.target = _custom_function
            case name if name in _AS_THEY_ARE:
                node.target, node.args = _call_operator, (name, *node.args)
            case _:
                return node
    return None


def _call_operator(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(torch.ops.higher_order, name)(*args, **kwargs)


def _checkpoint_options(body: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The body was traced with gradients on, so it runs as the non-reentrant kind of checkpoint."""
    examples = [node.meta.get("example_value") for node in body.graph.find_nodes(op="placeholder")]
    options = {**given, "use_reentrant": False, "written": [n for n, each in enumerate(examples) if _is_written(each)]}
    # Dynamo turns a `with` block into a pair of private calls, and stopping between them would skip the second.
    nodes = (node for graph in graphs_in(body) for node in graph.graph.nodes if node.op == "call_function")
    if given.get("use_reentrant") is not False or any(node.target.__name__.startswith("_") for node in nodes):
        options["early_stop"] = False
    return options


def _is_written(example: Any) -> bool:
    is_state = isinstance(example, torch.Tensor) and not (example.requires_grad or example.is_inference())
    return is_state and torch_private.version_of(example) > 0


def _checkpoint(body: GraphModule, /, *args: Any, written: Sequence[int], **options: Any) -> Any:
    """Dynamo makes the body's buffers arguments too. A checkpoint can't save those that the body writes."""
    buffers = {position: args[position] for position in written}

    def run(*saved: Any) -> Any:
        return body.forward(*(buffers.get(position, value) for position, value in enumerate(saved)))

    if context := body.meta.get(torch_private.CHECKPOINT_CONTEXT):
        options["context_fn"] = context
    return checkpoint(run, *(None if position in buffers else arg for position, arg in enumerate(args)), **options)


def _custom_function(
    forward: GraphModule,
    backward: GraphModule,
    /,
    *args: Any,
    non_differentiable_idx: Sequence[int],
    saved_for_backward_idx: Sequence[int],
    dirty_idx: Sequence[int] = (),
) -> Any:
    return _Traced.apply((forward, backward, non_differentiable_idx, saved_for_backward_idx, dirty_idx), *args)


class _Traced(torch.autograd.Function):
    """Saves tensors as the user's Function did, so that version checks, hooks and `create_graph` apply to them."""

    @staticmethod
    def forward(ctx: Any, parts: tuple[Any, ...], *args: Any) -> Any:
        forward, ctx.body, constant, ctx.positions, dirty = parts
        result, kept = forward.forward(*args)
        outputs = result if isinstance(result, tuple | list) else (result,)
        ctx.mark_dirty(*(outputs[position] for position in dirty))
        ctx.mark_non_differentiable(*(outputs[position] for position in constant))
        ctx.save_for_backward(*(kept[position] for position in ctx.positions))
        ctx.kept = [None if position in ctx.positions else value for position, value in enumerate(kept)]
        return result

    @staticmethod
    @torch_private.hide_from_dynamo
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        saved = dict(zip(ctx.positions, ctx.saved_tensors, strict=True))
        kept = [saved.get(position, value) for position, value in enumerate(ctx.kept)]
        return None, *_InCallersGradMode(ctx.body).run(*grads, *kept)


class _InCallersGradMode(torch.fx.Interpreter):
    """Dynamo traces a backward under `no_grad`, but under `create_graph=True` eager runs it with gradients on."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        self._enabled = torch.is_grad_enabled()
        with torch.set_grad_enabled(self._enabled):
            return super().run(*args, **kwargs)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch_private.set_grad_enabled:
            args = (args[0] or self._enabled,)
        return super().call_function(target, args, kwargs)


@rule(_call_operator, _checkpoint, _custom_function)
def _run_eagerly(rec: Recording, function: Any, first: Any, /, *args: Any, **kwargs: Any) -> NoReturn:
    names = {_checkpoint: "a checkpointed function", _custom_function: "a custom autograd Function"}
    raise Break(f"{names.get(function) or f'the higher-order operator {first}'} is not compiled")
