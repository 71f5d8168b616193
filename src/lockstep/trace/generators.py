"""The state of a CPU generator as a tensor, which a program reads and sets with two operators.

A program never touches a user's own `torch.Generator`, so a failed one has nothing to undo there. It loads the state
into a generator that belongs to its thread, draws from that, and returns the new state.
"""

from __future__ import annotations

import threading
from typing import Any

import torch

OWN = "own generator"  # stands for the thread's generator, as an argument in a trace or a graph


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.generator = torch.Generator()


_thread = _PerThread()


def realised(argument: Any) -> Any:
    return _thread.generator if type(argument) is str and argument == OWN else argument


def left_out(argument: Any) -> Any:
    """For a call on tensors with no data, which doesn't always accept a generator."""
    return None if realised(argument) is not argument else argument


def _generator(own: bool) -> torch.Generator:
    return _thread.generator if own else torch.default_generator


def _get_state(own: bool, device: torch.device) -> torch.Tensor:
    state = _generator(own).get_state()
    return torch.empty_like(state, device=device) if device.type == "meta" else state


def _set_state(state: torch.Tensor, own: bool) -> None:
    if not state.is_meta:
        _generator(own).set_state(state)


_library = torch.library.Library("lockstep", "FRAGMENT")
for _schema, _kernel in {
    "random_state(bool own, *, Device device) -> Tensor": _get_state,
    "set_random_state(Tensor state, bool own) -> ()": _set_state,
}.items():
    _name = _library.define(_schema, tags=[torch.Tag.nondeterministic_seeded])
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")

get_state, set_state = torch.ops.lockstep.random_state.default, torch.ops.lockstep.set_random_state.default
