"""Keeps replays on different threads from undoing each other's changes, and compilation safe across a fork.

A replay reads in its guards and writes after its program, and other threads run in between. So replays that change the
same object take turns, in order of arrival. A recording can't know what it will change, and waits for all of them.
"""

from __future__ import annotations

import gc
import os
import threading
from _thread import _count as count_other_threads
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import lockstep.native.fork  # noqa: F401  (its hook must be registered before the one below)

_RARELY = 1_000_000
_RECORDING_KEEPS_TURN = 1.0  # seconds; it may be polling for something that a waiting thread will do
_FORK_WAITS = 5.0  # seconds; the compiling thread may need a lock that another library has taken for the fork

_compiling = threading.RLock()
_usual_threshold = gc.get_threshold()[0]
_queue: list[_Turn] = []
_latest_commit = object()  # replaced whenever a replay that had its turn is over


class _Stale(Exception):
    """What the guards read may have changed since. Nothing has been done yet, so they can run again."""


class _Turn:
    __slots__ = ("done", "granted", "is_recording", "objects", "overdue", "since", "thread")

    def __init__(self) -> None:
        self.since, self.thread = _latest_commit, threading.get_ident()
        self.objects: set[int] = set()
        self.granted = self.is_recording = self.overdue = False

    def claim(self, *objects: Any) -> None:
        """Called between the guards and the program, with all that the segment changes."""
        wanted = set(map(id, objects))
        if wanted <= self.objects:  # it has waited for these, and the guards have run since
            self.granted = True
            return
        self.leave()
        self.objects = wanted
        if self.wait():
            raise _Stale
        self.granted = True

    def wait(self) -> bool:
        """Join the queue, and say whether another thread may have changed something since this turn began."""
        self.done = threading.Lock()
        self.done.acquire()
        _queue.append(self)
        ahead = _queue.copy()
        del ahead[ahead.index(self) :]
        if ahead and any(turn.thread == self.thread for turn in ahead):  # a nested call would wait for itself
            return False
        for turn in ahead:
            conflicts = self.is_recording or turn.is_recording or not self.objects.isdisjoint(turn.objects)
            if conflicts and not turn.overdue:
                done = turn.done
                if done.acquire(timeout=_RECORDING_KEEPS_TURN if turn.is_recording else -1):
                    done.release()
                else:
                    turn.overdue = True
        return self.since is not _latest_commit

    def leave(self) -> None:
        global _latest_commit
        if self.granted:
            _latest_commit = object()
        if self in _queue:
            _queue.remove(self)
            self.done.release()


def taking_turns(run: Callable[..., Any]) -> Callable[..., Any]:
    """`run` is a segment's function, which calls `claim` on its last argument unless that is None."""

    def run_in_turn(first: Any, args: Any, kwargs: Any) -> Any:
        if not count_other_threads():
            return run(first, args, kwargs)
        turn = _Turn()
        try:
            while True:
                try:
                    return run(first, args, kwargs, turn)
                except _Stale:
                    turn.since = _latest_commit
        finally:
            turn.leave()

    return run_in_turn


@contextmanager
def turn_to_record() -> Iterator[None]:
    turn = _Turn()
    turn.granted = turn.is_recording = True
    try:
        turn.wait()
        yield
    finally:
        turn.leave()


def compile_lock() -> threading.RLock:
    return _compiling


@contextmanager
def rare_collection() -> Iterator[None]:
    """Recording and compiling make many small objects that stay, and scanning them again and again doubles the time."""
    global _usual_threshold
    before = gc.get_threshold()[0]
    if before == _RARELY:  # another thread will put it back
        yield
        return
    _usual_threshold = before
    gc.set_threshold(before and _RARELY)
    try:
        yield
    finally:
        gc.set_threshold(before)


def _before_fork() -> None:
    """A compilation imports modules, and a child could never finish an import that another thread had begun."""
    if _compiling.acquire(timeout=_FORK_WAITS):
        _compiling.release()


def _after_fork_in_child() -> None:
    """Only the thread that forked is left, so nothing that the others held would ever be given back."""
    global _compiling
    _compiling = threading.RLock()
    _queue.clear()
    if gc.get_threshold()[0] == _RARELY:
        gc.set_threshold(_usual_threshold)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
