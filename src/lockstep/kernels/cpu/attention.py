"""Attention and its backward, a tile of scores at a time, so that the scores never leave the cache.

Forward keeps a running maximum and sum for each query. Backward computes each tile's probabilities again from those.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch

from lockstep.graph.ir import View
from lockstep.graph.loops import Attention
from lockstep.kernels.cpu import elements, maths, products, rounds, thin
from lockstep.kernels.cpu.elements import IN_MEMORY
from lockstep.kernels.cpu.lookahead import Lookahead
from lockstep.kernels.cpu.rounds import Phase
from lockstep.native.ir import F64, I8, I64, PTR, VOID, Function, Module, Reg, Type, Variable
from lockstep.native.scratch import Scratch

FORWARD, BACKWARD, _SHARE, _UPCOMING = "attention", "attention_backward", "backward_share", "upcoming"

# The arguments, as 64-bit words. Each operand follows them as its address, or 0, and its four strides.
# Backward then has the words of `rounds`.
_PRODUCT, _HEADS, _KEY_HEADS, _QUERIES, _KEYS, _WIDTH, _VALUE_WIDTH = range(7)
_CAUSAL, _SAFE, _WHOLE_ROWS, _SCALE, _BOOST, _BATCH, _FIRST = range(7, 14)
OPERANDS = ("query", "key", "value", "bias", "keep", "out", "top", "total", "query_runs", "key_runs")
_BY_KEY, _BY_SCORE = ("key", "value", "to_key", "to_value"), ("bias", "keep", "to_bias")
GRADIENTS = ("grad", "to_query", "to_key", "to_value", "to_bias")
_ROUNDS = _FIRST + 5 * len(OPERANDS + GRADIENTS)

_TILE_ROWS, _TILE_KEYS = 96, 256
_HEIGHTS = 12  # a multiple of the rows in a product's own tile
_PITCH = (
    _TILE_KEYS + 16
)  # room for a vector past the end, and so that a tile's rows don't all fall in the same cache sets
_TILE = _TILE_ROWS * _PITCH
_WORK_PER_THREAD = 1 << 17
_HIDES, _SHOWS = -1e30, -1e20  # biases. A key at or below the first has no weight beside one above the second


def describe(node: Attention, product: int) -> tuple[list[int], list[View | None], list[int]]:
    """The first arguments, the operands, and the arguments for `split`."""
    node = _heads_as_queries(node)
    batch, queries, keys = node.sizes
    (heads, width), (key_heads, value_width) = node.query.shape[1::2], node.value.shape[1::2]
    factors = struct.unpack("2q", struct.pack("2d", node.scale, node.boost))
    flags = node.causal, node.safe, node.whole_rows
    words = [product, heads, key_heads, queries, keys, width, value_width, *flags, *factors, batch]
    operands = [getattr(node, name) for name in (*OPERANDS, *GRADIENTS)]
    return words, operands, [node.grad is not None, batch * heads, batch * key_heads, queries, keys * width]


def _heads_as_queries(node: Attention) -> Attention:
    """With one query, the heads that share their keys become the rows of one tile, which reads those keys once."""
    (batch, heads, queries, _), key_heads = node.query.shape, node.key.shape[1]
    is_plain = not (node.causal or node.grad or node.keep or node.query_runs or node.key_runs)
    if queries != 1 or not is_plain or type(heads) is not int or type(key_heads) is not int:
        return node

    def folded(view: View) -> View:
        by_batch, by_head, _, step = view.strides
        shape = batch, key_heads, heads // key_heads, view.shape[3]
        return view._replace(shape=shape, strides=(by_batch, by_head * shape[2], by_head, step))

    query, out, top, total = map(folded, (node.query, node.out, node.top, node.total))
    return replace(node, query=query, out=out, top=top, total=total, bias=node.bias and folded(node.bias))


def split(backward: bool, heads: int, key_heads: int, queries: int, work_per_query: int) -> tuple[int, int]:
    """The units of work, and the fewest worth giving a thread. The heads are those of the whole batch."""
    units = key_heads if backward else heads * -(-queries // _TILE_ROWS)
    return units, max(1, _WORK_PER_THREAD * units // (heads * queries * work_per_query))


class _Matrix(NamedTuple):
    start: Reg
    pitch: Reg
    step: Reg
    element: Type

    def line(self, row: Reg) -> Reg:
        return self.start.at(self.element, row * self.pitch)

    def address(self, row: Reg, column: Reg | int) -> Reg:
        return self.line(row).at(self.element, self.step * column)

    def part(self, row: Reg, column: Reg | int = 0) -> _Matrix:
        return self._replace(start=self.address(row, column))

    @property
    def transposed(self) -> _Matrix:
        return self._replace(pitch=self.step, step=self.pitch)


class _Run(NamedTuple):
    """The tokens of a sequence that take part, and the row of the first in the packed operands."""

    first: Reg
    length: Reg
    row: Reg


class _Writer:
    def __init__(self, module: Module, name: str, dtype: torch.dtype, vector_bits: int) -> None:
        f = self.f = module.function(name, VOID, I64, I64, PTR)
        self.dtype, self.element, self.vector_bits = dtype, IN_MEMORY[dtype], vector_bits
        self.lanes = vector_bits // self.element.bits
        self.vector = self.element.times(self.lanes)
        self.arguments = f.parameters[2]
        self.heads, key_heads, self.most_queries, self.most_keys, self.width, self.value_width = (
            self.arguments.load(I64, word) for word in range(_HEADS, _CAUSAL)
        )
        self.sharing = self.heads / key_heads
        self.causal, self.safe, self.whole_rows = (
            self.arguments.load(I64, word).test("ne", 0) for word in range(_CAUSAL, _SCALE)
        )
        self.scale, self.boost = (
            elements.cast(self.arguments.load(F64, word), torch.float64, dtype) for word in (_SCALE, _BOOST)
        )
        self.most_tiles = (self.most_queries + (_TILE_ROWS - 1)) / _TILE_ROWS
        self.zero = f.constant(0)
        self._scratch = Scratch(f)
        self.ahead = Lookahead(self._scratch)
        self.product_words = f.stack(I64, products.PLAIN_WORDS)

    def _first_word(self, name: str) -> int:
        return _FIRST + 5 * (*OPERANDS, *GRADIENTS).index(name)

    def has(self, name: str) -> Reg:
        return self.arguments.load(I64, self._first_word(name)).test("ne", 0)

    def enter(self, unit: Reg, heads: Reg) -> tuple[Reg, Reg]:
        """A unit's sequence and head. Sets the sizes of that sequence.

        Where lengths differ the heads go outermost, so that each thread gets some of every sequence.
        """
        ragged, sequences = self.has("query_runs") | self.has("key_runs"), self.arguments.load(I64, _BATCH)
        batch, head = ragged.select(unit % sequences, unit / heads), ragged.select(unit / sequences, unit % heads)
        self._query_run = self._run("query_runs", batch, self.most_queries)
        self._key_run = self._run("key_runs", batch, self.most_keys)
        self.queries, self.keys = self._query_run.length, self._key_run.length
        self.tiles = (self.queries + (_TILE_ROWS - 1)) / _TILE_ROWS
        return batch, head

    def _run(self, name: str, batch: Reg, length: Reg) -> _Run:
        parts = [Variable(each) for each in (self.zero, length, self.zero)]
        with self.f.when(self.has(name)):
            for column, part in enumerate(parts):
                part.set(self.arguments.load(PTR, self._first_word(name)).load(I64, batch * 3 + column))
        return _Run(*(part.get() for part in parts))

    def operand(self, name: str, batch: Reg, head: Reg) -> _Matrix:
        """From the first token that takes part."""
        whole = self.whole(name, batch, head)
        if name in _BY_SCORE:
            return whole.part(self._query_run.first, self._key_run.first)
        return whole.part((self._key_run if name in _BY_KEY else self._query_run).row)

    def whole(self, name: str, batch: Reg, head: Reg) -> _Matrix:
        """The addresses of `keep` count bits, and mean something only as a distance from its first."""
        word, element = self._first_word(name), I8 if name == "keep" else self.element
        by_batch, by_head, pitch, step = (self.arguments.load(I64, word + dim) for dim in range(1, 5))
        start = self.arguments.load(PTR, word).at(element, batch * by_batch + head * by_head)
        return _Matrix(start, pitch, step, element)

    def scratch(self, tiles: int = 1) -> _Matrix:
        start = self._scratch.take(self.element, tiles * _TILE)
        return _Matrix(start, self.f.constant(_PITCH), self.f.constant(1), self.element)

    def multiply(self, left: _Matrix, right: _Matrix, out: _Matrix, sizes: Sequence[Reg], adds: Reg, *own: Reg) -> None:
        """`sizes` are the rows, the columns and the depth. `own` is the range of rows to do, if not all."""
        products.write_plain(
            self.product_words, [matrix[:3] for matrix in (left, right, out)], sizes, adds, self.ahead.words
        )
        block = left.start, right.start, out.start, *(own or (self.zero, sizes[0])), self.zero, sizes[1]
        self.f.call(self.arguments.load(PTR, _PRODUCT), VOID, self.product_words, *block)

    def along(self, count: Reg, step: Callable[[Reg, int], None]) -> None:
        """Call `step` with an index and its lanes: for whole vectors, and then for what is left."""
        whole = count & -self.lanes
        with self.f.loop(0, whole, self.lanes) as index:
            step(index, self.lanes)
        with self.f.loop(whole, count) as index:
            step(index, 1)

    def update(self, line: Reg, count: Reg, change: Callable[[Reg, Reg], Reg]) -> None:
        self.along(count, lambda at, lanes: line.store(change(line.load(self.element.times(lanes), at), at), at))

    def rows_of(self, tile: Reg) -> tuple[Reg, Reg]:
        """A tile's first row and its height. All are about as high."""
        steps = (self.queries + (_HEIGHTS - 1)) / _HEIGHTS
        first, end = (
            (steps * edge / self.tiles * _HEIGHTS).intrinsic("smin", self.queries) for edge in (tile, tile + 1)
        )
        return first, end - first

    @contextmanager
    def key_blocks(self, first_row: Reg, rows: Reg, bias: _Matrix) -> Iterator[tuple[Reg, Reg]]:
        """The first key and the count of each block, as far as any of a tile's queries can see."""
        visible = Variable(self.causal.select((first_row + rows).intrinsic("smin", self.keys), self.keys))
        with self.f.when(self.has("bias") & ~self.has("to_bias") & ~self.causal & (self.keys > self.lanes)):
            visible.set(self._unmasked(bias, rows))
        end = visible.get()
        with self.f.loop(0, end, _TILE_KEYS) as first:
            yield first, (end - first).intrinsic("smin", _TILE_KEYS)

    def _unmasked(self, bias: _Matrix, rows: Reg) -> Reg:
        """The keys up to the last that the bias shows to any row. A row that is shown none attends to them all."""
        f, most = self.f, Variable(self.zero)

        def any_above(values: Reg, limit: float) -> Reg:
            return (~(values <= limit)).reinterpret(Type(f"i{self.lanes}")).test("ne", 0)

        with f.loop(0, rows) as row, f.when(most.get() < self.keys):
            end = Variable(self.keys)
            with f.forever() as found:
                last = bias.line(row).load(self.vector, (end.get() - self.lanes).intrinsic("smax", 0))
                f.exit_unless(~any_above(last, _HIDES) & (end.get() > self.lanes), found)
                end.set((end.get() - 1) & -self.lanes)
            most.set(any_above(last, _SHOWS).select(end.get(), self.keys).intrinsic("smax", most.get()))
        return most.get()

    def look_ahead(self, unit: Reg, tile: Reg, tiles: Reg, end_unit: Reg) -> None:
        """Have this tile's products fetch the operands of the next."""
        self.ahead.clear()
        is_last = tile + 1 >= tiles
        with self.f.when((self.queries > thin.MOST_ROWS) & (~is_last | (unit + 1 < end_unit))):
            self.f.call(
                _UPCOMING, VOID, unit + is_last.cast("zext", I64), is_last.select(self.zero, tile + 1), self.arguments
            )

    def finish_scores(self, line: Reg, bias: Reg, query: Reg, first_key: Reg, count: Reg) -> None:
        """Scale a row of products, add its bias, and hide later keys and the rest of the last vector."""
        with self.f.when(self.has("bias")):
            self.update(line, count, lambda score, at: score * self.scale + bias.load(score.type, at))
        with self.f.when(~self.has("bias")):
            self.update(line, count, lambda score, _: score * self.scale)
        seen = self.causal.select((query + 1 - first_key).intrinsic("smax", 0).intrinsic("smin", count), count)
        with self.f.loop(seen, count + 1, self.lanes) as index:
            line.store(self.f.constant(-math.inf, self.vector), index)
        line.store(self.f.constant(-math.inf, self.vector), count)

    def drop(self, line: Reg, keep: Reg, count: Reg) -> None:
        def dropped(value: Reg, at: Reg) -> Reg:
            return value * elements.load_bits(bits, first + at, value.type.lanes).select(self.boost, 0)

        with self.f.when(self.has("keep")):
            bits = self.arguments.load(PTR, self._first_word("keep"))
            first = keep.cast("ptrtoint", I64) - bits.cast("ptrtoint", I64)
            self.update(line, count, dropped)

    def exp(self, x: Reg) -> Reg:
        return maths.evaluate("exp", [x], self.vector_bits)


