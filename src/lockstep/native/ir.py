"""Writes LLVM IR as text. A `Reg` has Python's operators, and loops and branches are `with` blocks.

Integers are signed unless a method says otherwise. An operation on a vector and a scalar repeats the scalar.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

_BITS = {"half": 16, "float": 32, "double": 64, "ptr": 64}
_MANGLED = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}
_INTEGER_TESTS = {"eq": "eq", "ne": "ne", "lt": "slt", "le": "sle", "gt": "sgt", "ge": "sge", "below": "ult"}
_FLOAT_TESTS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}


class Type(NamedTuple):
    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    def times(self, lanes: int) -> Type:
        return Type(self.element, lanes)

    @property
    def is_float(self) -> bool:
        return self.element in ("half", "float", "double")

    @property
    def bits(self) -> int:
        return _BITS.get(self.element) or int(self.element[1:])

    @property
    def mangled(self) -> str:
        """The type as the name of an intrinsic spells it."""
        return ("" if self.lanes == 1 else f"v{self.lanes}") + _MANGLED.get(self.element, self.element)


I1, I8, I16, I32, I64 = (Type(f"i{bits}") for bits in (1, 8, 16, 32, 64))
F16, F32, F64, PTR, VOID = Type("half"), Type("float"), Type("double"), Type("ptr"), Type("void")


class Reg:
    """An SSA value. `==` keeps its Python meaning: compare with `test`."""

    __slots__ = ("function", "name", "type")

    def __init__(self, function: Function, name: str, type: Type) -> None:
        self.function = function
        self.name = name
        self.type = type

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, number: float) -> Reg:
        return self.function.constant(number, self.type)

    def pair(self, other: Operand) -> tuple[Reg, Reg]:
        if not isinstance(other, Reg):
            return self, self.like(other)
        lanes = max(self.type.lanes, other.type.lanes)
        return self.splat(lanes), other.splat(lanes)

    def binary(self, integer: str, floating: str, other: Operand) -> Reg:
        left, right = self.pair(other)
        return self.function.emit(left.type, f"{floating if left.type.is_float else integer} {left}, {right.name}")

    def __add__(self, other: Operand) -> Reg:
        return self.binary("add", "fadd", other)

    def __sub__(self, other: Operand) -> Reg:
        return self.binary("sub", "fsub", other)

    def __mul__(self, other: Operand) -> Reg:
        return self.binary("mul", "fmul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Reg:
        return self.like(other) - self

    def __truediv__(self, other: Operand) -> Reg:
        """Rounds toward zero for integers."""
        return self.binary("sdiv", "fdiv", other)

    def __mod__(self, other: Operand) -> Reg:
        """Has the sign of the dividend."""
        return self.binary("srem", "frem", other)

    def __and__(self, other: Operand) -> Reg:
        return self.binary("and", "and", other)

    def __or__(self, other: Operand) -> Reg:
        return self.binary("or", "or", other)

    def __xor__(self, other: Operand) -> Reg:
        return self.binary("xor", "xor", other)

    def __lshift__(self, other: Operand) -> Reg:
        return self.binary("shl", "shl", other)

    def __rshift__(self, other: Operand) -> Reg:
        """Shifts zeros in."""
        return self.binary("lshr", "lshr", other)

    def __invert__(self) -> Reg:
        return self ^ -1

    def __neg__(self) -> Reg:
        return self.function.emit(self.type, f"fneg {self}") if self.type.is_float else self.like(0) - self

    def __lt__(self, other: Operand) -> Reg:
        return self.test("lt", other)

    def __le__(self, other: Operand) -> Reg:
        return self.test("le", other)

    def __gt__(self, other: Operand) -> Reg:
        return self.test("gt", other)

    def __ge__(self, other: Operand) -> Reg:
        return self.test("ge", other)

    def test(self, relation: str, other: Operand) -> Reg:
        left, right = self.pair(other)
        kind = f"fcmp {_FLOAT_TESTS[relation]}" if left.type.is_float else f"icmp {_INTEGER_TESTS[relation]}"
        return self.function.emit(I1.times(left.type.lanes), f"{kind} {left}, {right.name}")

    def select(self, chosen: Reg, otherwise: Operand) -> Reg:
        yes, no = chosen.splat(max(chosen.type.lanes, self.type.lanes)).pair(otherwise)
        return self.function.emit(yes.type, f"select {self}, {yes}, {no}")

    def intrinsic(self, name: str, *others: Operand) -> Reg:
        """An intrinsic whose operands and result all have one type."""
        lanes = max(operand.type.lanes for operand in (self, *others) if isinstance(operand, Reg))
        first = self.splat(lanes)
        operands = [first, *(first.pair(other)[1] for other in others)]
        return self.function.call(f"llvm.{name}.{first.type.mangled}", first.type, *operands)

    def cast(self, how: str, to: Type) -> Reg:
        """Convert each lane with the LLVM instruction `how`."""
        return self.reinterpret(to.times(self.type.lanes), how)

    def reinterpret(self, to: Type, how: str = "bitcast") -> Reg:
        return self if to == self.type else self.function.emit(to, f"{how} {self} to {to}")

    def splat(self, lanes: int) -> Reg:
        if self.type.lanes == lanes:
            return self
        assert self.type.lanes == 1
        kind = self.type.times(lanes)
        first = self.function.emit(kind, f"insertelement {kind} poison, {self}, i32 0")
        return self.function.emit(kind, f"shufflevector {first}, {kind} poison, <{lanes} x i32> zeroinitializer")

    def lane(self, index: int) -> Reg:
        if self.type.lanes == 1:
            return self
        return self.function.emit(self.type.times(1), f"extractelement {self}, i32 {index}")

    def shuffle(self, indices: Sequence[int], other: Reg | None = None) -> Reg:
        """Pick lanes of this vector followed by `other`."""
        if len(indices) == 1 or self.type.lanes == 1:
            return self.function.vector([self.lane(index) for index in indices])
        picks = self.function.constant_vector(indices, I32)
        second = other or f"{self.type} poison"
        return self.function.emit(self.type.times(len(indices)), f"shufflevector {self}, {second}, {picks}")

    def at(self, element: Type, index: Operand) -> Reg:
        """The address `index` elements after this one. A vector of indices gives a vector of addresses."""
        offset = index if isinstance(index, Reg) else self.function.constant(index, I64)
        return self.function.emit(PTR.times(offset.type.lanes), f"getelementptr {element.element}, {self}, {offset}")

    def load(self, kind: Type, index: Operand = 0) -> Reg:
        return self.function.emit(kind, f"load {kind}, {self.at(kind, index)}, align 1")

    def store(self, value: Reg, index: Operand = 0) -> None:
        self.function.write(f"store {value}, {self.at(value.type, index)}, align 1")


Operand = Reg | float


class Variable:
    """A mutable local. LLVM turns it into SSA form."""

    def __init__(self, initial: Reg) -> None:
        self._type = initial.type
        self._slot = initial.function.stack(initial.type)
        self.set(initial)

    def get(self) -> Reg:
        return self._slot.function.emit(self._type, f"load {self._type}, {self._slot}")

    def set(self, value: Reg) -> None:
        self._slot.function.write(f"store {value}, {self._slot}")


class Function:
    def __init__(self, module: Module, name: str, returns: Type, parameters: Sequence[Type]) -> None:
        self.module = module
        self.parameters = [Reg(self, f"%p{position}", kind) for position, kind in enumerate(parameters)]
        self.returns = returns
        self._header = f"define {returns} @{name}({', '.join(map(str, self.parameters))}) #0 {{"
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def write(self, line: str) -> None:
        self._lines.append(line)

    def emit(self, kind: Type, instruction: str) -> Reg:
        name = self._fresh("%r")
        self._lines.append(f"{name} = {instruction}")
        return Reg(self, name, kind)

    def constant(self, number: float, kind: Type = I64) -> Reg:
        text = _literal(number, kind)
        return Reg(self, text if kind.lanes == 1 else f"splat ({kind.element} {text})", kind)

    def constant_vector(self, numbers: Sequence[float], element: Type) -> Reg:
        if len(numbers) == 1:
            return self.constant(numbers[0], element)
        text = ", ".join(f"{element.element} {_literal(number, element)}" for number in numbers)
        return Reg(self, f"<{text}>", element.times(len(numbers)))

    def vector(self, lanes: Sequence[Reg]) -> Reg:
        if len(lanes) == 1:
            return lanes[0]
        built = Reg(self, "poison", lanes[0].type.times(len(lanes)))
        for index, lane in enumerate(lanes):
            built = self.emit(built.type, f"insertelement {built}, {lane}, i32 {index}")
        return built

    def stack(self, element: Type, count: int = 1) -> Reg:
        name = self._fresh("%s")
        self._allocations.append(f"{name} = alloca {element if count == 1 else f'[{count} x {element}], align 64'}")
        return Reg(self, name, PTR)

    def call(self, callee: str | Reg, returns: Type, *args: Reg) -> Reg:
        if isinstance(callee, str):
            self.module.declare(callee, returns, [arg.type for arg in args])
        text = f"call {returns} {f'@{callee}' if isinstance(callee, str) else callee.name}({', '.join(map(str, args))})"
        if returns != VOID:
            return self.emit(returns, text)
        self.write(text)
        return Reg(self, "", VOID)

    def prefetch(self, address: Reg, locality: int = 3) -> None:
        self.call("llvm.prefetch.p0", VOID, address, *(self.constant(setting, I32) for setting in (0, locality, 1)))

    def leave(self, value: Operand | None = None) -> None:
        if value is not None and not isinstance(value, Reg):
            value = self.constant(value, self.returns)
        self.write(f"ret {value or 'void'}")
        self.write(f"{self._fresh('dead')}:")

    @contextmanager
    def when(self, condition: Reg) -> Iterator[None]:
        body, after = self._fresh("then"), self._fresh("after")
        self.write(f"br {condition}, label %{body}, label %{after}\n{body}:")
        yield
        self.write(f"br label %{after}\n{after}:")

    def switch(self, choice: Reg, returns: Type, cases: Mapping[int, Callable[[], Reg]]) -> Reg:
        """The result of the case that `choice` names. There must be one."""
        labels, other, after = [self._fresh("case") for _ in cases], self._fresh("dead"), self._fresh("after")
        result = self.stack(returns)
        targets = " ".join(
            f"{choice.like(number)}, label %{label}" for number, label in zip(cases, labels, strict=True)
        )
        self.write(f"switch {choice}, label %{other} [{targets}]\n{other}:\nunreachable")
        for label, case in zip(labels, cases.values(), strict=True):
            self.write(f"{label}:")
            self.write(f"store {case()}, {result}\nbr label %{after}")
        self.write(f"{after}:")
        return self.emit(returns, f"load {returns}, {result}")

    @contextmanager
    def forever(self) -> Iterator[str]:
        """Yields the label to pass to `exit_unless`."""
        head, after = self._fresh("loop"), self._fresh("after")
        self.write(f"br label %{head}\n{head}:")
        yield after
        self.write(f"br label %{head}\n{after}:")

    def exit_unless(self, condition: Reg, label: str) -> None:
        rest = self._fresh("body")
        self.write(f"br {condition}, label %{rest}, label %{label}\n{rest}:")

    @contextmanager
    def loop(self, start: Reg | int, stop: Reg | int, step: Reg | int = 1) -> Iterator[Reg]:
        counter = Variable(start if isinstance(start, Reg) else self.constant(start))
        with self.forever() as done:
            index = counter.get()
            self.exit_unless(index < stop, done)
            yield index
            counter.set(index + step)

    def __str__(self) -> str:
        ending = "ret void" if self.returns == VOID else "unreachable"
        return "\n".join([self._header, *self._allocations, *self._lines, ending, "}"])


class Module:
    def __init__(self) -> None:
        self.functions: dict[str, Function] = {}
        self.declared: dict[str, str] = {}

    def function(self, name: str, returns: Type, *parameters: Type) -> Function:
        if name in self.functions:
            raise AssertionError(f"two functions are named {name}")
        self.functions[name] = Function(self, name, returns, parameters)
        return self.functions[name]

    def declare(self, name: str, returns: Type, parameters: Sequence[Type]) -> None:
        if name not in self.functions:
            self.declared.setdefault(name, f"declare {returns} @{name}({', '.join(map(str, parameters))})")

    def lines(self) -> int:
        return sum(len(function._lines) for function in self.functions.values())

    def __str__(self) -> str:
        # Without these, LLVM splits 512-bit vectors in two on CPUs that have them.
        attributes = 'attributes #0 = { nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512" }'
        return "\n".join([*self.declared.values(), *map(str, self.functions.values()), attributes])


def _literal(number: float, kind: Type) -> str:
    if type(number) is int and kind.element in ("i32", "i64") and abs(number) < 1 << 31:
        return str(number)
    if not kind.is_float:
        if kind.element == "ptr":
            return "null"
        half = 1 << (kind.bits - 1)
        return (
            ("true" if int(number) & 1 else "false")
            if kind.bits == 1
            else str((int(number) + half) % (2 * half) - half)
        )
    with np.errstate(over="ignore"):
        rounded = float(np.float32(number)) if kind.element == "float" else float(number)
    return f"0x{struct.unpack('<Q', struct.pack('<d', rounded))[0]:016X}"
