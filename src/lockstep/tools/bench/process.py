"""Keeps an object in a process of its own, so that a crash, a hang or running out of memory ends only that."""

from __future__ import annotations

import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from lockstep.errors import in_one_line
from lockstep.tools.usage import UsageError

_SECONDS_TO_EXIT = 10


class Lost(Exception):
    """The process can do no more. `status` says how it ended in a word or two."""

    def __init__(self, status: str, detail: str) -> None:
        super().__init__(status, detail)
        self.status = status
        self.detail = detail


class Process:
    """`limit` is the most seconds that all its calls may take together. What it prints is added to `log`."""

    def __init__(
        self,
        kind: Callable[[Any], object],
        argument: object,
        *,
        environment: Mapping[str, str],
        limit: float,
        log: Path,
    ) -> None:
        self._limit = self._time_left = limit
        self._working = False
        spawn = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe()
        self._process = spawn.Process(target=_serve, args=(theirs, kind, argument, log))
        # A spawned process inherits its environment, and a preloaded allocator has to be there from the start.
        with mock.patch.dict(os.environ, environment):
            self._process.start()
        theirs.close()

    def call(self, method: str) -> Any:
        start, self._working = time.monotonic(), True
        try:
            self._pipe.send(method)
            if not self._pipe.poll(max(self._time_left, 0)):
                raise Lost("timed out", f"still running after {self._limit:g} s")
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise self._death() from None
        self._working = False
        self._time_left -= time.monotonic() - start
        if isinstance(answer, Lost):
            raise answer
        return answer

    def close(self) -> None:
        if self._pipe.closed:
            return
        self._pipe.close()
        if not self._working:
            self._process.join(_SECONDS_TO_EXIT)
        if hasattr(os, "killpg") and self._process.pid is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with any C++ compilers that it started
        self._process.kill()
        self._process.join()

    def _death(self) -> Lost:
        self._process.join(_SECONDS_TO_EXIT)
        code = self._process.exitcode
        if code is None or code >= 0:
            return Lost("crashed", f"exited with code {code}")
        name = signal.Signals(-code).name
        return Lost("crashed", f"ended by {name}" + (", as when memory runs out" if name == "SIGKILL" else ""))


def _serve(parent: Connection, kind: Callable[[Any], object], argument: object, log: Path) -> None:
    if hasattr(os, "setsid"):
        os.setsid()
    with log.open("ab") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    served = None
    while True:
        try:
            method = parent.recv()
        except EOFError:
            return
        try:
            served = served or kind(argument)
            answer = getattr(served, method)()
        except Exception as error:
            traceback.print_exc()
            no_memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
            detail = str(error) if isinstance(error, UsageError) else in_one_line(error)
            answer = Lost("out of memory" if no_memory else "error", detail)
        parent.send(answer)