def write(module: Module, dtype: torch.dtype, vector_bits: int) -> None:
    _upcoming(_Writer(module, _UPCOMING, dtype, vector_bits))
    _forward(_Writer(module, FORWARD, dtype, vector_bits))
    _backward(_Writer(module, _SHARE, dtype, vector_bits))
    _share_backward(module.function(BACKWARD, VOID, I64, I64, PTR), dtype)


def _share_backward(f: Function, dtype: torch.dtype) -> None:
    heads, key_heads, queries, keys, width = (f.parameters[2].load(I64, word) for word in range(_HEADS, _VALUE_WIDTH))
    tiles = heads / key_heads * ((queries + (_TILE_ROWS - 1)) / _TILE_ROWS)
    is_large = queries.intrinsic("smin", _TILE_ROWS) * keys.intrinsic("smin", _TILE_KEYS) * width >= _WORK_PER_THREAD
    rounds.write(f, _SHARE, _ROUNDS, is_large.select(tiles, 1), keys, _TILE_KEYS, 2 * _TILE * dtype.itemsize)


def _upcoming(w: _Writer) -> None:
    """Lists what one tile of a head needs, or in backward of a head of keys. The parameters are that head and tile."""
    f, (unit, tile, _) = w.f, w.f.parameters
    together = w.has("grad").select(w.sharing, 1)
    batch, group = w.enter(unit, w.heads / together)
    with f.when(w.tiles.test("eq", 0)):
        f.leave()
    head, (first, rows) = group * together + tile / w.tiles, w.rows_of(tile % w.tiles)
    keys = tile.test("eq", 0).select(w.keys.intrinsic("smin", _TILE_KEYS), 0)
    for name in ("query", "grad", "out", "to_query", *_BY_KEY):
        matrix = (
            w.operand(name, batch, head / w.sharing) if name in _BY_KEY else w.operand(name, batch, head).part(first)
        )
        width = w.value_width if name in ("grad", "out", "value", "to_value") else w.width
        with f.when(w.has(name) & matrix.step.test("eq", 1)):
            w.ahead.add(keys if name in _BY_KEY else rows, width, w.element, matrix.address)
    multiplications = rows * w.keys * w.width * w.has("grad").select(f.constant(4), 2)
    w.ahead.spread_over(multiplications / (_HEIGHTS * 8 * w.lanes))  # in a round of the largest tile of a product


