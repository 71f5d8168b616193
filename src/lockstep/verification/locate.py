"""Finds where a mismatch arises: the stage, the kernel, and the fewest nodes of the trace that show it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from lockstep import backends
from lockstep.errors import Location, Mismatch, Unsupported
from lockstep.fuse.ir import Launch
from lockstep.fuse.text import kernel_name
from lockstep.graph import run
from lockstep.graph.ir import Node, Op, Value
from lockstep.program import pipeline
from lockstep.program.aten import AtenProgram
from lockstep.program.native import NativeProgram
from lockstep.trace.ir import Backend, Call, Program, Trace
from lockstep.verification import compare, script
from lockstep.verification.cases import Case

ProgramCall = tuple[Case, Program, Backend]


def locate(differences: list[str], calls: Sequence[ProgramCall]) -> Mismatch | None:
    """`calls` are the programs that the compiled step ran. None means that each of them does what its trace says."""
    aten = backends.resolve("aten")
    for case, program, backend in calls:
        if not case.differs_on(program) and not (case := replace(case, backward=True)).differs_on(program):
            continue
        is_own = getattr(backend, "func", backend) in (aten, backends.resolve("fuse"))
        if case.trace.measurements():  # the aten backend can't run it
            return Mismatch(differences, "fuse" if is_own else "backend", where=case.trace.nodes[0].where)
        stage = "backend" if not is_own else "lower" if case.differs_on(aten(case.trace)) else "fuse"
        if case.backward:  # a window would cut the history that shows it
            return Mismatch(differences, stage, where=case.trace.nodes[0].where)
        if not case.can_be_cut():
            kernel = _first_wrong_kernel(case) if stage == "fuse" and not case.trace.varying else None
            return Mismatch(differences, stage, kernel, case.trace.nodes[0].where)
        backend = {"lower": aten, "fuse": _fuse_afresh}.get(stage, backend)
        case = case.retyped()
        fixed = replace(case, trace=replace(case.trace, varying={}))
        if case.trace.varying and fixed.differs_on(backend(fixed.trace)):
            case = fixed
        window = _narrowest_window(case, backend)
        if not is_own:
            return Mismatch(differences, stage, where=_place(case, window))
        kernel = _first_wrong_kernel(case) if stage == "fuse" else None
        path = script.write(case.window(*window), "aten" if stage == "lower" else "fuse")
        return Mismatch(differences, stage, kernel, _place(case, window), path)
    return None


def _fuse_afresh(trace: Trace) -> Program:
    """A program from the disk cache has no lowered graph to compare with, and trial windows don't belong there."""
    return pipeline.compile_trace(trace, pipeline.compile_for_device)


def _place(case: Case, window: tuple[int, int]) -> Location:
    """The line whose result is wrong. For a wrong gradient, the line that it is the gradient of says more."""
    nodes = case.trace.nodes[slice(*window)]
    backward = any("backward" in getattr(node.target, "__name__", "") for node in nodes if isinstance(node, Call))
    return nodes[0 if backward else -1].where


def _narrowest_window(case: Case, backend: Backend) -> tuple[int, int]:
    def shows(start: int, stop: int) -> bool:
        try:
            window = case.window(start, stop)
            return window.differs_on(backend(window.trace))
        except (Unsupported, RuntimeError):  # such as a write in place to what has become a leaf
            return False

    stop = _bisect(lambda stop: shows(0, stop), shown=len(case.trace.nodes), hidden=0)
    if case.trace.varying:  # the trace doesn't say which sizes of an intermediate value vary
        return 0, stop
    return _bisect(lambda start: shows(start, stop), shown=0, hidden=stop), stop


def _bisect(shows: Callable[[int], bool], *, shown: int, hidden: int) -> int:
    while abs(shown - hidden) > 1:
        middle = (shown + hidden) // 2
        shown, hidden = (middle, hidden) if shows(middle) else (shown, middle)
    return shown


def _first_wrong_kernel(case: Case) -> str | None:
    """Fusion keeps the lowered graph's values where it stores them, so those can be compared with ATen's."""
    program = _fuse_afresh(case.trace)
    if not isinstance(program, NativeProgram):
        return None
    stored = {value for node in program.graph.nodes for value in node.defines}
    reference = AtenProgram(program.lowered)

    def values(*, perturbed: bool) -> dict[Value, torch.Tensor]:
        memory: dict[Value, torch.Tensor] = {}
        steps = reference.steps(case.begin(perturbed=perturbed), case.numbers, memory)
        with run.below_autograd():
            return {value: memory[value] for op in steps for value in op.defines if value in stored and value in memory}

    expected, nearby = values(perturbed=False), values(perturbed=True)
    for node, results in program.steps(case.begin(), case.numbers):
        for value in results.keys() & expected.keys():
            if compare.difference(None, expected[value], nearby[value], results[value]):
                return _name(node)
    return None


def _name(node: Node) -> str:
    if isinstance(node, Launch):
        return kernel_name(node.kernel)
    return str(node.op) if isinstance(node, Op) else type(node).__name__.lower()
