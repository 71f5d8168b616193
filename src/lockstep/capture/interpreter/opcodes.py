"""Translates each opcode of CPython 3.11 to 3.14 into the machine's few operations.

Whatever could touch an object's behaviour becomes `apply` of a function, so that a recording only has to understand
calls. Supporting a new Python version means adding rows here.
"""

from __future__ import annotations

import builtins
import operator
import sys
from collections.abc import Callable
from dis import Instruction
from types import CellType, CodeType
from typing import Any, NamedTuple

from lockstep.capture.interpreter import prelude, primitives
from lockstep.capture.interpreter.primitives import NULL

VERSION = sys.version_info[:2]
NEWEST_VERSION = (3, 14)

Op = tuple[str, Any]


class Site(NamedTuple):
    """An instruction in its context."""

    code: CodeType
    instructions: list[Instruction]
    position: int
    slot_names: tuple[str, ...]

    @property
    def arg(self) -> int:
        return self.instructions[self.position].arg or 0

    @property
    def value(self) -> Any:
        return self.instructions[self.position].argval

    def before(self) -> list[str]:
        """The names of the few instructions that lead up to this one, nearest last."""
        nearby = self.instructions[max(0, self.position - 4) : self.position]
        return [each.opname for each in nearby if each.opname not in ("PRECALL", "EXTENDED_ARG")]


def apply(function: Any, count: int, *constants: Any) -> Op:
    """Replace the top `count` values by `function(*values, *constants)`."""
    return "apply", (function, count, constants)


def const(value: Any) -> Op:
    return "const", value


def copy(depth: int) -> Op:
    return "copy", depth


def lift(depth: int) -> Op:
    """Move the value at `depth` to the top."""
    return "lift", depth


POP: Op = ("pop", None)
TRUTH: Op = ("truth", None)
NOT: Op = ("not", None)
GLOBALS: Op = ("globals", None)
PUSH_NULL = const(NULL)

_SYMBOLS = "+ - * / // % ** @ << >> & | ^"
_NAMES = "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor"
BINARY_NAMES = dict(zip(_SYMBOLS.split(), _NAMES.split(), strict=True))
COMPARISON_NAMES = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge"}
_OPERATORS = {
    "[]": operator.getitem,
    **{symbol: getattr(operator, f"__{name}__") for symbol, name in (BINARY_NAMES | COMPARISON_NAMES).items()},
    **{f"{symbol}=": getattr(operator, f"__i{name}__") for symbol, name in BINARY_NAMES.items()},
}
_CONVERSIONS = {1: str, 2: repr, 3: ascii}
_FUNCTION_PARTS = {16: "__annotate__", 8: "__closure__", 4: "__annotations__", 2: "__kwdefaults__", 1: "__defaults__"}
STOP_ITERATION_INTRINSIC = 3
_INTRINSICS = {STOP_ITERATION_INTRINSIC: [], 5: [apply(operator.pos, 1)], 6: [apply(tuple, 1)]}
_COMMON_CONSTANTS = (AssertionError, NotImplementedError, tuple, all, any)
_SPECIAL_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__")
_SEQUENCE_FLAG, _MAPPING_FLAG = 1 << 5, 1 << 6
_CELL_CONTENTS: Any = vars(CellType)["cell_contents"]


def _load_cell(site: Site) -> list[Op]:
    own = site.arg < len(site.slot_names) - len(site.code.co_freevars)
    return [("load", site.arg), apply(primitives.load_cell, 1, site.value, own)]


def _load_global(site: Site) -> list[Op]:
    load, null = [GLOBALS, apply(primitives.load_global, 1, site.value)], _null_if(site.arg & 1)
    return load + null if VERSION >= (3, 13) else null + load


def _make_function(site: Site) -> list[Op]:
    flags = [flag for flag in _FUNCTION_PARTS if site.arg & flag]
    for following in site.instructions[site.position + 1 : site.position + 1 + len(_FUNCTION_PARTS)]:
        if following.opname != "SET_FUNCTION_ATTRIBUTE":
            break
        flags.append(following.arg or 0)
    return [("function", tuple(_FUNCTION_PARTS[flag] for flag in flags))]


