"""What a recording remembers only to save work. Losing an entry would repeat a guard or a search, and nothing else."""

from __future__ import annotations

from typing import Any

from lockstep.capture.expressions import Ref
from lockstep.capture.registry import Rule


class Cache:
    """Keys hold the `id`s of objects. Where nothing else keeps such an object alive, its entry does."""

    def __init__(self) -> None:
        self.rules: dict[int, tuple[Rule | None, Any]] = {}  # for a callable that has none registered
        self.results: dict[tuple[Any, ...], tuple[Any, Any]] = {}  # of pure functions and queries, with their arguments
        self.lookups: dict[tuple[Any, ...], Any] = {}  # of names in classes, until a class is written to
        self.lengths: dict[int, int] = {}  # the symbol for an outside list's length on entry
        self.entries: dict[int, tuple[Ref, Ref, dict[int, int]]] = {}  # a dict's keys and values, and each key's index
        self._seen: dict[tuple[int, str], Any] = {}

    def is_first(self, obj: Any, purpose: str) -> bool:
        """True only the first time that it is asked about this object and purpose."""
        if (id(obj), purpose) in self._seen:
            return False
        self._seen[id(obj), purpose] = obj
        return True
