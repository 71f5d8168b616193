"""What the `aten` backend makes of one call, and how far from that rounding lets another program be.

The measure of rounding is `aten` itself, run again with its long sums in float64, and with the result of each operator
that rounds moved a little.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from lockstep import properties, rounding
from lockstep.errors import Rerun
from lockstep.graph import randomness, run, schema
from lockstep.graph.ir import CPU, Graph, Op, Scalar, Value, View, mapped
from lockstep.passes.rules import rule_for
from lockstep.passes.rules.registry import undefined
from lockstep.program.aten import AtenProgram
from lockstep.program.memory import is_out_of_host_memory
from lockstep.trace.ir import Number

# In units in the last place. With fewer, a ReLU that happens to flip in our run alone would look like a fault.
_NUDGE_OF_SUMS, _NUDGE_OF_ELEMENTS = 64, 16


@contextmanager
def memory_errors_unwrapped() -> Iterator[None]:
    """Running out of memory raises `torch.OutOfMemoryError`, on any device and from within a library call."""
    try:
        yield
    except (Rerun, RuntimeError, MemoryError) as error:
        cause = error.__cause__ if isinstance(error, Rerun) else error
        if isinstance(cause, torch.OutOfMemoryError) or is_out_of_host_memory(cause):
            raise torch.OutOfMemoryError(str(cause)) from None
        raise


class Expected:
    """What the reference leaves in each written input and each output, by position. Making it changes nothing."""

    def __init__(self, reference: AtenProgram, tensors: Sequence[torch.Tensor], numbers: Sequence[Number]) -> None:
        graph, self._reference = reference.graph, reference
        self._inputs = len(graph.tensors)
        self._values = {n: graph.updates[value] for n, value in enumerate(graph.tensors) if value in graph.updates}
        self._values |= {n: view.value for n, view in enumerate(graph.outputs, self._inputs)}
        with randomness.preserved():
            self._results = self._run(reference, tensors, numbers, None)
            self._state = randomness.save()
        moved: dict[int, torch.Tensor] = {}
        # A nudge may send a branch on the data the other way.
        with randomness.preserved(), suppress(Rerun), memory_errors_unwrapped():
            moved = self._run(reference, tensors, numbers, _Nudger())
        dtypes = {value.dtype for node in graph.nodes for value in node.defines if value.dtype.is_floating_point}
        floor = max([rounding.FLOOR, *(torch.finfo(dtype).eps for dtype in dtypes)])
        arbitrary = _arbitrary(graph)
        self._allowed = {
            n: rounding.allowance(
                run.flat(tensors[n], value) if n < self._inputs else None, result, moved.get(n), floor
            )
            for n, result in self._results.items()
            if (value := self._values[n]) not in arbitrary
        }

    def _run(
        self, reference: AtenProgram, tensors: Sequence[torch.Tensor], numbers: Sequence[Number], nudge: _Nudger | None
    ) -> dict[int, torch.Tensor]:
        memory: dict[Value, torch.Tensor] = {}
        final = set(self._values.values())  # whose last rounding the allowance covers
        with run.below_autograd():
            for node in reference.steps(tensors, numbers, memory):
                if nudge and _has_long_sums(node):
                    _repeat_in_float64(node, memory)
                if nudge and (units := _units_of_error(node)):
                    moved = (value for value in node.defines if units == _NUDGE_OF_SUMS or value not in final)
                    memory.update((value, nudge(memory[value], units)) for value in moved)
        return {position: memory[value] for position, value in self._values.items()}

    def difference(self, bases: Sequence[torch.Tensor], name_of_input: Callable[[int], str]) -> str | None:
        if not all(torch.equal(generator.get_state(), state) for generator, state in self._state):
            return "it leaves another random state"
        for position, allowed in self._allowed.items():
            theirs = self._results[position]
            ours = run.flat(bases[position], self._values[position]).to(theirs.device)
            gap = rounding.distance(_overflow_as_nan(ours), _overflow_as_nan(theirs))
            if gap > allowed:
                tensor = f"{self._name(position, name_of_input)}, of shape {list(bases[position].shape)},"
                return f"{tensor} is {gap:.1e} away where rounding explains {allowed:.1e}"
        return None

    def _name(self, position: int, name_of_input: Callable[[int], str]) -> str:
        graph, interface = self._reference.graph, self._reference.interface
        if position < self._inputs:
            return name_of_input(position)
        for owner, grad in interface.grads:
            if grad is not None and interface.results[grad].base == position:
                return f"the gradient of {name_of_input(owner)}"
        made = next((node for node in graph.nodes if self._values[position] in node.defines), None)
        return f"the result computed at {made.where}" if made else "a result"

    def impose(self, bases: Sequence[torch.Tensor]) -> None:
        for position, result in self._results.items():
            with torch.inference_mode():  # in which an input may have been made
                run.flat(bases[position], self._values[position]).copy_(result)
        randomness.restore(self._state)


def _overflow_as_nan(tensor: torch.Tensor) -> torch.Tensor:
    """Whether a sum that overflows gives an infinity or NaN depends on its order."""
    return tensor.where(tensor.isfinite(), torch.nan) if tensor.is_floating_point() else tensor


def _has_long_sums(node: Op) -> bool:
    """ATen adds some of these up in their own dtype, and is then much further from the truth than generated code."""
    name = schema.name_of(node.op)
    plain = not (run.is_foreign(node) or schema.draws_random_numbers(node.op) or name.startswith("cudnn"))
    narrow_on_cpu = any(value.dtype.itemsize == 2 and value.device == CPU for value in node.defines)
    return plain and (node.op in properties.LONG_SUMS or (narrow_on_cpu and node.op in properties.LONG_SUMS_IN_16_BITS))


def _repeat_in_float64(node: Op, memory: dict[Value, torch.Tensor]) -> None:
    def tensor_of(view: View) -> torch.Tensor:
        flat = memory[view.value]
        return flat.as_strided(view.shape, view.strides, int(flat.storage_offset()) + view.offset)

    def widened(part: Any) -> Any:
        if type(part) is View:
            return tensor_of(part).to(torch.float64 if part.dtype.is_floating_point else part.dtype, copy=True)
        if type(part) is Scalar:
            return memory[part.value].item()
        return torch.float64 if type(part) is torch.dtype and part.is_floating_point else part

    args, kwargs = mapped(node.args, widened), {name: mapped(part, widened) for name, part in node.kwargs.items()}
    with suppress(RuntimeError):  # there may be no such kernel
        results = [*schema.flatten(node.op(*args, **kwargs)), *schema.written_arguments(node.op, args, kwargs)]
        for view, tensor in zip((*node.results, *node.updates), results, strict=False):
            if view is not None and view.dtype.is_floating_point and tensor is not None:
                tensor_of(view).copy_(tensor)


def _units_of_error(node: Op) -> int:
    if node.op in properties.ACCUMULATES:
        return _NUDGE_OF_SUMS
    return _NUDGE_OF_ELEMENTS if torch.Tag.pointwise in node.op.tags and node.op not in properties.NEVER_ROUNDS else 0


class _Nudger:
    def __init__(self) -> None:
        self._generators: dict[torch.device, torch.Generator] = {}

    def __call__(self, tensor: torch.Tensor, units: int) -> torch.Tensor:
        if not tensor.is_floating_point() or tensor.dtype.itemsize < 2 or not tensor.numel():
            return tensor
        if tensor.device not in self._generators:
            self._generators[tensor.device] = torch.Generator(tensor.device).manual_seed(0)
        most = torch.finfo(tensor.dtype).eps * (units if tensor.dtype.itemsize > 2 else 1)
        shares = torch.empty_like(tensor).uniform_(-most, most, generator=self._generators[tensor.device])
        moved = torch.addcmul(tensor, tensor, shares)
        allowed = tensor.isfinite() & ((moved.abs() <= 1) | (tensor.abs() > 1))  # as `log(1 - tanh(x) ** 2)` needs
        return torch.where(allowed if tensor.is_cpu else allowed & stays_in_range(tensor, moved), moved, tensor)


def stays_in_range(tensor: torch.Tensor, moved: torch.Tensor) -> torch.Tensor:
    """Where `moved` is no further out than `tensor` goes, as a probability or once it is cast to an index.

    A GPU asserts on those, and can't be used after an assertion has failed.
    """
    least, most = tensor.nan_to_num().aminmax()
    return (moved >= least.floor()) & (moved <= most.ceil()) & (moved.floor() <= most.floor())


def _arbitrary(graph: Graph) -> set[Value]:
    """The values that may hold uninitialised memory: what `empty` gives, and what a library saves for backward."""
    found: set[Value] = set()
    for node in graph.nodes:
        if isinstance(node, Op):
            name = schema.name_of(node.op)
            if rule_for(node) is undefined or (name == "as_strided_scatter" and node.args[0].value in found):
                found.update(node.defines)
            elif node.op in properties.SAVES_WORKSPACE and node.op not in properties.BACKWARD:
                found.update(view.value for view in node.results[1:] if view is not None)
    return found
