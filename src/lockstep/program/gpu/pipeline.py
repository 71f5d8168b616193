"""The stages from a lowered graph to a program for a GPU, in order."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import cache, partial

import torch

from lockstep.errors import Location, OverBudget, Unsupported, describe_fault
from lockstep.fuse.batches import batch
from lockstep.fuse.fusion import fuse
from lockstep.fuse.ir import Kernel
from lockstep.graph import randomness, uses
from lockstep.graph.gpu import Philox
from lockstep.graph.ir import CPU, Graph, Pass, Value
from lockstep.graph.signature import Binding, Template
from lockstep.graph.sizes import hint
from lockstep.lower.interface import Interface, Result
from lockstep.lower.lowering import Lowered
from lockstep.passes import gpu
from lockstep.passes.decompose import decompose
from lockstep.passes.inline import inline
from lockstep.passes.live_rows import skip_dead_rows
from lockstep.passes.pad_products import pad_products
from lockstep.passes.prune import drop_templates, prune
from lockstep.passes.reuse import reuse_results
from lockstep.passes.scatters import scatter_in_place
from lockstep.passes.terms import computing_dtype
from lockstep.plan.budget import Fitter
from lockstep.plan.replay import host_updates_as_outputs
from lockstep.program.aten import AtenProgram
from lockstep.program.gpu import device as devices
from lockstep.program.gpu.device import Device
from lockstep.program.gpu.program import GpuProgram, Standing
from lockstep.program.runner import run_passes
from lockstep.program.sized import SizedProgram, at, for_each_shape
from lockstep.trace.ir import Program

_log = logging.getLogger("lockstep.compile")

_MOST_HOST_STATE = 64 << 20  # bytes. More was put on the host to keep it off the GPU.


def gpu_passes(device: Device) -> list[Pass]:
    return [
        # On operators.
        partial(gpu.open_operators, draws=partial(draws_eagers_masks, device)),
        drop_templates,
        reuse_results,
        partial(skip_dead_rows, may_measure=False),
        pad_products,
        partial(decompose, abilities=gpu.ABILITIES),
        # On loops.
        prune,
        scatter_in_place,
        prune,
        partial(inline, free_per_row=True),
        prune,
        partial(fuse, hoists=False, undoes=False),  # hoisting would scatter the optimizer's launches among the others
        # On launches.
        batch,
    ]


def compile_for_triton(lowered: Lowered) -> Program:
    found = lowered.graph.devices - {CPU}
    if len(found) > 1:
        raise Unsupported(f"one graph uses {' and '.join(sorted(map(str, found)))}, and a program runs on one GPU")
    device = devices.find(found.pop() if found else CPU)
    graph, standing = optimise(lowered.graph, device), Standing(may_capture=device.is_gpu)

    def program_for(sized: Lowered, fused: Graph, binding: Binding) -> Program:
        if lowered.budget:
            fused = Fitter(fused, lowered.budget, binding.size(lowered.saved_bytes)).fit(binding.size)
        return GpuProgram(sized, fused, device, standing)

    if lowered.signature is None:
        return program_for(lowered, graph, Binding({}))
    template = Template(Lowered(graph, lowered.interface), opaque=(Kernel, Location))
    reference = cache(partial(for_each_shape, lowered, AtenProgram))

    def instantiate(binding: Binding) -> Program:
        """A new shape can need kernels of its own, and they are built in the middle of the user's call."""
        try:
            return program_for(sized := template.at(binding), sized.graph, binding)
        except OverBudget:
            raise
        except Exception as fault:
            standing.say(f"runs some shapes on the aten backend: {describe_fault(fault)}")
            return at(reference(), binding)

    return SizedProgram(lowered, graph, instantiate)


def optimise(original: Graph, device: Device) -> Graph:
    """The passes see values that name no device. In the result, the inputs and outputs name theirs again."""
    hosted = [position for position, value in enumerate(original.tensors) if value.device != device.where]
    written = [original.tensors[position] for position in hosted if original.tensors[position] in original.updates]
    if sum(hint(value.nbytes) for value in written) > _MOST_HOST_STATE:
        raise Unsupported("the step uses a GPU and also updates large tensors on the host")
    graph = gpu.forget_devices(original, device.where)
    targets = [graph.tensors[position] for position in hosted if graph.tensors[position] in graph.updates]
    graph = run_passes(gpu_passes(device), host_updates_as_outputs(graph, targets))
    outputs, finals = graph.outputs[: len(original.outputs)], graph.outputs[len(original.outputs) :]
    updates = {**graph.updates, **{target: view.value for target, view in zip(targets, finals, strict=True)}}
    graph = replace(graph, outputs=outputs, updates=updates)
    pairs = zip(_visible(graph), _visible(original), strict=True)
    placed = {ours: Value(ours.dtype, ours.size, theirs.device) for ours, theirs in pairs}
    return uses.renamed(graph, lambda value: placed.get(value, value))


def _visible(graph: Graph) -> list[Value]:
    return [*graph.tensors, *(view.value for view in graph.outputs)]


@cache
def draws_eagers_masks(device: Device, dtype: torch.dtype) -> bool:
    """Compares masks and offsets with `native_dropout`'s, in each layout, on tensors that take it several rounds."""
    if not device.is_gpu:
        return False
    most, where = 16 // dtype.itemsize, Location("<start-up>", 0)
    sizes = [most, *(8 * device.resident_threads + lanes for lanes in (1, 2, 4, 8) if lanes <= most)]
    nodes = [
        Philox(1 - 0.3, computing_dtype(dtype), most, Value(torch.bool, size, device.where), where) for size in sizes
    ]
    graph = Graph((), (), {}, tuple(nodes), {}, tuple(node.result.flat() for node in nodes))
    interface = Interface(tuple(map(Result, range(len(nodes)))), tuple(range(len(nodes))))
    generator = device.generator()
    with randomness.preserved():
        generator.manual_seed(0xFEDC_BA98_7654_3210).set_offset((1 << 34) - 8)  # the counter's low word overflows
        start = randomness.save()
        ours, offset = GpuProgram(Lowered(graph, interface), graph, device)([], []), generator.get_offset()
        randomness.restore(start)
        theirs = [torch.native_dropout(torch.ones(n, dtype=dtype, device=device.where), 0.3, True)[1] for n in sizes]
        same = offset == generator.get_offset() and all(map(torch.equal, ours, theirs))
    if not same:
        _log.info("this PyTorch draws other dropout masks for %s, so ATen draws them", dtype)
    return same
