"""The cache's files: privacy, the size bound, a disk that refuses, and `lockstep cache`."""

import errno
import os
import random
import stat
import tempfile
import warnings

import pytest

from lockstep import store
from lockstep.cli import main

KEY, OTHER = store.key_of("a"), store.key_of("b")
pytestmark = pytest.mark.usefixtures("cache_folder")


def test_entries_are_private_to_the_user(cache_folder):
    store.write(store.CODE, KEY, b"code")
    assert store.read(store.CODE, KEY) == b"code"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache_folder, *cache_folder.iterdir())] == [0o700, 0o600]


def test_a_folder_that_others_can_write_to_is_not_used(cache_folder):
    store.write(store.CODE, KEY, b"code")
    cache_folder.chmod(0o777)
    assert store.read(store.CODE, KEY) is None
    with pytest.warns(RuntimeWarning, match="others can write to it"):
        store.write(store.CODE, OTHER, b"code")
    assert len(store.entries()) == 1


def test_another_users_entry_is_not_read(monkeypatch):
    store.write(store.CODE, KEY, b"code")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert store.read(store.CODE, KEY) is None


@pytest.mark.parametrize(("code", "owner", "call"), [(errno.EROFS, tempfile, "mkstemp"), (errno.ENOSPC, os, "replace")])
def test_a_read_only_or_full_disk_warns_once_and_still_serves(monkeypatch, code, owner, call):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    store.write(store.CODE, KEY, b"code")
    monkeypatch.setattr(owner, call, refuse)
    monkeypatch.setattr(os, "utime", refuse)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        store.write(store.CODE, OTHER, b"more")
        store.write(store.PROGRAM, OTHER, b"more")
    assert len(caught) == 1 and os.strerror(code) in str(caught[0].message)
    assert store.read(store.CODE, KEY) == b"code" and len(store.entries()) == 1


def test_the_least_recently_used_and_the_abandoned_go_first(cache_folder, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE_MB", "1")
    keys, payload = [store.key_of(str(i)) for i in range(4)], random.Random(0).randbytes(300_000)
    for age, key in enumerate(keys[:3]):
        store.write(store.CODE, key, payload)
        os.utime(cache_folder / f"{key}.code", (age, age))
    for name in ("old", "new"):
        (cache_folder / f"{KEY}.{name}.partial").write_bytes(b"x")
    os.utime(cache_folder / f"{KEY}.old.partial", (0, 0))
    store.read(store.CODE, keys[0])
    store.write(store.CODE, keys[3], payload)
    assert [store.read(store.CODE, key) is not None for key in keys] == [True, False, True, True]
    assert [path.name for path in cache_folder.glob("*.partial")] == [f"{KEY}.new.partial"]


def test_a_limit_of_zero_turns_it_off(cache_folder, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE_MB", "0")
    store.write(store.CODE, KEY, b"code")
    assert not cache_folder.exists()


def test_info_counts_and_clear_removes_only_entries(cache_folder, capsys):
    assert main(["cache", "info"]) == main(["cache", "clear"]) == 0
    store.write(store.CODE, KEY, b"code")
    store.write(store.PROGRAM, KEY, b"program")
    (cache_folder / "notes.code").write_text("mine")
    capsys.readouterr()
    assert main(["cache", "info"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert f"folder {cache_folder} programs 1 entry" in shown and "in all 2 entries" in shown
    assert main(["cache", "clear"]) == 0
    assert [path.name for path in cache_folder.iterdir()] == ["notes.code"]
