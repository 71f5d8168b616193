"""Finds the words in which this build of Python keeps a few facts about objects, by looking at ones made for that.

Each function gives an offset in bytes from the object's address, or None if the word was not found.
"""

from __future__ import annotations

import ctypes
import sys
import types
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from typing import Any

TYPE = object.__basicsize__ - 8
_AFTER_HEADER = object.__basicsize__
_MANAGED_DICT = 1 << 4  # Py_TPFLAGS_MANAGED_DICT


def _word(obj: Any, offset: int) -> int:
    return ctypes.c_int64.from_address(id(obj) + offset).value


@cache
def length(kind: type) -> int | None:
    if kind not in (list, tuple, dict, OrderedDict):
        return None
    examples = [kind(dict.fromkeys(range(count))) for count in (0, 3, 77)]
    return _AFTER_HEADER if all(_word(each, _AFTER_HEADER) == len(each) for each in examples) else None


@cache
def dict_version() -> int | None:
    """A number that no other dict has had, and that every change replaces (PEP 509).

    From Python 3.13 on, setting an attribute can change an object's `__dict__` and leave the number as it was.
    """
    if sys.version_info >= (3, 13):
        return None
    offset, example = _AFTER_HEADER + 8, dict[str, int]()
    changes: list[Callable[[], Any]] = [
        *[lambda: example.update(a=1), lambda: example.update(a=2), lambda: example.pop("a")],
        *[lambda: example.setdefault("a", 2), example.clear],
    ]
    seen = [_word({}, offset), _word(example, offset)]
    for change in changes:
        change()
        seen.append(_word(example, offset))
    return offset if len(set(seen)) == len(seen) else None


def attribute(kind: type, name: str) -> int | None:
    """For an attribute that is no more than a pointer in the object. The word may be null until it is first read."""
    if name != "__dict__":
        return _fields().get((id(type if issubclass(kind, type) else kind), name))
    if kind.__flags__ & _MANAGED_DICT:
        return _fields().get((id(object), name))
    return kind.__dictoffset__ if kind.__dictoffset__ > 0 else None


@cache
def _fields() -> dict[tuple[int, str], int]:
    class Example:
        def method(self, given: int = 1, *, named: int = 2) -> Any:
            return Example

    examples = [
        (Example.method, ("__code__", "__globals__", "__closure__", "__defaults__", "__kwdefaults__")),
        (Example().method, ("__func__", "__self__")),
        (types.CellType(Example), ("cell_contents",)),
        (Example, ("__mro__",)),
    ]
    found = {}
    for example, names in examples:
        offsets = range(_AFTER_HEADER, type(example).__basicsize__, 8)
        for name in names:
            matches = [offset for offset in offsets if _word(example, offset) == id(getattr(example, name))]
            if len(matches) == 1:
                found[id(type(example)), name] = matches[0]
    instance = Example()
    locate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("_PyObject_GetDictPtr", ctypes.pythonapi))
    offset = (locate(instance) or 0) - id(instance)
    if Example.__flags__ & _MANAGED_DICT and -64 <= offset < 0 and id(vars(instance)) == _word(instance, offset):
        found[id(object), "__dict__"] = offset
    return found
