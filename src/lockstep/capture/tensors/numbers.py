"""The part of a recording that puts numbers into the trace: values of tensors, varying sizes, and their arithmetic."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence
from itertools import count
from typing import Any

from lockstep.capture.interpreter.frames import Frame
from lockstep.capture.policy import Kind, Policy
from lockstep.capture.pure import derive
from lockstep.capture.recording import Recording
from lockstep.capture.registry import Break
from lockstep.capture.steps import Ref
from lockstep.capture.values import Symbol
from lockstep.errors import Location
from lockstep.trace.ir import Arithmetic, Check, Node, NumberVar
from lockstep.trace.numbers import OPERATORS

NUMBERS = (int, float, bool)

_NAMES = {function: name for name, function in OPERATORS.items()}
_NAMES |= {getattr(operator, f"i{name}"): name for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")}
_NOWHERE = Location("<compiled call>", 0)


class NumberRecording(Recording):
    def __init__(self, frames: list[Frame], policy: Policy) -> None:
        super().__init__(frames, policy)
        self.nodes: list[Node] = []
        self.ids = count()
        self.numbers: dict[NumberVar, Ref] = {}
        self.sizes: set[NumberVar] = set()  # computed only from sizes and constants
        self._as_number: dict[int, NumberVar | float | None] = {}  # what stands for each symbol in the trace
        self._as_size: dict[int, NumberVar | float] = {}  # the same, where it is used as a size
        self._recipes: dict[NumberVar, tuple[Any, Sequence[Any]]] = {}  # for those that also use numbers from outside

    def here(self) -> Location:
        return self.where() or _NOWHERE

    def new_number(self, example: Any) -> NumberVar:
        return NumberVar(next(self.ids), example + 0 if type(example) is int else example)

    def from_program(self, var: NumberVar) -> Any:
        """The value that the recorded code goes on with. A boolean can't be a symbol, so it is checked at once."""
        if type(var.example) is not bool:
            return self.symbol(var.example, var=var)
        self.check(Symbol(var.example, var=var))
        return var.example

    def number(self, value: Any) -> Any:
        """The variable for a number that varies, the number itself for one that doesn't, or None."""
        symbol = self.varying(value)
        if symbol is None or symbol.var is not None:
            return symbol.var if symbol else value if type(value) in NUMBERS else None
        if id(value) not in self._as_number:
            self._as_number[id(value)] = self._compute(symbol) if type(value) in NUMBERS else None
        return self._as_number[id(value)]

    def _compute(self, symbol: Symbol) -> Any:
        if symbol.ref is not None:
            var = self.new_number(symbol.value)
            self.numbers[var] = symbol.ref
            return var
        assert symbol.call is not None
        function, args, kwargs = symbol.call
        if function not in (min, max):
            return None if kwargs else self.arithmetic(function, args, symbol.value)
        if type(symbol.value) is float and not self._needs_no_data(symbol.value):
            return self._select(function, args[0])
        return self.number(self._choose(function, args[0]))

    def _select(self, function: Any, values: Sequence[Any]) -> Any:
        """A `min` or `max` that the program works out, since data may make it another value on every call."""
        best, *others = operands = list(map(self.number, values))
        if any(operand is None for operand in operands):
            return None
        for at, other in enumerate(others, 2):
            if NumberVar in (type(best), type(other)):
                best = self._add_arithmetic(_NAMES[function], (best, other), function(values[:at]))
            else:
                best = function(best, other)
        return best

    def _choose(self, function: Any, values: Sequence[Any]) -> Any:
        """A `min` or `max` whose result may become a size, so speculate on which value it is."""
        best, *others = values
        for other in others:
            best = other if derive(self, operator.lt if function is min else operator.gt, other, best) else best
        return best

    def arithmetic(self, function: Any, args: Sequence[Any], value: Any) -> NumberVar | None:
        name = _NAMES.get(function)
        if name is None or type(value) not in NUMBERS or (name == "log" and len(args) > 1):
            return None
        of_sizes = bool(self.sizes) and all(map(self._needs_no_data, args))
        if of_sizes and name not in ("add", "sub"):
            # An integer that scales or limits a size is a setting. One that a size is added to may be a counter.
            for symbol in map(self.varying, args):
                if symbol and symbol.ref and type(symbol.value) is int and not self.is_handed_over(symbol.ref):
                    with contextlib.suppress(Break):
                        self.pin(symbol.value)
        operands = tuple(map(self.number, args))
        if any(operand is None for operand in operands):
            return None
        var = self._add_arithmetic(name, operands, value)
        if of_sizes and var not in self.sizes:
            self._recipes[var] = function, args
        return var

    def _add_arithmetic(self, name: str, operands: tuple[Any, ...], value: Any) -> NumberVar:
        var = self.new_number(value)
        self.nodes.append(Arithmetic(name, operands, var, self.here()))
        if self.sizes and all(type(each) is not NumberVar or each in self.sizes for each in operands):
            self.sizes.add(var)
        return var

    def _needs_no_data(self, value: Any) -> bool:
        symbol = self.varying(value)
        if symbol is None or symbol.ref is not None:
            return True
        if symbol.call is None:
            return symbol.var in self.sizes or symbol.var in self._recipes
        function, args, kwargs = symbol.call
        if function in (min, max):
            return all(map(self._needs_no_data, args[0]))
        return function in _NAMES and not kwargs and all(map(self._needs_no_data, args))

    def size_or_constant(self, value: Any) -> Any:
        """A number for a place where it may decide a shape. It stays a variable only if it comes from sizes."""
        symbol = self.varying(value)
        if symbol is not None and symbol.var in self.sizes:
            return symbol.var
        if symbol is not None and symbol.ref is not None and (size := self.size_equal_to(symbol)) is not None:
            return size
        if symbol is None or symbol.ref is not None or type(value) not in NUMBERS or not self._needs_no_data(value):
            return self.pin(value) + 0 if type(value) is int else self.pin(value)
        if id(value) not in self._as_size:
            function, args = symbol.call[:2] if symbol.call else self._recipes[symbol.var]
            if function in (min, max):
                size = self.size_or_constant(self._choose(function, args[0]))
            else:
                size = self._add_arithmetic(_NAMES[function], tuple(map(self.size_or_constant, args)), value)
            self._as_size[id(value)] = size
        return self._as_size[id(value)]

    def size_equal_to(self, symbol: Symbol) -> NumberVar | None:
        """A varying size that a number from outside has been checked to equal."""
        return None

    def is_handed_over(self, ref: Ref) -> bool:
        """Whether a value is an argument, or a local from before a break, or an item of one."""
        while ref.step and ref.step.template in _PASSING and type(ref.step.operands[0]) is Ref:
            ref = ref.step.operands[0]
        return ref.step is None

    def may_speculate(self) -> None:
        if self.hint(Kind.TENSOR_BRANCH) in self.policy.hints:
            raise Break("a branch on a tensor's value keeps going a new way")

    def check(self, symbol: Symbol) -> None:
        if symbol.var not in self.sizes:
            if type(symbol.value) is float:
                raise Break("it needs the exact value of a float that comes from a tensor")
            self.may_speculate()
        self.nodes.append(Check(symbol.var, self.here()))


_PASSING = ("{0}[{1}]", "{2}({0}, {1})", "{0}.locals[{1}]", "{0}.stack[{1}]")
