"""Kernels, which are what code generators read, and the launches that bind them to values.

A kernel is a nest of `outer` axes, which count rows, and `inner` axes, which run along a row. Its body is in SSA form
and says nothing of passes over a row, vectors or threads: those are each generator's to choose. The first axis has
its length only at launch, so kernels are shared between layers and between tensors of different sizes.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch

from lockstep.errors import Location
from lockstep.graph.ir import Failure, Value
from lockstep.graph.sizes import Variable, variable

LONG = 1 << 17


def size_variable(number: int, long: bool) -> int:
    """A kernel's stand-in for one of its launch's `sizes`. Its hint is coarse, so that kernels are still shared.

    The hint decides how the code divides its work, and a kernel is named after its text, so the name shows the hint.
    """
    return variable(f"L{number}", LONG) if long else variable(f"p{number}", 64)


def size_number(each: Variable) -> int:
    return int(each.source[1:])


class Instruction(NamedTuple):
    """An operation of `graph.loops`, or one of these. `strides` has an entry for each axis.

    | op           | args           | meaning                                                                      |
    | `const`      |                | the number spelt in `detail`                                                 |
    | `position`   |                | the sum of each index times its stride, plus the number in `detail`          |
    | `size`       |                | the launch's size number `buffer`                                            |
    | `load`       | [shift]        | from `buffer` at `strides`, moved by `shift` elements                        |
    | `load_bit`   | [shift]        | the same from a buffer of bits, with a last stride of 1 and one shift for it |
    | `reduce`     | value          | the row's values combined by the operation in `detail`                       |
    | `store`      | value          | to `buffer` at `strides`                                                     |
    | `store_row`  | value          | the same, once for each row                                                  |
    | `scatter`    | value, [shift] | a store, moved by `shift`, and combined with what is there if `detail` is set |
    | `store_if`   | value, mask    | a store of the elements at which `mask` is true                              |
    | `accumulate` | value          | combines the rows of each band into a row of `buffer`                        |
    | `check`      | condition      | reports the launch's failure number `buffer` if the condition is ever false  |
    """

    op: str
    dtype: torch.dtype
    args: tuple[int, ...] = ()
    buffer: int = -1
    strides: tuple[int, ...] = ()
    detail: str = ""


class Kernel(NamedTuple):
    """`outer` leaves out the first axis. With no `inner` axes, the first axis is the only one.

    Any other extent or stride that varies between calls is one of `sizes` variables, made by `size_variable`.

    A stored buffer may be the same memory as a loaded one with the same strides: a generator must be done with an
    element's loads before it stores that element.
    """

    outer: tuple[int, ...]
    inner: tuple[int, ...]
    sizes: int
    buffers: int
    body: tuple[Instruction, ...]
    serial: bool  # its scatters can collide, so it must run in order
    in_slabs: bool  # though they collide only at the same place on the first axis

    @property
    def width(self) -> int:
        return prod(self.inner)

    def has(self, *ops: str) -> bool:
        return any(instruction.op in ops for instruction in self.body)


@dataclass(frozen=True, slots=True, eq=False)
class Launch:
    """`buffers` gives a value and an offset in elements for each of the kernel's buffers.

    `may_overwrite` lists, for a result, the operands whose memory it can take if nothing reads them later. `takes`
    gives the operand whose memory a scatter's result must take.
    """

    kernel: Kernel
    length: int
    bands: int
    sizes: tuple[int, ...]
    buffers: tuple[tuple[Value, int], ...]
    failures: tuple[Failure, ...]
    reads: tuple[Value, ...]
    defines: tuple[Value, ...]
    may_overwrite: dict[Value, list[Value]]
    takes: dict[Value, Value]
    where: Location
