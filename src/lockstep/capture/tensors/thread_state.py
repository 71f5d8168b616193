"""The part of a recording that follows the thread's settings, such as grad mode and autocast."""

from __future__ import annotations

from typing import Any

import torch

from lockstep import torch_private
from lockstep.capture.effects import Effect, EffectLog
from lockstep.capture.expressions import Apply, Label
from lockstep.capture.guards import GuardBuilder
from lockstep.capture.interpreter.machine import call_for_program
from lockstep.capture.policy import Hint
from lockstep.capture.registry import name_of
from lockstep.trace.ir import Mode
from lockstep.trace.replay import AUTOCAST_DEVICES


class ThreadState:
    def __init__(self, guards: GuardBuilder, effects: EffectLog) -> None:
        self._guards, self._effects = guards, effects
        self.settings: dict[tuple[Any, ...], Any] = {}  # what replays will have, by getter and arguments
        self.setters: dict[tuple[Any, ...], Any] = {}
        self.current_mode: Mode | None = None  # a rule that changes a setting clears this
        self.began_in_inference_mode = torch.is_inference_mode_enabled()
        self.inference_modes: dict[int, tuple[Effect, bool]] = {}  # each open one's entry, and the grad mode before it
        self.ranges: list[tuple[str, str | None]] = []  # of the profiler, opened and closed in the segment
        self.switched: dict[Any, Hint] = {}  # for the getter of each switch that the trace sets, where it first did
        for what, (probe, *args) in torch_private.THREAD_HOOKS.items():
            guards.expect_equal(Apply(probe, *args), probe(*args), Label("the use of {!s}", what))

    def setting(self, getter: Any, *args: Any) -> Any:
        """Read one of the thread's settings. The first read is guarded, so the rest follow from recorded changes."""
        value = call_for_program(getter, *args)
        if (getter, *args) not in self.settings:
            self.settings[getter, *args] = value
            self._guards.expect_equal(Apply(getter, *args), value, Label("{!s}", name_of(getter)))
        return value

    def log_changes(self) -> None:
        for (getter, *args), setter in self.setters.items():
            if (value := getter(*args)) != self.settings[getter, *args]:
                self.settings[getter, *args] = value
                self._effects.defer(setter, *args, value)

    def read_all(self) -> None:
        """Guard every setting now, since native code is about to change some of them around a callback."""
        for kind in AUTOCAST_DEVICES:
            self.setting(torch.get_autocast_dtype, kind)
        for getter in (torch.is_autocast_cache_enabled, autocast_nesting, *torch_private.SWITCHES.values()):
            self.setting(getter)
        self.mode()

    def mode(self) -> Mode:
        if self.current_mode is None:
            self.setting(torch.get_default_dtype)
            self.setting(torch_private.deterministic_algorithms)
            casting = [kind for kind in AUTOCAST_DEVICES if self.setting(torch.is_autocast_enabled, kind)]
            self.current_mode = Mode(
                self.setting(torch.is_grad_enabled),
                self.setting(torch.is_inference_mode_enabled),
                tuple((kind, self.setting(torch.get_autocast_dtype, kind)) for kind in casting),
                not casting or self.setting(torch.is_autocast_cache_enabled),
            )
        return self.current_mode


def autocast_nesting() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
