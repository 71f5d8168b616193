"""Tells people what was not compiled and why: one warning for each cause, the logs, and the history for `explain`."""

from __future__ import annotations

import logging
import sys
import warnings
from collections import deque

from lockstep.capture.segment import BreakInfo
from lockstep.errors import EagerWarning, Location

_MOST_WARNINGS = 1024
_recompiles, _breaks, graph_log = (logging.getLogger(f"lockstep.{name}") for name in ("recompiles", "breaks", "graphs"))


class Journal:
    def __init__(self) -> None:
        self.warned: dict[BreakInfo, None] = {}
        self.history: deque[str] = deque(maxlen=64)

    def note(self, text: str) -> None:
        self.history.append(text)
        _recompiles.info("%s", text)

    def has_said(self, reason: str) -> bool:
        return any(cause.reason == reason for cause in list(self.warned))

    def warn(self, cause: BreakInfo, consequence: str) -> None:
        if cause in self.warned or len(self.warned) >= _MOST_WARNINGS:
            return
        self.warned[cause] = None
        message = f"{f'{cause.where}: ' if cause.where else ''}Lockstep {consequence}: {cause.reason}"
        _breaks.info("%s", message)
        where = cause.where or Location(sys.argv[0] if sys.argv else "", 0)
        warnings.warn_explicit(message, EagerWarning, where.file, where.line)
