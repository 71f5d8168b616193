"""Draws the masks that `native_dropout` draws on CUDA.

ATen starts at most as many threads as the GPU holds at once. Thread t draws from Philox4x32-10, with the seed as the
key, t as the counter's high half, and a quarter of the generator's offset as the start of its low half. Each round, a
thread takes `lanes` adjacent elements, and the threads stride over the tensor together:

| lanes | Elements of thread t in round r, of T threads | Counters in a round                        |
| 8     | `8 * (r * T + t)` and the next 7              | two                                        |
| 4     | `4 * (r * T + t)` and the next 3              | one                                        |
| 2     | `2 * (r * T + t)` and the next                | one, of which two words are thrown away    |
| 1     | `4 * r * T + t`, and three more, T apart      | one                                        |
"""

from __future__ import annotations

from bisect import bisect_left
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from lockstep.graph.gpu import Philox
from lockstep.kernels.triton.code import OFFSET, SEED, Access, Code

ATEN_BLOCK = 256

_COUNTERS = 512  # for each of our blocks
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10


class Draw(NamedTuple):
    lanes: int
    threads: int
    counters: int  # that are evaluated
    advance: int  # of the generator's offset

    @property
    def blocks(self) -> int:
        return -(-self.counters // _COUNTERS)


def draw_of(node: Philox, resident_threads: int) -> Draw:
    size, lanes = node.result.size, node.most_lanes
    while size % lanes:
        lanes //= 2
    threads = min(-(-size // ATEN_BLOCK) * ATEN_BLOCK, resident_threads)
    rounds = -(-size // (4 * threads))
    return Draw(lanes, threads, rounds * threads if lanes == 1 else size // min(lanes, 4), 4 * rounds)


@lru_cache(maxsize=256)
def threshold(probability: float, compared_in: torch.dtype) -> int:
    """How many of the 32-bit words, which stand for float32s in (0, 1], are below `probability`."""
    limit = probability if compared_in is torch.float64 else float(np.float32(probability))

    def uniform(word: int) -> float:
        return float(np.float32(word) * np.float32(2**-32) + np.float32(2**-33))

    return bisect_left(range(1 << 32), limit, key=uniform)


class MaskForm(NamedTuple):
    """Its words are the size, the threads, the threshold, how far past the frame's offset it starts, and the mask."""

    lanes: int
    mask: Access
    wide: bool  # counting the counters takes 64 bits

    @property
    def name(self) -> str:
        return f"philox_{self.lanes}"

    @property
    def warps(self) -> int:
        return 4

    def write(self, code: Code, block: str) -> None:
        size, threads, limit, skipped = (code.variable(code.word()) for _ in range(4))
        packed = min(self.lanes, 4)  # the bytes that one counter fills side by side, which are stored as one integer
        mask = code.buffer(self.mask, f"tl.int{8 * packed}")
        index = "tl.int64" if self.wide else "tl.int32"
        number = code.let(f"{block}.to({index}) * {_COUNTERS} + tl.arange(0, {_COUNTERS})")
        group = code.let(f"{number} // 2") if self.lanes == 8 else number
        thread, round_ = (code.let(f"{group} {op} {threads}.to({index})") for op in ("%", "//"))
        step = f"{round_} * 2 + {number} % 2" if self.lanes == 8 else round_
        low = code.let(f"((tl.load(words + {OFFSET}) + {skipped}).to(tl.uint64) >> 2) + ({step}).to(tl.uint64)")
        counter = [*_halves(code, low), code.let(f"{thread}.to(tl.uint32)"), _word(code, 0)]
        drawn = _philox(code, counter, _halves(code, code.let(f"tl.load(words + {SEED}).to(tl.uint64)")))
        kept = [code.let(f"({word}.to(tl.int64) < {limit}).to(tl.int32)") for word in drawn]
        if self.lanes > 1:
            joined = " | ".join(f"({flag} << {8 * place})" for place, flag in enumerate(kept[:packed]))
            code.line(f"tl.store({mask} + {number}, {joined}, mask={number} < {size} // {packed})")
            return
        for place, flag in enumerate(kept):
            element = code.let(f"({round_} * 4 + {place}) * {threads} + {thread}")
            code.line(f"tl.store({mask} + {element}, {flag}, mask={element} < {size})")


def _word(code: Code, number: int) -> str:
    return code.let(f"tl.full((), {number}, tl.uint32)")


def _halves(code: Code, wide: str) -> list[str]:
    return [code.let(f"{wide}.to(tl.uint32)"), code.let(f"({wide} >> 32).to(tl.uint32)")]


def _philox(code: Code, counter: list[str], key: list[str]) -> list[str]:
    first, second = (_word(code, each) for each in _MULTIPLIERS)
    for _ in range(_ROUNDS):
        a, b, c, d = counter
        mixed = (
            f"tl.umulhi({second}, {c}) ^ {b} ^ {key[0]}",
            f"{second} * {c}",
            f"tl.umulhi({first}, {a}) ^ {d} ^ {key[1]}",
            f"{first} * {a}",
        )
        counter = list(map(code.let, mixed))
        key = [code.let(f"{part} + {_word(code, step)}") for part, step in zip(key, _KEY_STEPS, strict=True)]
    return counter
