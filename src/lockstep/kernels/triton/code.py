"""The text of one Triton function, and how its arguments reach it.

Every argument is a 64-bit word that stays the same from call to call. An address that can change is read from the
*frame*, an array of words on the device, so a captured launch can be replayed on other tensors.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import count
from typing import NamedTuple, Protocol

STATUS, SEED, OFFSET, NAMED_WORDS = range(4)
"""Words of the frame. `STATUS` is the lowest number of a check that has failed. The other two are the generator's."""

NO_FAILURE = 1 << 62
ALIGNMENT = 16
"""Bytes in the widest load."""


class Access(NamedTuple):
    """A buffer is one word, its offset in the arena, or else two: a position in the frame and an offset from there."""

    in_arena: bool
    aligned: bool


class Code:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.word: Callable[[], str] = str  # gives the next argument
        self._names = count()
        self._known: ChainMap[str, str] = ChainMap()

    def line(self, text: str) -> None:
        self.lines.append("    " * len(self._known.maps) + text)

    def variable(self, expression: str) -> str:
        """A new name. None is used twice, because Triton would require both uses to have one type."""
        name = f"v{next(self._names)}"
        self.line(f"{name} = {expression}")
        return name

    def let(self, expression: str) -> str:
        """A name for an expression, which is computed once in a scope."""
        if expression.isidentifier():
            return expression
        if expression not in self._known:
            self._known[expression] = self.variable(expression)
        return self._known[expression]

    @contextmanager
    def under(self, header: str) -> Iterator[None]:
        self.line(header)
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents

    @contextmanager
    def loop(self, start: object, stop: object, step: int = 1) -> Iterator[str]:
        index = f"i{next(self._names)}"
        with self.under(f"for {index} in range({start}, {stop}, {step}):"):
            yield index

    def buffer(self, access: Access, element: str) -> str:
        """Takes the buffer's words, and gives a pointer to its first element."""
        base = "arena" if access.in_arena else f"tl.load(words + {self.word()})"
        pointer = f"({base} + {self.word()}).to(tl.pointer_type({element}))"
        return self.variable(f"tl.multiple_of({pointer}, {ALIGNMENT})" if access.aligned else pointer)


class Form(Protocol):
    """All that decides the code for one piece of work."""

    @property
    def name(self) -> str: ...

    @property
    def warps(self) -> int: ...

    def __hash__(self) -> int: ...

    def write(self, code: Code, block: str) -> None:
        """Write what block number `block` does."""


class Source(NamedTuple):
    """A function of words: the frame's address, the arena's, and then the launch's own."""

    name: str
    text: str
    warps: int


class Binary(NamedTuple):
    """A compiled `Source`, and what a block of it needs."""

    name: str
    cubin: bytes
    warps: int
    shared_bytes: int


@lru_cache(maxsize=1024)
def single(form: Form) -> Source:
    """A function that takes its form's words as arguments."""
    code, taken = _opening(), count()
    code.word = lambda: f"a{next(taken)}"
    form.write(code, "block")
    return _source(form.name, code, next(taken), form.warps)


@lru_cache(maxsize=256)
def batch(forms: tuple[Form, ...]) -> Source:
    """A function that does many pieces of work. Its arguments are the address of a `batch_table`, and its shift."""
    code = _opening()
    table = code.let("a0.to(tl.pointer_type(tl.int64))")
    row = code.let(f"{table} + tl.load({table} + (block >> a1.to(tl.int32)))")
    block = code.let(f"block - tl.load({row}).to(tl.int32)")
    chosen = code.let(f"tl.where({block} < tl.load({row} + 1), tl.load({row} + 2), -1)")
    for number, form in enumerate(forms):
        taken = count(3)
        code.word = lambda taken=taken: f"tl.load({row} + {next(taken)})"  # type: ignore[misc]
        with code.under(f"if {chosen} == {number}:"):
            form.write(code, block)
    return _source(f"batch_{forms[0].name}", code, 2, max(form.warps for form in forms))


_LONGEST_INDEX = 4096


def batch_table(pieces: Sequence[tuple[int, int, Sequence[int]]]) -> tuple[list[int], int, int]:
    """For pieces given as (blocks, number of the form, words): the table, its shift, and the blocks in all.

    The table starts with an index, which gives the place of a piece's row for each `1 << shift` blocks. A row has the
    piece's first block, its number of blocks, its form and its words.
    """
    shift = ((sum(blocks for blocks, _, _ in pieces) - 1) // _LONGEST_INDEX).bit_length()
    entries = [-(-blocks >> shift) for blocks, _, _ in pieces]
    start = sum(entries)
    index: list[int] = []
    rows: list[int] = []
    for (blocks, form, words), repeats in zip(pieces, entries, strict=True):
        first = len(index) << shift
        index += [start + len(rows)] * repeats
        rows += [first, blocks, form, *words]
    return index + rows, shift, start << shift


def _opening() -> Code:
    code = Code()
    code.line("words = frame.to(tl.pointer_type(tl.int64))")
    code.line("block = tl.program_id(0)")
    return code


def _source(name: str, code: Code, used: int, warps: int) -> Source:
    names = ", ".join(["frame", "arena", *(f"a{number}" for number in range(used))])
    return Source(name, "\n".join([f"def {name}({names}):", *code.lines, ""]), warps)
