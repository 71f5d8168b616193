"""torch.func, and the switches that the trace sets in their turn.

The transforms' Python is interpreted. The native calls with which it enters a level and wraps tensors become nodes, so
lowering runs PyTorch's own batching rules and derivatives, and sees only the ATen calls that they make.
"""

from __future__ import annotations

from typing import Any

from lockstep import torch_private
from lockstep.capture.interpreter.frames import user_location
from lockstep.capture.policy import Hint, Kind
from lockstep.capture.pure import derive, pinned
from lockstep.capture.registry import Break, methods, rule
from lockstep.capture.rules.operators import PURE_TYPES
from lockstep.capture.tensors.graph import any_has
from lockstep.capture.tensors.inputs import hook_finders
from lockstep.capture.tensors.operations import record, record_as, template
from lockstep.capture.tensors.recording import TensorRecording
from lockstep.capture.values import BY_VALUE


def _no_result(rec: TensorRecording, result: Any) -> None:
    return None


def _hint_for(rec: TensorRecording, function: Any) -> Hint:
    """To run the outermost function of torch.func natively, or else this call."""
    for depth, frame in enumerate(rec.frames):
        if frame.code.module in torch_private.TRANSFORM_MODULES:
            return Hint(Kind.NATIVE_FUNCTION, user_location(rec.frames[:depth]), frame.code.title)
    rec.attempt.break_if_hinted(Kind.UNTRACEABLE_CALL, function.__name__)
    return rec.attempt.hint(Kind.UNTRACEABLE_CALL, function.__name__)


@rule(*torch_private.LEVELS)
def _enter(rec: TensorRecording, enter: Any, *args: Any) -> int:
    """The level is a constant, since the guards see to it that none is open when the segment starts."""
    hint = _hint_for(rec, enter)
    rec.thread.read_all()
    for find in (
        any_has("__dict__"),
        *hook_finders(),
    ):  # on first use they probe with tensors, which a transform forbids
        find([])
    level = record_as(rec, enter, args, template(rec, args), _no_result, enter.__name__)
    rec.transforms.append(hint)
    rec.attempt.enter(hint, "a transform of torch.func")
    rec.thread.current_mode = None
    return level


@rule(*torch_private.LEVELS.values())
def _leave(rec: TensorRecording, leave: Any, **kwargs: Any) -> Any:
    if not rec.attempt.scopes:
        raise Break("it leaves a transform that it entered before a break")
    kwargs = pinned(rec, kwargs)
    level = record_as(rec, leave, (), (), _no_result, leave.__name__, kwargs, kwargs)
    rec.attempt.leave()
    return level


rule(*torch_private.WRAPPING)(record)


@rule(*torch_private.WRAPPER_QUERIES)
def _ask_wrapper(rec: TensorRecording, function: Any, *tensors: Any) -> Any:
    template(rec, tensors)
    return rec.native(function, *tensors)


@rule(*torch_private.SWITCHES.values())
def _read_switch(rec: TensorRecording, getter: Any) -> Any:
    return rec.thread.setting(getter)


@rule(*torch_private.SWITCHES)
def _switch(rec: TensorRecording, setter: Any, *args: Any) -> None:
    getter = torch_private.SWITCHES[setter]
    rec.thread.setting(getter)
    rec.thread.switched.setdefault(getter, _hint_for(rec, setter))
    record(rec, setter, *args)


BY_VALUE.add(torch_private.AttentionKernel)
PURE_TYPES.add(torch_private.AttentionKernel)
rule(*(each.__func__ for each in methods(torch_private.AttentionKernel, "__eq__ __ne__ __hash__ __int__ __index__")))(
    derive
)