def _call_unpacked(site: Site) -> list[Op]:
    if site.arg & 1 or VERSION >= (3, 14):
        return [lift(2), apply(tuple, 1), lift(2), ("call_unpacked", None)]
    return [apply(tuple, 1), PUSH_NULL, ("call_unpacked", None)]


def _format_value(site: Site) -> list[Op]:
    convert = [apply(_CONVERSIONS[site.arg & 3], 1)] if site.arg & 3 else []
    return [lift(2), *convert, lift(2), apply(format, 2)] if site.arg & 4 else [*convert, apply(format, 1)]


def _const_key_map(site: Site) -> list[Op]:
    return [("interleave", None), ("apply", (primitives.make_dict, 2 * site.arg, ()))]


def _into(function: Any, count: int, site: Site, *constants: Any) -> list[Op]:
    """Call `function` on the container `site.arg` deep and the top `count` values, and drop the result."""
    return [copy(site.arg + count), *[lift(count + 1)] * count, apply(function, count + 1, *constants), POP]


def _raise(site: Site) -> list[Op]:
    return [apply(prelude.make_exception, site.arg), ("raise", None)] if site.arg else [("raise_handled", None)]


def _null_if(flag: Any) -> list[Op]:
    return [PUSH_NULL] if flag else []


# "step" is an `apply` that turns StopIteration into a jump. Its last part says how many values to drop then, and
# whether to push the exception's value.
_OLD = VERSION < (3, 12)
_ROWS: dict[str, Callable[[Site], list[Op]]] = {
    "NOP RESUME PRECALL EXTENDED_ARG COPY_FREE_VARS NOT_TAKEN SET_FUNCTION_ATTRIBUTE": lambda s: [],
    "POP_TOP POP_ITER": lambda s: [POP],
    "END_FOR": lambda s: [POP, POP] if VERSION == (3, 12) else [POP],
    "END_SEND": lambda s: [lift(2), POP],
    "PUSH_NULL": lambda s: [PUSH_NULL],
    "COPY": lambda s: [copy(s.arg)],
    "SWAP": lambda s: [("swap", s.arg)],
    "LOAD_CONST KW_NAMES": lambda s: [const(s.code.co_consts[s.arg])],
    "LOAD_SMALL_INT": lambda s: [const(s.arg)],
    "LOAD_COMMON_CONSTANT": lambda s: [const(_COMMON_CONSTANTS[s.arg])],
    "LOAD_ASSERTION_ERROR": lambda s: [const(AssertionError)],
    "LOAD_BUILD_CLASS": lambda s: [const(builtins.__build_class__)],
    "LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_BORROW LOAD_CLOSURE": lambda s: [("load", s.arg)],
    "LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW_LOAD_FAST_BORROW": lambda s: [("load", s.arg >> 4), ("load", s.arg & 15)],
    "LOAD_FAST_AND_CLEAR": lambda s: [("take", s.arg)],
    "STORE_FAST": lambda s: [("store", s.arg)],
    "STORE_FAST_LOAD_FAST": lambda s: [("store", s.arg >> 4), ("load", s.arg & 15)],
    "STORE_FAST_STORE_FAST": lambda s: [("store", s.arg >> 4), ("store", s.arg & 15)],
    "DELETE_FAST": lambda s: [("load", s.arg), POP, PUSH_NULL, ("store", s.arg)],
    "MAKE_CELL": lambda s: [("make_cell", s.arg)],
    "LOAD_DEREF": _load_cell,
    "STORE_DEREF": lambda s: [("load", s.arg), lift(2), apply(_CELL_CONTENTS.__set__, 2), POP],
    "DELETE_DEREF": lambda s: [*_load_cell(s), POP, ("load", s.arg), apply(_CELL_CONTENTS.__delete__, 1), POP],
    "LOAD_GLOBAL": _load_global,
    "STORE_GLOBAL": lambda s: [GLOBALS, const(s.value), lift(3), apply(operator.setitem, 3), POP],
    "DELETE_GLOBAL": lambda s: [GLOBALS, apply(operator.delitem, 1, s.value), POP],
    "LOAD_ATTR": lambda s: [apply(getattr, 1, s.value), *_null_if(not _OLD and s.arg & 1)],
    "LOAD_METHOD": lambda s: [apply(getattr, 1, s.value), PUSH_NULL],
    "LOAD_SUPER_ATTR": lambda s: [apply(operator.call, 3), apply(getattr, 1, s.value), *_null_if(s.arg & 1)],
    "STORE_ATTR": lambda s: [const(s.value), lift(3), apply(setattr, 3), POP],
    "DELETE_ATTR": lambda s: [apply(delattr, 1, s.value), POP],
    "BINARY_SUBSCR": lambda s: [apply(operator.getitem, 2)],
    "STORE_SUBSCR": lambda s: [lift(3), apply(operator.setitem, 3), POP],
    "DELETE_SUBSCR": lambda s: [apply(operator.delitem, 2), POP],
    "BINARY_SLICE": lambda s: [apply(slice, 2), apply(operator.getitem, 2)],
    "STORE_SLICE": lambda s: [apply(slice, 2), lift(3), apply(operator.setitem, 3), POP],
    "BINARY_OP": lambda s: [apply(_OPERATORS[s.instructions[s.position].argrepr], 2)],
    "COMPARE_OP": lambda s: [apply(_OPERATORS[s.value], 2), *([TRUTH] if VERSION >= (3, 13) and s.arg & 16 else [])],
    "IS_OP": lambda s: [apply(operator.is_, 2), *[NOT] * s.arg],
    "CONTAINS_OP": lambda s: [lift(2), apply(operator.contains, 2), *[NOT] * s.arg],
    "UNARY_POSITIVE": lambda s: [apply(operator.pos, 1)],
    "UNARY_NEGATIVE": lambda s: [apply(operator.neg, 1)],
    "UNARY_INVERT": lambda s: [apply(operator.invert, 1)],
    "UNARY_NOT": lambda s: [TRUTH, NOT],
    "TO_BOOL": lambda s: [TRUTH],
    "CALL_INTRINSIC_1": lambda s: _INTRINSICS[s.arg],
    "BUILD_TUPLE": lambda s: [("build", (tuple, s.arg))],
    "BUILD_LIST": lambda s: [("build", (list, s.arg))],
    "BUILD_SET": lambda s: [("build", (list, s.arg)), apply(set, 1)],
    "BUILD_MAP": lambda s: [apply(primitives.make_dict, 2 * s.arg)],
    "BUILD_CONST_KEY_MAP": _const_key_map,
    "BUILD_SLICE": lambda s: [apply(slice, s.arg)],
    "BUILD_STRING": lambda s: [("build", (tuple, s.arg)), const(""), lift(2), apply(str.join, 2)],
    "LIST_TO_TUPLE": lambda s: [apply(tuple, 1)],
    "LIST_APPEND": lambda s: _into(list.append, 1, s),
    "LIST_EXTEND": lambda s: _into(list.extend, 1, s),
    "SET_ADD": lambda s: _into(set.add, 1, s),
    "SET_UPDATE": lambda s: _into(set.update, 1, s),
    "MAP_ADD": lambda s: _into(dict.__setitem__, 2, s),
    "DICT_UPDATE": lambda s: _into(prelude.merge_mapping, 1, s, False),
    "DICT_MERGE": lambda s: _into(prelude.merge_mapping, 1, s, True),
    "UNPACK_SEQUENCE": lambda s: [apply(prelude.unpack, 1, s.arg, None), ("spread", None)],
    "UNPACK_EX": lambda s: [apply(prelude.unpack, 1, s.arg & 255, s.arg >> 8), ("spread", None)],
    "FORMAT_VALUE": _format_value,
    "FORMAT_SIMPLE": lambda s: [apply(format, 1)],
    "FORMAT_WITH_SPEC": lambda s: [apply(format, 2)],
    "CONVERT_VALUE": lambda s: [apply(_CONVERSIONS[s.arg], 1)],
    "JUMP_FORWARD JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT": lambda s: [("jump", s.value)],
    "POP_JUMP_IF_TRUE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_BACKWARD_IF_TRUE": lambda s: [TRUTH, ("if_true", s.value)],
    "POP_JUMP_IF_FALSE POP_JUMP_FORWARD_IF_FALSE POP_JUMP_BACKWARD_IF_FALSE": lambda s: [TRUTH, ("if_false", s.value)],
    "POP_JUMP_IF_NONE POP_JUMP_FORWARD_IF_NONE POP_JUMP_BACKWARD_IF_NONE": lambda s: [("if_none", s.value)],
    "POP_JUMP_IF_NOT_NONE POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_BACKWARD_IF_NOT_NONE": lambda s: [("if_some", s.value)],
    "JUMP_IF_TRUE_OR_POP": lambda s: [copy(1), TRUTH, ("if_true", s.value), POP],
    "JUMP_IF_FALSE_OR_POP": lambda s: [copy(1), TRUTH, ("if_false", s.value), POP],
    "GET_ITER GET_YIELD_FROM_ITER": lambda s: [apply(iter, 1)],
    "FOR_ITER": lambda s: [copy(1), ("step", (next, 1, s.value, (int(_OLD), not _OLD)))],
    "SEND": lambda s: [copy(2), lift(2), ("step", (prelude.delegate, 2, s.value, (int(_OLD), True)))],
    "RETURN_GENERATOR": lambda s: [("make_generator", None), ("receive", None)],
    "YIELD_VALUE": lambda s: [("yield", None), *([] if s.before()[-1] == "SEND" else [("receive", None)])],
    "RETURN_VALUE": lambda s: [("return", None)],
    "RETURN_CONST": lambda s: [const(s.value), ("return", None)],
    "MAKE_FUNCTION": _make_function,
    "CALL": lambda s: [("call", (s.arg, s.before()[-1] == "KW_NAMES"))],
    "CALL_KW": lambda s: [("call", (s.arg, True))],
    "CALL_FUNCTION_EX": _call_unpacked,
    "RAISE_VARARGS": _raise,
    "RERAISE CLEANUP_THROW": lambda s: [("reraise", None)],
    "PUSH_EXC_INFO": lambda s: [("begin_handler", None)],
    "POP_EXCEPT": lambda s: [("end_handler", None)],
    "CHECK_EXC_MATCH": lambda s: [copy(2), lift(2), apply(primitives.exception_matches, 2)],
    "BEFORE_WITH": lambda s: [
        *(copy(1), apply(prelude.context_method, 1, "__enter__")),
        *(lift(2), apply(prelude.context_method, 1, "__exit__")),
        *(lift(2), apply(operator.call, 1)),
    ],
    "LOAD_SPECIAL": lambda s: [apply(prelude.context_method, 1, _SPECIAL_METHODS[s.arg]), PUSH_NULL],
    "WITH_EXCEPT_START": lambda s: [copy(1), copy(6 if VERSION >= (3, 14) else 5), apply(prelude.exit_with_error, 2)],
    "IMPORT_NAME": lambda s: [GLOBALS, apply(primitives.import_name, 3, s.value)],
    "IMPORT_FROM": lambda s: [copy(1), apply(prelude.import_from, 1, s.value)],
    "GET_LEN": lambda s: [copy(1), apply(len, 1)],
    "MATCH_SEQUENCE": lambda s: [copy(1), apply(primitives.has_type_flag, 1, _SEQUENCE_FLAG)],
    "MATCH_MAPPING": lambda s: [copy(1), apply(primitives.has_type_flag, 1, _MAPPING_FLAG)],
    "MATCH_KEYS": lambda s: [copy(2), copy(2), apply(prelude.match_keys, 2)],
    "MATCH_CLASS": lambda s: [apply(prelude.match_class, 3, s.arg)],
}
TRANSLATIONS = {name: row for names, row in _ROWS.items() for name in names.split()}
