"""PyTorch's symbolic sizes, which are SymPy formulas, and the conditions that it has assumed of them.

SymPy is slow, and a model asks the same few questions in every layer. So each answer is remembered. That is sound
because the guard which the first asking added stays for good.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import cache
from itertools import repeat
from typing import Any

import torch
from torch.fx.experimental.sym_node import SymNode

from lockstep import torch_private

_REMEMBERED = """
    add sub mul mod neg floordiv int_floordiv sym_min sym_max eq ne lt le gt ge and_ or_ sym_and sym_or sym_not
    wrap_int wrap_bool is_nested_int int_ bool_ guard_int guard_bool guard_or_false guard_or_true
    guard_size_oblivious expect_true statically_known_true
"""
_ON_LISTS = """
    is_contiguous is_non_overlapping_and_dense is_channels_last_contiguous_2d is_channels_last_contiguous_3d
    is_channels_last_strides_2d is_channels_last_strides_3d
"""
_ASKED_MOST = ("maybe_as_int", "is_int", "is_bool", "is_float", "is_constant", "clone")


class _Node(SymNode):
    """What a `torch.SymInt` or `torch.SymBool` holds. Equal formulas share one, so it can be a key."""

    symbols: Symbols

    def prepare_answers(self) -> None:
        """Native code asks these whenever it touches a size, so they are replaced by functions that run no Python."""
        vars(self).update({name: repeat(getattr(SymNode, name)(self)).__next__ for name in _ASKED_MOST})


def _remembering(name: str) -> Callable[..., Any]:
    original, on_lists = getattr(SymNode, name), name in _ON_LISTS.split()

    def method(node: _Node, *args: Any) -> Any:
        key, symbols = (name, node, tuple(map(tuple, args)) if on_lists else args), node.symbols
        try:
            return symbols.answers[key]
        except KeyError:
            pass
        return symbols.remember(key, symbols.shared(original(node, *args)))

    return method


for _name in filter(vars(SymNode).__contains__, (_REMEMBERED + _ON_LISTS).split()):
    setattr(_Node, _name, _remembering(_name))


class Symbols:
    def __init__(self) -> None:
        self.mode = torch_private.new_fake_mode()
        self.source = torch_private.formula_printer()
        self.answers: dict[Hashable, Any] = {}  # since the latest equality, which may simplify any of them
        self._environment = self.mode.shape_env
        self._hints: dict[Any, int] = {}
        self._nodes: dict[Hashable, _Node] = {}
        self._answered_with = 0

    def remember(self, key: Hashable, answer: Any) -> Any:
        if self._answered_with != self.equalities():
            self._answered_with = self.equalities()
            self.answers.clear()
            for node in self._nodes.values():
                node.prepare_answers()
        else:
            self.answers[key] = answer
        return answer

    def shared(self, part: Any) -> Any:
        """A size, or its node, in the form that remembers. Anything else is returned as it is."""
        if type(part) is torch.SymInt:
            return torch.SymInt(self.shared(part.node))
        if not isinstance(part, SymNode) or part.is_float():
            return part
        node: Any = part
        if (key := (node.expr, node.pytype, node.constant)) not in self._nodes:
            node.__class__, node.symbols, self._nodes[key] = _Node, self, node
            node.prepare_answers()
        return self._nodes[key]

    def new_symbol(self, value: int, is_measured: bool = False) -> torch.SymInt:
        """A measured size is known too late to stand for an input's, so where the two are equal the input's is kept."""
        symbol = torch_private.new_size_symbol(self.mode, f"size{len(self._hints)}", value, is_measured)
        self._hints[symbol] = value
        return self.number(symbol)

    def number(self, formula: Any) -> Any:
        return self.shared(self._environment.create_symintnode(formula, hint=int(formula.xreplace(self._hints))))

    @staticmethod
    def formula(number: torch.SymInt) -> Any:
        """With the equalities found so far substituted."""
        node: Any = number.node
        return node.expr

    def equalities(self) -> int:
        return len(self._environment.replacements)

    def _assumed(self) -> list[Any]:
        asserted = [each.expr for group in self._environment.deferred_runtime_asserts.values() for each in group]
        return [*(guard.expr for guard in self._environment.guards), *asserted]

    def guards(self, keep: Callable[[Any], bool]) -> list[str]:
        return list(map(self.source, filter(keep, self._assumed())))

    def equate_factors(self) -> None:
        """Flattened scores and labels only have to agree in their product. Assume that each size agrees, if it does."""
        for assumed in self._assumed():
            if assumed.is_Equality:
                left, right = (sorted(side.free_symbols, key=list(self._hints).index) for side in assumed.args)
                if [self._hints[each] for each in left] == [self._hints[each] for each in right]:
                    for first, second in zip(left, right, strict=True):
                        bool(self.number(first) == self.number(second))  # asking is what guards it

    def faking(self) -> AbstractContextManager[None]:
        return torch_private.faking(self.mode)


@cache
def matmul_fixes_sizes() -> bool:
    """Whether the native `matmul` asks for exact sizes, as it does in PyTorch 2.11."""
    symbols = Symbols()
    with symbols.mode, torch.inference_mode(False):
        matrices = torch.empty(symbols.new_symbol(3), 2, 2, device="cpu")
        matrices @ matrices
    return symbols.equalities() > 0
