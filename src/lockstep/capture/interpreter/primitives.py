"""What some opcodes do, as functions. A recording has a rule for each of them instead of interpreting it."""

from __future__ import annotations

import builtins
from types import CellType
from typing import Any


class Sentinel:
    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name


NULL: Any = Sentinel("NULL")  # an unbound local, or the empty half of a callable on the stack
MISSING: Any = Sentinel("missing")  # an attribute or key that is not there
ABSENT: Any = Sentinel("absent")  # the same for interpreted code, to which it is an ordinary value


def load_global(namespace: dict[str, Any], name: str) -> Any:
    value = namespace.get(name, MISSING)
    if value is MISSING:
        value = vars(builtins).get(name, MISSING)
    if value is MISSING:
        raise undefined(name)
    return value


def undefined(name: str) -> NameError:
    return NameError(f"name {name!r} is not defined", name=name)


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def load_cell(cell: CellType, name: str, own: bool) -> Any:
    value = cell_value(cell)
    if value is MISSING:
        raise unbound(name, own)
    return value


def unbound(name: str, own: bool = True) -> NameError:
    if own:
        return UnboundLocalError(f"cannot access local variable {name!r} where it is not associated with a value")
    return NameError(f"cannot access free variable {name!r} where it is not associated with a value in enclosing scope")


def lookup(cls: type, name: str) -> Any:
    """What `cls` or one of its bases defines as `name`, with no descriptor applied."""
    for base in cls.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return ABSENT


def special(obj: Any, name: str) -> Any:
    """A bound special method, which comes from the type and never from the instance."""
    found = lookup(type(obj), name)
    get = lookup(type(found), "__get__")
    return found if get is ABSENT else get(found, obj, type(obj))


def make_dict(*keys_and_values: Any) -> dict[Any, Any]:
    return dict(zip(keys_and_values[::2], keys_and_values[1::2], strict=True))


def exception_matches(error: BaseException, expected: Any) -> bool:
    kinds = expected if isinstance(expected, tuple) else (expected,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise TypeError("catching classes that do not inherit from BaseException is not allowed")
    return any(kind in type(error).__mro__ for kind in kinds)


def has_type_flag(obj: Any, flag: int) -> bool:
    return bool(type(obj).__flags__ & flag)


def import_name(level: int, names: tuple[str, ...] | None, namespace: dict[str, Any], name: str) -> Any:
    return __import__(name, namespace, None, names or (), level)