def _forward(w: _Writer) -> None:
    """A unit is a tile of queries of one head."""
    f, scores = w.f, w.scratch()
    with f.loop(*f.parameters[:2]) as unit:
        batch, head = w.enter(unit / w.most_tiles, w.heads)
        with f.when(unit % w.most_tiles < w.tiles):
            w.look_ahead(unit / w.most_tiles, unit % w.most_tiles, w.tiles, f.parameters[1] / w.most_tiles)
            _forward_tile(w, scores, batch, head, unit % w.most_tiles)


def _forward_tile(w: _Writer, scores: _Matrix, batch: Reg, head: Reg, tile: Reg) -> None:
    f, (first, rows) = w.f, w.rows_of(tile)
    query, out, top, total, bias, keep = (
        w.operand(name, batch, head).part(first) for name in ("query", "out", "top", "total", "bias", "keep")
    )
    key, value = (w.operand(name, batch, head / w.sharing) for name in ("key", "value"))
    with f.loop(0, rows) as row:
        top.line(row).store(f.constant(-math.inf, w.element))
        total.line(row).store(f.constant(0, w.element))
    with w.key_blocks(first, rows, bias) as (start, count):
        w.multiply(query, key.part(start).transposed, scores, (rows, count, w.width), w.zero)
        with f.loop(0, rows) as row:
            line = scores.line(row)
            w.finish_scores(line, bias.address(row, start), first + row, start, count)
            fading = _exponentiate(w, line, count, top.line(row), total.line(row))
            w.drop(line, keep.address(row, start), count)
            with f.when(start > 0):
                w.update(out.line(row), w.value_width, lambda sums, _: sums * fading)
        w.multiply(scores, value.part(start), out, (rows, w.value_width, count), start)
    with f.loop(0, rows) as row:
        highest, sum_ = (each.line(row).load(w.element) for each in (top, total))
        empty = sum_.test("eq", 0) & w.safe
        top.line(row).store(empty.select(highest.like(0), highest))
        total.line(row).store(sum_ := empty.select(sum_.like(1), sum_))
        inverse = sum_.like(1) / sum_
        w.update(out.line(row), w.value_width, lambda sums, _: sums * inverse)


