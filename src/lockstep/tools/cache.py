"""`lockstep cache`: what the disk cache holds, and emptying it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lockstep import store
from lockstep.tools.usage import UsageError


def info() -> str:
    return "\n".join(f"{name:14}{fact}" for name, fact in facts().items())


def facts() -> dict[str, object]:
    entries, limit = _checked(store.entries), store.limit()
    return {
        "folder": store.folder(),
        "programs": _amount([entry for entry in entries if entry.kind == store.PROGRAM]),
        "machine code": _amount([entry for entry in entries if entry.kind == store.CODE]),
        "in all": _amount(entries),
        "limit": f"{limit >> 20} MB" if limit else "0 MB, so the cache is off",
    }


def clear() -> str:
    return f"Removed {_amount(_checked(store.clear))} from {store.folder()}"


def _checked(action: Callable[[], list[store.Entry]]) -> list[store.Entry]:
    try:
        return action()
    except OSError as error:
        raise UsageError(f"{error.filename}: {error.strerror}") from error


def _amount(entries: Sequence[store.Entry]) -> str:
    return (
        f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}, {sum(e.size for e in entries) / 2**20:.1f} MB"
    )
