"""Records the Python that torch calls back during one of the trace's calls, as a region of that call."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import Any

from lockstep import torch_private
from lockstep.capture.contents import items_of
from lockstep.capture.expressions import Attribute
from lockstep.capture.heap import base_of
from lockstep.capture.policy import Hint
from lockstep.capture.registry import Break, type_rule
from lockstep.capture.tensors.operations import result_template
from lockstep.capture.tensors.recording import Registration, TensorRecording
from lockstep.trace.ir import Region


class Interceptor:
    """Stands in for a function that torch will call. Once its recording is over, it just calls the function.

    `hint` makes later recordings break where the function was handed over, and `name` says what it is in messages.
    """

    def __init__(self, rec: TensorRecording, function: Any, hint: Hint, name: str) -> None:
        rec.thread.read_all()
        self.function, self.hint, self.name = function, hint, name
        self.callback = rec.trace.new_callback()
        self.registration: Registration | None = None
        self._rec, self._thread = weakref.ref(rec), threading.get_ident()

    def belongs_to(self, rec: TensorRecording) -> bool:
        return self._rec() is rec

    def register(self, rec: TensorRecording, holder: Any) -> Registration:
        """Note that autograd may call it for as long as `holder` lives."""
        reason = f"{self.name} has to run in a backward that is not in the same graph"
        rec.registered.append(registration := Registration(self.hint, reason, weakref.ref(holder)))
        return registration

    def __call__(self, *args: Any) -> Any:
        rec = self._rec()
        if rec is None or rec.attempt.abandoned or threading.get_ident() != self._thread:
            return self.function(*args)
        trace, regions, nodes = rec.trace, rec.trace.regions, rec.trace.nodes
        rec.attempt.enter(self.hint, self.name)
        trace.nodes, trace.regions, rec.thread.current_mode = [], None, None
        try:
            return self._record(rec, args, regions)
        finally:
            trace.nodes, trace.regions, rec.thread.current_mode = nodes, regions, None
            rec.attempt.leave()

    def _record(self, rec: TensorRecording, args: Sequence[Any], regions: list[Region] | None) -> Any:
        try:
            if regions is None:
                raise Break("the caller is native code that is not recorded")
            parameters = self.parameters(rec, args)
        except Break as refusal:
            rec.attempt.abandon_scopes(refusal.reason)
            return self.function(*args)
        rec.trace.may_vary(parameters)
        try:
            result = rec.call_back(self.function, self.arguments(rec, args))
        except Exception as error:
            if not torch_private.stops_recomputation(error):
                rec.attempt.abandon_scopes(f"a {type(error).__name__} is raised")
            regions.append(Region(self.callback, parameters, tuple(rec.trace.nodes), None, stopped=True))
            raise
        try:
            returned = None if rec.attempt.abandoned else self.result(rec, result)
            regions.append(Region(self.callback, parameters, tuple(rec.trace.nodes), returned))
        except Break as refusal:
            rec.attempt.abandon_scopes(refusal.reason)
        return result

    def arguments(self, rec: TensorRecording, args: Sequence[Any]) -> Sequence[Any]:
        return args

    def parameters(self, rec: TensorRecording, args: Sequence[Any]) -> tuple[Any, ...]:
        if self.registration and not torch_private.backward_keeps_graph():
            self.registration.freed, self.registration.hand_over = True, None
        return tuple([arriving(rec, arg) for arg in args])

    def result(self, rec: TensorRecording, value: Any) -> Any:
        return leaving(rec, value)


@type_rule(Interceptor)
def _left_by_an_earlier_recording(rec: TensorRecording, interceptor: Interceptor, /, *args: Any) -> Any:
    ref = rec.guards.operand(interceptor)
    return rec.call(rec.guards.read(Attribute(ref, "function"), interceptor.function, ref), args)


def leaving(rec: TensorRecording, value: Any) -> Any:
    """How the trace holds a value that Python hands to autograd, which looks only for tensors, alone or in a tuple."""
    if base_of(value) is tuple:
        return tuple([tensor_or_none(rec, item) for item in items_of(rec, value)])
    return tensor_or_none(rec, value)


def tensor_or_none(rec: TensorRecording, value: Any) -> Any:
    if base_of(value) is not None and torch_private.transforms_are_active():
        raise Break("torch.func would look for tensors inside a container")
    return rec.trace.variable(value) if rec.is_tensor(value) else None


def arriving(rec: TensorRecording, value: Any) -> Any:
    """The same for a value that autograd hands to Python. What came from Python in the first place is left out."""
    if type(value) is tuple:
        parts = tuple([arriving(rec, item) for item in value])
        return parts if any(part is not None for part in parts) else None
    is_new = rec.is_tensor(value) and not rec.trace.knows(value) and id(value) not in rec.outside
    return result_template(rec, value) if is_new else None
