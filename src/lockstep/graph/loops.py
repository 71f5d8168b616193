"""The nodes that operators decompose into: loops over expressions, matrix products, attention and random masks.

A loop counts from 0 to its size. Each view in its body is a merged walk (`layout.walk`) that gives an address for
each count, or has no dimensions and gives the same one always. So every address is affine, and no shape is left.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import torch

from lockstep.errors import Location
from lockstep.graph import layout
from lockstep.graph.ir import Failure, Graph, Node, Value, View
from lockstep.graph.sizes import hint, quotient

if TYPE_CHECKING:
    from lockstep.graph.text import Names

POSITION = Value(torch.int64, 1 << 62)
"""Its element i is i, so a view of it is an index expression. It takes no memory."""

FUSED_DTYPES = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
)

CHEAP_OPS = frozenset("add sub mul div neg abs min max eq ne lt le gt ge and or xor not shl shr where cast".split())  # noqa: SIM905
"""With those of `MATH_OPS`, all that an `Apply` can name. `div` truncates integers, and `min` and `max` keep NaN."""

MATH_OPS = frozenset(
    "rem sqrt floor ceil round trunc exp exp2 expm1 log log2 log10 log1p pow sin cos tan asin acos atan atan2 "  # noqa: SIM905
    "sinh cosh tanh asinh acosh atanh erf erfc lgamma hypot".split()
)


class Const(NamedTuple):
    digits: str  # text, so that 0.0 differs from -0.0 and NaN equals itself
    dtype: torch.dtype

    @staticmethod
    def of(number: float, dtype: torch.dtype) -> Const:
        if dtype.is_floating_point:
            return Const(repr(float(number)), dtype)
        return Const(str(int(bool(number) if dtype is torch.bool else number)), dtype)

    @property
    def number(self) -> float:
        return float(self.digits) if self.dtype.is_floating_point else int(self.digits)

    def text(self, names: Names) -> str:
        return self.digits


class Apply(NamedTuple):
    """Only `cast` and `where` take or give a 16-bit float: arithmetic on them is done in float32."""

    op: str
    dtype: torch.dtype
    args: tuple[Expr, ...]

    def text(self, names: Names) -> str:
        return f"{names.text(self.dtype) if self.op == 'cast' else self.op}({', '.join(map(names.text, self.args))})"


class Gather(NamedTuple):
    """A load from `source`, moved by `shift` elements. The address is always inside the value."""

    source: View
    shift: Expr

    @property
    def dtype(self) -> torch.dtype:
        return self.source.dtype

    def text(self, names: Names) -> str:
        return f"gather({names.text(self.source)}, {names.text(self.shift)})"


Expr = View | Const | Apply | Gather


@dataclass(frozen=True, slots=True)
class Store:
    """Element i of the result is the body at count i."""


@dataclass(frozen=True, slots=True)
class ReduceRows:
    """Combines each run of `width` counts into one element."""

    combine: str
    width: int


@dataclass(frozen=True, slots=True)
class ReduceColumns:
    """Cuts the rows of `width` counts into bands, and combines each band into one row.

    Band b starts at row `b * rows // bands`.
    """

    combine: str
    width: int
    bands: int


@dataclass(frozen=True, slots=True)
class Scatter:
    """The result is `target`'s value, with the body's first expression written at `target` moved by its second.

    Nothing reads that value afterwards, so it is changed in place. `combine` is None to overwrite. If the body has a
    third expression, only the elements at which that is true are written.
    """

    combine: str | None
    target: View
    regroups: bool = False  # whether its terms may be added to something else one by one, and not as their sum
    apart: bool = False  # whether writes at different places of `target` are sure to stay apart when they are moved

    def text(self, names: Names) -> str:
        return f"Scatter({self.combine or 'overwrite'}, {names.text(self.target)})"


@dataclass(frozen=True, slots=True)
class Assert:
    """Stops the program unless the body is true at every count."""

    failure: Failure


Action = Store | ReduceRows | ReduceColumns | Scatter | Assert
STORE = Store()


@dataclass(slots=True, eq=False)
class Loop:
    action: Action
    size: int
    body: tuple[Expr, ...]
    result: Value | None
    where: Location
    loads: list[View] = field(init=False, repr=False)
    gathers: list[View] = field(init=False, repr=False)
    reads: list[Value] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.loads, self.gathers = [], []
        for expr in self.body:
            _collect(expr, self.loads, self.gathers)
        self.reads = [view.value for view in (*self.loads, *self.gathers) if view.value is not POSITION]
        if isinstance(self.action, Scatter):
            self.reads.append(self.action.target.value)

    @property
    def defines(self) -> list[Value]:
        return [] if self.result is None else [self.result]

    @property
    def takes(self) -> dict[Value, Value]:
        return {self.defines[0]: self.action.target.value} if isinstance(self.action, Scatter) else {}

    def is_shifted(self) -> bool:
        """Whether a scatter computes where it writes."""
        return type(self.body[1]) is not Const or self.body[1].number != 0

    def can_collide(self) -> bool:
        """Whether it is a scatter that may write one element twice."""
        if not isinstance(self.action, Scatter):
            return False
        return self.is_shifted() or not layout.is_disjoint(self.action.target, self.size)

    def cuts(self) -> set[int]:
        """The strides, in counts, of the axes that a nest of loops needs to run this one."""
        views = [*self.loads, *self.gathers]
        if isinstance(self.action, Scatter):
            views.append(self.action.target)
        found = {cut for view in views if len(view.shape) > 1 for cut in cuts_of(view)}
        if isinstance(self.action, ReduceRows | ReduceColumns):
            found.add(self.action.width)
        return found


@dataclass(frozen=True, slots=True, eq=False)
class Matmul:
    """`out = left @ right`, with equal leading batch dimensions.

    The rows, the columns and the depth may each be several dimensions, as many as `ranks` says. That is how a
    convolution is a product. Otherwise each matrix has a layout that BLAS takes. `right` may be a 16-bit float where
    the others are float32, and so may both operands if they are bfloat16.

    If `onto` is set, the result is that value with the product added at `out`. Nothing else reads that value, so it is
    changed in place.
    """

    left: View
    right: View
    out: View
    where: Location
    ranks: tuple[int, int, int] | None = None
    onto: Value | None = None

    @property
    def reads(self) -> list[Value]:
        return [self.left.value, self.right.value, *self.takes.values()]

    @property
    def defines(self) -> list[Value]:
        return [self.out.value]

    @property
    def takes(self) -> dict[Value, Value]:
        return {} if self.onto is None else {self.out.value: self.onto}

    def axes(self) -> list[list[tuple[int, ...]]]:
        """The batch, rows, columns and depth: each dimension's size, and its strides in the left, right and result."""
        rows, columns, depth = self.ranks or (1, 1, 1)
        batch = len(self.out.shape) - rows - columns
        views = (self.left, self.right, self.out)

        def axis(rank: int, *starts: int | None) -> list[tuple[int, ...]]:
            shape = next(view.shape[start:] for view, start in zip(views, starts, strict=True) if start is not None)
            strides = [
                (0,) * rank if start is None else v.strides[start:] for v, start in zip(views, starts, strict=True)
            ]
            return list(zip(shape[:rank], *strides, strict=False))

        return [
            axis(batch, 0, 0, 0),
            axis(rows, batch, None, batch),
            axis(columns, None, batch + depth, batch + rows),
            axis(depth, batch + rows, batch, None),
        ]


