"""Bytes on disk under a key. Whatever goes wrong here costs a rebuild and at most a warning.

An entry is written under a temporary name and renamed, so processes need no lock: a reader sees all of it or nothing,
and two writers of one key write the same thing.
"""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
import time
import warnings
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

PROGRAM, CODE = "program", "code"
DEFAULT_MB = 1024

_HEADER = b"lockstep cache 1\n"
_CHECKSUM_BYTES = 32
_PARTIAL = "partial"
_OURS = re.compile(rf"[0-9a-f]{{64}}\.(?:({PROGRAM}|{CODE})|\w+\.({_PARTIAL}))")
_ABANDONED_AFTER = 3600  # seconds

_warned: set[str] = set()


class Entry(NamedTuple):
    last_used: float
    path: Path
    kind: str
    size: int


def folder() -> Path:
    """A folder of our own inside the chosen one, which may be shared or hold other things."""
    if not (chosen := os.environ.get("LOCKSTEP_CACHE_DIR")):
        import platformdirs

        chosen = platformdirs.user_cache_dir("lockstep", appauthor=False)
    return Path(os.path.expanduser(chosen), "entries")


def limit() -> int:
    """The most bytes that are kept. Zero turns the cache off."""
    setting = os.environ.get("LOCKSTEP_CACHE_MB", "").strip()
    if setting and not setting.isdecimal():
        _warn(f"LOCKSTEP_CACHE_MB is {setting!r}, not a whole number. Lockstep takes it to be {DEFAULT_MB}")
    return (int(setting) if setting.isdecimal() else DEFAULT_MB) << 20


def key_of(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="backslashreplace")).hexdigest()


def read(kind: str, key: str) -> bytes | None:
    if not limit():
        return None
    path = folder() / f"{key}.{kind}"
    try:
        with path.open("rb") as file:
            # An entry is code that will be run, so it has to be one that only this user could have written.
            if not (_is_private(os.fstat(file.fileno())) and _is_private(path.parent.stat())):
                return None
            content = file.read()
    except OSError:
        return None
    packed = content[len(_HEADER) + _CHECKSUM_BYTES :]
    if content != _sealed(path.name, packed):
        return None
    with suppress(OSError):
        os.utime(path)
    return zlib.decompress(packed)


def write(kind: str, key: str, payload: bytes) -> None:
    if not limit():
        return
    path = folder() / f"{key}.{kind}"
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(path.parent.stat()):
            raise PermissionError("it belongs to another user, or others can write to it")
        descriptor, partial = tempfile.mkstemp(f".{_PARTIAL}", f"{key}.", path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(_sealed(path.name, zlib.compress(payload, 1)))
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)
        _trim()
    except OSError as error:
        cause = error.strerror or error
        _warn(f"Lockstep can't write to its cache in {path.parent} ({cause}), so the next start will compile again")


def entries() -> list[Entry]:
    """The least recently used first. Files that Lockstep did not name are left out."""
    found = []
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder()) as files:
        for file in files:
            if name := _OURS.fullmatch(file.name):
                with suppress(FileNotFoundError):  # another process has just removed it
                    status = file.stat()
                    found.append(Entry(status.st_mtime, Path(file.path), name[1] or name[2], status.st_size))
    return sorted(found)


def clear() -> list[Entry]:
    """Remove every entry, and return them. Running programs keep their code."""
    removed = entries()
    for entry in removed:
        entry.path.unlink(missing_ok=True)
    return removed


def _trim() -> None:
    kept = entries()
    excess = sum(entry.size for entry in kept) - limit()
    for entry in kept:
        if time.time() - entry.last_used > _ABANDONED_AFTER if entry.kind == _PARTIAL else excess > 0:
            entry.path.unlink(missing_ok=True)
            excess -= entry.size


def _sealed(name: str, packed: bytes) -> bytes:
    """The checksum covers the name, so a sound entry under another's name is rejected too."""
    return _HEADER + hashlib.sha256(name.encode() + packed).digest() + packed


def _is_private(status: os.stat_result) -> bool:
    """On Windows, a user's cache folder is private by its inherited permissions."""
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _warn(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)
