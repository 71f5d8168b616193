"""The stages from a trace to a program, in order."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from lockstep.cache.programs import Slot
from lockstep.capture.segment import is_strict
from lockstep.errors import Unsupported
from lockstep.fuse.fusion import fuse
from lockstep.fuse.masks import pack_masks
from lockstep.graph.check import Malformed, verify_graph, verify_views
from lockstep.graph.ir import CPU, Graph, Pass
from lockstep.graph.signature import Binding
from lockstep.graph.sizes import Undecided
from lockstep.kernels.cpu import routines
from lockstep.lower.lowering import Lowered, lower, lower_symbolically
from lockstep.passes.accumulate import accumulate_products
from lockstep.passes.channels_last import channels_last
from lockstep.passes.decompose import decompose
from lockstep.passes.find_attention import find_attention
from lockstep.passes.inline import inline
from lockstep.passes.live_rows import skip_dead_rows
from lockstep.passes.prune import drop_templates, prune
from lockstep.passes.recompute import recompute_operands
from lockstep.passes.scatters import scatter_in_place
from lockstep.passes.sparse_rows import keep_rows_sparse
from lockstep.program.aten import AtenProgram
from lockstep.program.check import checked
from lockstep.program.differentiable import Compiler, DifferentiableProgram
from lockstep.program.memory import return_freed_pages
from lockstep.program.native import NativeShapes
from lockstep.program.sized import SizedProgram, for_each_shape
from lockstep.trace.ir import Program, Trace

T = TypeVar("T")

_log = logging.getLogger("lockstep.compile")

OPERATOR_PASSES: tuple[Pass, ...] = (skip_dead_rows, keep_rows_sparse)
LOOP_PASSES: tuple[Pass, ...] = (prune, accumulate_products, scatter_in_place, prune, inline, prune)
PASSES: tuple[Pass, ...] = (*LOOP_PASSES, recompute_operands, fuse, pack_masks)


def compile_through_cache(trace: Trace, every: int | None = None) -> Program:
    """The `fuse` backend. A trace whose backward is called later is always lowered, to build its autograd nodes.

    So is one whose calls are compared with the `aten` backend, which runs the lowered graph.
    """
    return_freed_pages()
    compiler = checking(compile_for_device, trace, every)
    if every:
        return compile_trace(trace, compiler, moves_channels=True)
    slot = Slot(trace, routines.vector_bits(), bool(routines.bernoulli()))
    if (stored := _timed(slot.load)) is not None:
        return _assemble(stored, stored.graph)

    def compile_and_keep(lowered: Lowered) -> Program:
        if lowered.graph.devices - {CPU}:
            return compiler(lowered)
        lowered = _laid_out(lowered)
        graph = _optimise(lowered)
        program = _assemble(lowered, graph)
        _timed(slot.save, replace(lowered, graph=graph))
        return program

    return compile_trace(trace, compiler, compile_and_keep, moves_channels=True)


def compile_trace(
    trace: Trace, compiler: Compiler, whole: Compiler | None = None, moves_channels: bool = False
) -> Program:
    """A trace whose sizes can't be kept symbolic is compiled for the recorded ones.

    `whole` stands in for `compiler` where the trace becomes a single graph. Otherwise, with `moves_channels`, the
    forward saves activations for its backwards with their channels innermost.
    """

    def finish(lowered: Lowered) -> Program:
        if lowered.pending is None:
            return (whole or compiler)(lowered)
        return DifferentiableProgram(trace, lowered, compiler, moves_channels)

    try:
        if trace.varying:
            try:
                return finish(_timed(lower_symbolically, trace))
            except (Unsupported, Undecided) as error:
                _log.info("compiling for fixed sizes: %s", error)
        return finish(_timed(lower, trace))
    finally:
        return_freed_pages()


def checking(compiler: Compiler, trace: Trace, every: int | None) -> Compiler:
    """`every` is the `check` of `lockstep.compile`. Unless it is 0, a GPU's first calls are compared in any case."""

    def compile_checked(lowered: Lowered) -> Program:
        if every or (every is None and lowered.graph.devices - {CPU}):
            return checked(compiler, lowered, every, trace.name_of_input)
        return compiler(lowered)

    return compile_checked


def compile_for_aten(lowered: Lowered) -> Program:
    return for_each_shape(lowered, AtenProgram)


def compile_for_device(lowered: Lowered) -> Program:
    return compile_for_gpu(lowered) if lowered.graph.devices - {CPU} else compile_for_cpu(lowered)


def compile_for_gpu(lowered: Lowered) -> Program:
    from lockstep.program.gpu.pipeline import compile_for_triton

    return _timed(compile_for_triton, lowered)


def compile_for_cpu(lowered: Lowered) -> Program:
    lowered = _laid_out(lowered)
    return _assemble(lowered, _optimise(lowered))


def _laid_out(lowered: Lowered) -> Lowered:
    return replace(lowered, graph=run_pass(channels_last, lowered.graph))


def _optimise(lowered: Lowered) -> Graph:
    draws_masks = routines.bernoulli() is not None
    graph = run_pass(find_attention, run_pass(drop_templates, lowered.graph), draws_masks)
    for each in OPERATOR_PASSES:
        graph = run_pass(each, graph)
    graph = run_pass(decompose, graph, () if draws_masks else ("bernoulli_", "bernoulli"), routines.abilities())
    for each in PASSES:
        graph = run_pass(each, graph)
    return graph


def run_pass(change: Callable[..., Graph], graph: Graph, *args: Any) -> Graph:
    """Verifies what the pass returns, if it has changed anything."""
    result = _timed(change, graph, *args)
    if (result.nodes, result.updates, result.outputs) != (graph.nodes, graph.updates, graph.outputs):
        try:
            verify_graph(graph, result)
            if is_strict():
                verify_views(result)
        except Malformed as error:
            raise Malformed(f"after {_name(change)}, {error}") from None
    return result


def _assemble(lowered: Lowered, graph: Graph) -> Program:
    shapes = NativeShapes(lowered, graph)
    if lowered.signature is None:
        return _timed(shapes.link, Binding({}))
    return _timed(SizedProgram, lowered, graph, shapes.link)


def _timed(stage: Callable[..., T], *args: Any) -> T:
    start = time.perf_counter()
    result = stage(*args)
    _log.debug("%s took %.3f s", _name(stage), time.perf_counter() - start)
    return result


def _name(stage: Callable[..., Any]) -> str:
    return getattr(getattr(stage, "func", stage), "__name__", type(stage).__name__)
