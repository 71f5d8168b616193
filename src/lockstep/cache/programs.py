"""Keeps a trace's fused graph, so that a later process skips lowering and every pass."""

from __future__ import annotations

import logging

from lockstep import store
from lockstep.cache import codec, keys
from lockstep.lower.lowering import Lowered
from lockstep.trace.ir import Check, NumberVar, Trace, variables_in, walk

_log = logging.getLogger("lockstep.cache")


class Slot:
    """A trace's place in the cache. A trace that has none is never found and never stored."""

    def __init__(self, trace: Trace, *choices: object) -> None:
        results = [node.result for node in walk(trace.nodes) if not isinstance(node, Check)]
        self._numbers = [var for var in variables_in([trace.numbers, results]) if isinstance(var, NumberVar)]
        try:
            self._key = keys.trace_key(trace, *choices) if store.limit() else None
        except codec.Unstorable as error:
            _log.info("a trace is not cached: %s", error)
            self._key = None

    def load(self) -> Lowered | None:
        """The result's graph is already fused."""
        if self._key is None or (text := store.read(store.PROGRAM, self._key)) is None:
            return None
        try:
            graph, interface, signature, pinned = codec.decode(text)
        except ValueError as error:
            _log.info("an entry is rebuilt: %s", error)
            return None
        if any(repr(self._numbers[position].example) != value for position, value in pinned):
            return None
        return Lowered(graph, interface, tuple(self._numbers[position] for position, _ in pinned), None, signature)

    def save(self, fused: Lowered) -> None:
        if self._key is None:
            return
        positions = {var: position for position, var in enumerate(self._numbers)}
        pinned = [(positions[var], repr(var.example)) for var in fused.pinned]
        try:
            store.write(store.PROGRAM, self._key, codec.encode((fused.graph, fused.interface, fused.signature, pinned)))
        except codec.Unstorable as error:
            _log.info("a program is not cached: %s", error)
