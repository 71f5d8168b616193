"""Works out, without running anything, whether interpreted frames could catch an exception."""

from __future__ import annotations

import dis
from collections.abc import Sequence
from contextlib import _GeneratorContextManager
from itertools import pairwise
from types import FunctionType, MethodType
from typing import Any

from lockstep.capture.interpreter import prelude
from lockstep.capture.interpreter.decode import JUMPS
from lockstep.capture.interpreter.frames import Frame
from lockstep.capture.interpreter.machine import Generator

_RAISES = ("raise", "reraise", "raise_handled")


def has_handler(frames: Sequence[Frame]) -> bool:
    """Whether an exception would run any `except`, `finally` or `with` block on its way out."""
    return any(frame.code.handlers[frame.pc - 1] for frame in frames)


def may_catch(frames: Sequence[Frame]) -> bool:
    """Whether the program might go on after an exception from the current operation."""
    return any(_recovers(frame, frame.pc - 1) for frame in frames if not frame.code.is_own)


def _recovers(frame: Frame, start: int) -> bool:
    """Follows the handlers of the operation at `start`, looking for a way out other than raising."""
    code, seen = frame.code, set[int]()
    waiting = [code.handlers[start].target] if code.handlers[start] else []  # type: ignore[union-attr]
    depths = {handler.target: handler.depth for handler in code.handlers if handler}
    while waiting:
        pc = waiting.pop()
        if pc in seen:
            continue
        seen.add(pc)
        name, arg = code.ops[pc]
        if name in ("return", "yield"):
            return True
        exits_with = name == "begin_handler" and code.ops[pc + 3 : pc + 4] == [_EXIT]
        if exits_with and _may_suppress(frame.stack[max(depths[pc] - 2, 0) : depths[pc]]):
            return True
        if exits_with or name in _RAISES:
            waiting += [handler.target] if (handler := code.handlers[pc]) else []
        else:
            waiting += [arg] * (name in JUMPS) + [pc + 1] * (name != "jump")
            waiting += code.stops.get(pc, ())[:1]
    return False


_EXIT = "apply", (prelude.exit_with_error, 2, ())


def _may_suppress(values: Sequence[Any]) -> bool:
    """The last method among the stack's `values` is a `with` block's `__exit__`. Native ones are taken not to."""
    method = next((value for value in reversed(values) if type(value) is MethodType), None)
    if method is None or type(method.__func__) is not FunctionType:
        return False
    if method.__func__ is _GeneratorContextManager.__exit__ and type(generator := method.__self__.gen) is Generator:  # type: ignore[attr-defined]
        return _recovers(generator.frame, generator.frame.pc)
    instructions = list(dis.get_instructions(method.__func__))
    returned = [
        before if each.opname == "RETURN_VALUE" and not each.is_jump_target else each
        for before, each in pairwise(instructions)
        if each.opname in ("RETURN_VALUE", "RETURN_CONST")
    ]
    return any("CONST" not in each.opname or each.argval for each in returned)
