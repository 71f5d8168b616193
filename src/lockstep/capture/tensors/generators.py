"""Generators on the CPU: seeding them, saving and restoring their states, and drawing from one that is not the default.

The default generator is read and set by the program. Another's state is an input, and its new state is an effect.
"""

from __future__ import annotations

from typing import Any

import torch

from lockstep import torch_private
from lockstep.capture.expressions import Apply
from lockstep.capture.guards import Fresh
from lockstep.capture.pure import pinned, query
from lockstep.capture.registry import Break, rule
from lockstep.capture.tensors.operations import AROUND_DRAWS, operation, record
from lockstep.capture.tensors.recording import TensorRecording
from lockstep.trace import generators

_CPU = torch.device("cpu")


def _kind_of(generator: torch.Generator) -> str:
    is_default = torch_private.generator_address(generator) == torch_private.generator_address(torch.default_generator)
    return "default" if is_default else generator.device.type


def _is_own(rec: TensorRecording, generator: torch.Generator) -> bool:
    if id(generator) in rec.outside:
        rec.guards.distinct.add(torch.Generator)
        rec.guards.expect_equal(Apply(_kind_of, rec.outside[id(generator)]), _kind_of(generator))
    if _kind_of(generator) not in ("cpu", "default"):
        raise Break("it uses a torch.Generator that is not the CPU's")
    return _kind_of(generator) == "cpu"


def _state_of(rec: TensorRecording, generator: torch.Generator) -> torch.Tensor:
    if id(generator) not in rec.generator_states:
        on_entry = Apply(torch.Generator.get_state, rec.guards.operand(generator))
        rec.generator_states[id(generator)] = rec.guards.read(on_entry, generator.get_state())
    return rec.generator_states[id(generator)]


def _keep_state(rec: TensorRecording, generator: torch.Generator) -> None:
    """Give `generator` the state of the thread's."""
    state = rec.generator_states[id(generator)] = record(rec, generators.get_state, True, device=_CPU)
    rec.effects.write(torch.Generator.set_state, generator, state)
    if id(generator) not in rec.outside:
        rec.effects.defer(torch.Generator.set_state, generator, state)


def _draw(rec: TensorRecording, function: Any, /, *args: Any, generator: torch.Generator, **kwargs: Any) -> Any:
    if not _is_own(rec, generator):
        return operation(rec, function, *args, generator=None, **kwargs)
    record(rec, generators.set_state, _state_of(rec, generator), True)
    result = operation(rec, function, *args, generator=generators.OWN, **kwargs)
    _keep_state(rec, generator)
    return result


AROUND_DRAWS.append(_draw)


@rule(torch.Generator)
def _new(rec: TensorRecording, kind: Any, device: Any = "cpu") -> torch.Generator:
    if torch.device(pinned(rec, device)).type != "cpu":
        raise Break("it makes a torch.Generator that is not the CPU's")
    generator = rec.effects.promise(kind)
    rec.generator_states[id(generator)] = _seeded(rec, generator.initial_seed())
    return generator


@rule(torch.Generator.get_state)
def _get_state(rec: TensorRecording, _: Any, generator: torch.Generator) -> torch.Tensor:
    if _is_own(rec, generator):
        return record(rec, torch.clone, _state_of(rec, generator))
    return record(rec, generators.get_state, False, device=_CPU)


@rule(torch.Generator.set_state)
def _set_state(rec: TensorRecording, _: Any, generator: torch.Generator, state: torch.Tensor) -> torch.Generator:
    if type(state) is not torch.Tensor or not state.is_cpu:
        raise Break("it gives a torch.Generator something other than a state")
    record(rec, generators.set_state, state, is_own := _is_own(rec, generator))
    if is_own:
        _keep_state(rec, generator)
    return generator


def _state_for_seed(seed: Any) -> torch.Tensor:
    return torch.Generator().manual_seed(seed).get_state()


def _seeded(rec: TensorRecording, seed: Any) -> torch.Tensor:
    try:
        source = Apply(_state_for_seed, rec.guards.operand(seed))
    except Fresh:
        raise Break("it takes a seed from a tensor") from None
    return rec.guards.read(source, rec.native(_state_for_seed, seed))


@rule(torch.Generator.manual_seed)
def _seed(rec: TensorRecording, _: Any, generator: torch.Generator, seed: Any) -> torch.Generator:
    return _set_state(rec, None, generator, _seeded(rec, seed))


@rule(torch.manual_seed)
def _seed_all(rec: TensorRecording, _: Any, seed: Any) -> torch.Generator:
    if type(seed) is not int or query(rec, rec.guards.fixed(torch.cuda.is_initialized)):
        raise Break("it seeds a GPU's generator, or with something other than an integer")
    generator = _seed(rec, None, rec.guards.fixed(torch.default_generator), seed)
    _seed_other_devices(seed)
    rec.effects.defer(_seed_other_devices, seed)
    return generator


def _seed_other_devices(seed: int) -> None:
    state = torch.get_rng_state()
    torch.manual_seed(seed)
    torch.set_rng_state(state)


@rule(torch.seed)
def _seed_afresh(rec: TensorRecording, _: Any) -> Any:
    raise Break("it seeds the random number generators from the system")
