"""Lockstep as a backend of torch.compile."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from lockstep import startup
from lockstep.errors import EagerWarning, Location

if not startup.obstacle():
    from lockstep import compiler, torch_private
    from lockstep.capture.interpreter.decode import decode
    from lockstep.integrations._higher_order import graphs_in, replace_operators


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`torch.compile(backend="lockstep")`. The options are those of `lockstep.compile`, and modes have no effect."""
    if not startup.can_compile(options or {}):
        from torch._dynamo.exc import SkipFrame  # not through `torch_private`, which may be what can't be imported

        raise SkipFrame(str(startup.obstacle()))
    _read_sizes_from_tensors(module)
    for graph in graphs_in(module):
        if (unknown := replace_operators(graph)) is not None:
            _leave_to_python(unknown)
        graph.recompile()
        _point_to_source(graph, graph.code.splitlines())  # `code` also makes Dynamo's lazy module write its `forward`
    return compiler.compile(module.forward, **(options or {}))


def _read_sizes_from_tensors(module: torch.fx.GraphModule) -> None:
    """Dynamo passes each size that varies as a number of its own, which capture could not tell from a setting."""
    inputs = {node: node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")}
    sources = {
        str(size): (node, dim)
        for node, example in inputs.items()
        for dim, size in enumerate(example.shape if isinstance(example, torch.Tensor) else ())
    }
    with module.graph.inserting_before(next(node for node in module.graph.nodes if node not in inputs)):
        for node, example in inputs.items():
            if isinstance(example, torch.SymInt) and str(example) in sources:
                node.replace_all_uses_with(module.graph.call_method("size", sources[str(example)]))


def _leave_to_python(node: torch.fx.Node) -> NoReturn:
    """Only the user's own code is sure to do what eager does, so Dynamo is told to run that."""
    reason = f"the higher-order operator {node.target} is not known to it"
    where = _origin(node) or Location("<torch.compile>", 0)
    message = f"{where}: Lockstep runs the function around this line eagerly: {reason}"
    warnings.warn_explicit(message, EagerWarning, where.file, where.line)
    torch_private.skip_dynamo_frame(message)


def _origin(node: torch.fx.Node) -> Location | None:
    frames = re.findall(r'File "(.+)", line (\d+)', node.stack_trace or "")
    return Location(frames[-1][0], int(frames[-1][1])) if frames else None


def _point_to_source(module: torch.fx.GraphModule, lines: Sequence[str]) -> None:
    """Make warnings and reports name the user's lines, and not those of the code that fx wrote."""
    origins = {node.name: where for node in module.graph.nodes if (where := _origin(node))}
    assigned = [re.match(r"\s*(\w*)", line) for line in lines]
    by_line = {number: origins.get(name[1]) for number, name in enumerate(assigned, 1) if name}
    code = decode(module.forward.__code__, module.forward.__globals__)
    first = next(iter(origins.values()), None)
    code.locations[:] = [by_line.get(place.line) or first or place for place in code.locations]