def _exponentiate(w: _Writer, line: Reg, count: Reg, top: Reg, total: Reg) -> Reg:
    """Take one block of a row into its maximum and sum. Returns the factor by which earlier blocks have faded."""
    f, before = w.f, top.load(w.element)
    highest, sums = Variable(before.splat(w.lanes)), Variable(f.constant(0, w.vector))
    with f.loop(0, count, w.lanes) as index:
        score = line.load(w.vector, index)
        highest.set((score > highest.get()).select(score, highest.get()))
    after = elements.combine_lanes("max", highest.get(), w.dtype)
    top.store(after)
    shift = after.test("eq", -math.inf).select(after.like(0), after)
    with f.loop(0, count, w.lanes) as index:
        line.store(weight := w.exp(line.load(w.vector, index) - shift), index)
        sums.set(sums.get() + weight)
    fading = w.exp(before - shift)
    total.store(total.load(w.element) * fading + elements.combine_lanes("add", sums.get(), w.dtype))
    return fading


def _backward(w: _Writer) -> None:
    """A unit is one head of keys with every query that reads it, or a part of that work."""
    f, scratch = w.f, w.scratch(2)
    means, one = f.stack(w.element, _TILE_ROWS), f.constant(1)
    with f.loop(*f.parameters[:2]) as unit:
        share = rounds.Share(w.arguments.at(I64, _ROUNDS), unit)
        batch, key_head = w.enter(share.head, w.heads / w.sharing)
        clears, scores = share.does(Phase.CLEAR), share.does(Phase.SCORES)
        # Then a row's mean slope is summed as eager's softmax sums it, and cancels as well.
        one_block = w.whole_rows & (w.keys <= _TILE_KEYS)
        heads = key_head * w.sharing, (key_head + 1) * w.sharing
        skips_slopes = w.has("to_bias") & ((w.queries < w.most_queries) | (w.keys < w.most_keys))
        with f.when(clears & skips_slopes), f.loop(*heads) as head, f.loop(0, w.most_queries) as row:
            w.update(w.whole("to_bias", batch, head).line(row), w.most_keys, lambda old, _: old.like(0))
        key, value, to_key, to_value = (
            w.operand(name, batch, key_head) for name in ("key", "value", "to_key", "to_value")
        )
        for total, width in ((to_key, w.width), (to_value, w.value_width)):
            with f.when(clears), f.loop(0, w.keys) as row:
                w.update(total.line(row), width, lambda old, _: old.like(0))
        with f.loop(*share.tiles(w.sharing * w.tiles)) as tile:
            head, (first, rows) = heads[0] + tile / w.tiles, w.rows_of(tile % w.tiles)
            w.ahead.clear()
            with f.when(share.is_whole):
                w.look_ahead(unit, tile, w.sharing * w.tiles, f.parameters[1])
            weights = scratch._replace(start=share.scores(tile, scratch.start, w.element, 2 * _TILE))
            slopes = weights.part(f.constant(_TILE_ROWS))
            names = ("query", "out", "top", "total", "bias", "keep", "grad", "to_query", "to_bias")
            query, out, top, total, bias, keep, grad, to_query, to_bias = (
                w.operand(name, batch, head).part(first) for name in names
            )
            with f.when(scores & ~one_block), f.loop(0, rows) as row:
                means.store(_dot(w, grad.line(row), out.line(row)), row)
            with w.key_blocks(first, rows, bias) as (start, count), f.when(share.takes_keys_from(start)):
                with f.when(scores):
                    w.multiply(query, key.part(start).transposed, weights, (rows, count, w.width), w.zero)
                    w.multiply(grad, value.part(start).transposed, slopes, (rows, count, w.value_width), w.zero)
                with f.when(scores), f.loop(0, rows) as row:
                    weight, slope, kept = weights.line(row), slopes.line(row), keep.address(row, start)
                    w.finish_scores(weight, bias.address(row, start), first + row, start, count)
                    w.drop(slope, kept, count)
                    highest, sum_ = (each.line(row).load(w.element) for each in (top, total))
                    inverse, sums = sum_.like(1) / sum_, Variable(f.constant(0, w.vector))
                    slope.store(f.constant(0, w.vector), count)
                    with f.loop(0, count, w.lanes) as index:
                        weight.store(chance := w.exp(weight.load(w.vector, index) - highest) * inverse, index)
                        sums.set(sums.get() + chance * slope.load(w.vector, index))
                    with f.when(one_block):
                        means.store(elements.combine_lanes("add", sums.get(), w.dtype), row)
                    mean = means.load(w.element, row)
                    with f.loop(0, count, w.lanes) as index:
                        slope.store(weight.load(w.vector, index) * (slope.load(w.vector, index) - mean), index)
                    with f.when(w.has("to_bias")):
                        target = to_bias.address(row, start)
                        w.along(count, lambda at, lanes: target.store(slope.load(w.element.times(lanes), at), at))
                    w.update(slope, count, lambda unscaled, _: unscaled * w.scale)
                    w.drop(weight, kept, count)
                with f.when(share.does(Phase.KEYS)):
                    own = share.piece((w.keys - start).intrinsic("smin", _TILE_KEYS), count)
                    w.multiply(weights.transposed, grad, to_value.part(start), (count, w.value_width, rows), one, *own)
                    w.multiply(slopes.transposed, query, to_key.part(start), (count, w.width, rows), one, *own)
                with f.when(scores):
                    w.multiply(slopes, key.part(start), to_query, (rows, w.width, count), start)


def _dot(w: _Writer, left: Reg, right: Reg) -> Reg:
    sums = {lanes: Variable(w.f.constant(0, w.element.times(lanes))) for lanes in (w.lanes, 1)}

    def add(index: Reg, lanes: int) -> None:
        kind = w.element.times(lanes)
        sums[lanes].set(sums[lanes].get() + left.load(kind, index) * right.load(kind, index))

    w.along(w.value_width, add)
    return elements.combine_lanes("add", sums[w.lanes].get(), w.dtype) + sums[1].get()