@dataclass(frozen=True, slots=True, eq=False)
class Attention:
    """`out = (softmax(query @ key.T * scale + bias) * keep * boost) @ value`, or with a `grad` its backward.

    Each view is batch x heads x rows x columns, and several heads may share a head of `key` and `value`. `top` and
    `total` are each row's largest score and its sum of exponentials. Backward reads those and `out`. The columns are
    contiguous in all but `query`, `key` and `value`. The generator takes `keep` as bits.

    With `query_runs`, the views that have a row for each query are one batch of packed rows. That table has a row for
    each sequence: its first token, its number of tokens, and its first packed row. `key_runs` is the same for the keys.
    """

    query: View
    key: View
    value: View
    out: View
    top: View
    total: View
    scale: float
    where: Location
    bias: View | None = None
    keep: View | None = None
    boost: float = 1.0
    causal: bool = False
    safe: bool = True  # a row with every key hidden gives zeros, and not NaN
    whole_rows: bool = True  # `top` and `total` are known to be those of these keys alone
    grad: View | None = None
    to_query: View | None = None
    to_key: View | None = None
    to_value: View | None = None
    to_bias: View | None = None
    query_runs: View | None = None
    key_runs: View | None = None
    padded_sizes: tuple[int, int, int] | None = None

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The batch, and the queries and keys in a sequence before any packing."""
        return self.padded_sizes or (self.query.shape[0], self.query.shape[2], self.key.shape[2])

    @property
    def reads(self) -> list[Value]:
        saved = (self.out, self.top, self.total, self.grad) if self.grad else ()
        operands = (self.query, self.key, self.value, self.bias, self.keep, self.query_runs, self.key_runs)
        return [view.value for view in (*operands, *saved) if view]

    @property
    def defines(self) -> list[Value]:
        gradients = (self.to_query, self.to_key, self.to_value, self.to_bias)
        return [view.value for view in (gradients if self.grad else (self.out, self.top, self.total)) if view]


@dataclass(frozen=True, slots=True, eq=False)
class Recurrence:
    """The operator in `recurrence.py`, with its operands and results by name. Each has contiguous columns.

    The weights are copied into panels of `PANEL_BYTES` columns, to which the rows of `last_h` and `work` are padded.
    """

    PANEL_BYTES: ClassVar[int] = 128

    cell: str
    reverse: bool
    given: dict[str, View]
    made: dict[str, View]
    where: Location

    @property
    def is_backward(self) -> bool:
        return "saved" in self.given

    @property
    def reads(self) -> list[Value]:
        return [view.value for view in self.given.values()]

    @property
    def defines(self) -> list[Value]:
        return [view.value for view in self.made.values()]


@dataclass(frozen=True, slots=True, eq=False)
class Bernoulli:
    """Booleans that are true with `probability`, drawn from the default generator as `Tensor.bernoulli_` draws them."""

    probability: float
    result: Value
    where: Location
    bits: int | None = None  # if set, the result has this many, eight to a byte

    @property
    def reads(self) -> list[Value]:
        return []

    @property
    def defines(self) -> list[Value]:
        return [self.result]


@dataclass(frozen=True, slots=True, eq=False)
class Partition:
    """Orders positions so that the `count` whose flag is false come first. `rank` is the inverse of `order`."""

    flags: Value
    order: Value
    rank: Value
    count: Value
    where: Location

    @property
    def reads(self) -> list[Value]:
        return [self.flags]

    @property
    def defines(self) -> list[Value]:
        return [self.order, self.rank, self.count]


def takes(node: Node) -> Mapping[Value, Value]:
    """For each result that a node makes by changing an operand in place, that operand."""
    return getattr(node, "takes", {})


def taken_values(graph: Graph) -> set[Value]:
    """Those that are changed in place. A pass must not move a read of one past the change."""
    return {value for node in graph.nodes for value in takes(node).values()}


def _collect(expr: Expr, loads: list[View], gathers: list[View]) -> None:
    if type(expr) is Apply:
        for arg in expr.args:
            _collect(arg, loads, gathers)
    elif type(expr) is View:
        loads.append(expr)
    elif type(expr) is Gather:
        gathers.append(expr.source)
        _collect(expr.shift, loads, gathers)


def rewrite(expr: Expr, load: Callable[[View], Expr], source: Callable[[View], View]) -> Expr:
    """`expr` with each loaded view, and each view gathered from, replaced."""
    if type(expr) is Apply:
        return Apply(expr.op, expr.dtype, tuple([rewrite(arg, load, source) for arg in expr.args]))
    if type(expr) is View:
        return load(expr)
    if type(expr) is Gather:
        return Gather(source(expr.source), rewrite(expr.shift, load, source))
    return expr


def subexpressions(expr: Expr) -> Iterator[Expr]:
    pending = [expr]
    while pending:
        yield (part := pending.pop())
        if type(part) is Apply:
            pending.extend(part.args)
        elif type(part) is Gather:
            pending.append(part.shift)


def uniform_or(view: View) -> View:
    """A walk that stays in one place is written with no dimensions."""
    return view if any(view.strides) else View(view.value, (), (), view.offset)


def cuts_of(view: View) -> Iterator[int]:
    cut = 1
    for size in reversed(view.shape[1:]):
        cut *= size
        yield cut


def nests(cuts: Iterable[int]) -> bool:
    """Whether one nest of loops has all these axes."""
    return all(quotient(larger, smaller) for smaller, larger in pairwise(sorted(cuts, key=hint)))
