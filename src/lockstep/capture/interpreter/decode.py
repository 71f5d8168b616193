"""Decodes a code object, once, into operations with their lines, exception handlers and live locals."""

from __future__ import annotations

import dis
import inspect
import os
import sys
from functools import cached_property
from types import CodeType
from typing import Any, NamedTuple

from lockstep.capture.interpreter.opcodes import STOP_ITERATION_INTRINSIC, TRANSLATIONS, Op, Site
from lockstep.errors import Location, is_users_file

JUMPS = ("jump", "if_true", "if_false", "if_none", "if_some")
_ENDS = ("jump", "return", "raise", "reraise", "raise_handled")
_READ_LOCALS = ("locals", "vars", "dir", "eval", "exec")
_CONSTRUCTS = {
    **dict.fromkeys(("BUILD_INTERPOLATION", "BUILD_TEMPLATE"), "a t-string"),
    "CALL_INTRINSIC_1": "type parameters or a `type` statement",
}
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE

OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Handler(NamedTuple):
    target: int
    depth: int
    pushes_position: bool


class Lines(NamedTuple):
    """A line of a file, or the lines of a loop."""

    file: str
    first: int
    last: int

    @staticmethod
    def of(where: Location) -> Lines:
        return Lines(where.file, where.line, where.line)

    def has(self, where: Location) -> bool:
        return self.first <= where.line <= self.last and where.file == self.file


class Code:
    """`problem` says why the code can't be interpreted, or is None."""

    def __init__(self, code: CodeType, module: str) -> None:
        self.code = code
        self.module = module
        self.title = f"{code.co_qualname}()"
        self.is_own = code.co_filename.startswith(OWN_FOLDER)
        package = module.partition(".")[0]
        self.is_standard = package in sys.stdlib_module_names and (
            code.co_filename.startswith(("<frozen", os.path.dirname(os.__file__)))
            and "site-packages" not in code.co_filename
        )
        self.is_user = not (self.is_own or self.is_standard or package == "torch" or code.co_filename == "<string>")
        self.is_library = not (self.is_user and is_users_file(code.co_filename))  # `is_user` lets packages count
        cells = tuple(name for name in code.co_cellvars if name not in code.co_varnames)
        self.slot_names = code.co_varnames + cells + code.co_freevars
        self.ops: list[Op] = []
        self.locations: list[Location] = []
        self.handlers: list[Handler | None] = []
        self.stops: dict[int, tuple[int, int, bool]] = {}
        self._heads: dict[int, int] = {}  # the line that a loop jumps back to. That of `while True` has no operation
        self.reads_locals = "f_locals" in code.co_names
        self.problem = "it is asynchronous" if code.co_flags & _ASYNC else self._translate()

    def _translate(self) -> str | None:
        bytecode = dis.Bytecode(self.code)
        instructions = list(bytecode)
        starts, lines, places = {}, {}, {}
        line = self.code.co_firstlineno
        for position, instruction in enumerate(instructions):
            starts[instruction.offset] = len(self.ops)
            try:
                self.ops += TRANSLATIONS[instruction.opname](Site(self.code, instructions, position, self.slot_names))
            except KeyError:
                return f"it uses {_CONSTRUCTS.get(instruction.opname, f'the instruction {instruction.opname}')}"
            line = lines[instruction.offset] = (instruction.positions and instruction.positions.lineno) or line
            if line not in places:
                places[line] = Location(self.code.co_filename, line)
            self.locations += [places[line]] * (len(self.ops) - len(self.locations))
            self.reads_locals |= instruction.opname == "LOAD_GLOBAL" and instruction.argval in _READ_LOCALS
        for pc, (name, arg) in enumerate(self.ops):
            if name in JUMPS:
                self.ops[pc] = name, starts[arg]
                if starts[arg] <= pc:
                    self._heads[starts[arg]] = lines[arg]
            elif name == "step":
                function, count, target, (drops, pushes) = arg
                self.ops[pc] = "apply", (function, count, ())
                self.stops[pc] = starts[target], drops, pushes
        self.handlers = [None] * len(self.ops)
        by_offset = {instruction.offset: instruction for instruction in instructions}
        for entry in bytecode.exception_entries:  # type: ignore[attr-defined]
            first = by_offset[entry.target]
            if first.opname == "CALL_INTRINSIC_1" and first.arg == STOP_ITERATION_INTRINSIC:
                continue  # the machine does this handler's work on every version
            if first.opname == "CLEANUP_THROW":
                continue  # `prelude.delegate` throws from the SEND before it
            start, end = starts[entry.start], starts.get(entry.end, len(self.ops))
            self.handlers[start:end] = [Handler(starts[entry.target], entry.depth, entry.lasti)] * (end - start)
        return None

    def keep_locals(self) -> None:
        """Count every local as live from now on, because other code has been seen to read them from the frame."""
        self.reads_locals = True
        vars(self).pop("live", None)

    @cached_property
    def loops(self) -> dict[int, Lines]:
        """By the operation that a round starts with."""
        ends = {arg: pc for pc, (name, arg) in enumerate(self.ops) if name in JUMPS and arg <= pc}
        spans = {start: [where.line for where in self.locations[start : end + 1]] for start, end in ends.items()}
        file = self.code.co_filename
        return {start: Lines(file, min(self._heads[start], *lines), max(lines)) for start, lines in spans.items()}

    @cached_property
    def live(self) -> list[int]:
        """For each operation, a bit mask of the locals that may be read from there on."""
        names = self.slot_names
        always = 1 | 1 << names.index("__class__") if "__class__" in names else 0
        live = [-1 if self.reads_locals else always] * (len(self.ops) + 1)
        changed = True
        while changed:
            changed = False
            for pc in reversed(range(len(self.ops))):
                mask = live[pc] | self._live_before(pc, live)
                changed |= mask != live[pc]
                live[pc] = mask
        return live

    def _live_before(self, pc: int, live: list[int]) -> int:
        name, arg = self.ops[pc]
        mask = 0 if name in _ENDS else live[pc + 1]
        if name in JUMPS:
            mask |= live[arg]
        elif name == "store":
            mask &= ~(1 << arg)
        elif name in ("load", "take", "make_cell"):
            mask |= 1 << arg
        if pc in self.stops:
            mask |= live[self.stops[pc][0]]
        if handler := self.handlers[pc]:
            mask |= live[handler.target]
        return mask


_decoded: dict[int, Code] = {}
_MOST_DECODED = 20_000


def decode(code: CodeType, namespace: dict[str, Any]) -> Code:
    # Keyed by identity, because equal code objects can come from different files.
    found = _decoded.get(id(code))
    if found is None:
        if len(_decoded) >= _MOST_DECODED:
            _decoded.clear()
        found = _decoded[id(code)] = Code(code, str(namespace.get("__name__", "")))
    return found
