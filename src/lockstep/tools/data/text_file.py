"""Opens a text file in the encoding that it was saved in."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from lockstep.tools.usage import UsageError

WINDOWS = "cp1252"
_BLOCK = 1 << 20
_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's, so it is tried first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
LFS_POINTER = b"version https://git-lfs."
LFS_REMEDY = "a Git LFS pointer, and not the file itself. Fetch it with `git lfs pull`"
_CONTAINERS = {
    LFS_POINTER: LFS_REMEDY,
    b"PK\x03\x04": "a workbook or a zip archive. Save or unpack it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"PAR1": "a Parquet file. Save it as CSV or JSON Lines",
}
_UTF8_LETTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
_WORD_OF_ANOTHER_SCRIPT = re.compile(rb"[\x80-\xff]{4}")


@dataclass(frozen=True)
class TextFile:
    """A file that can be read as a stream any number of times."""

    path: Path
    encoding: str

    @staticmethod
    def find(path: Path) -> TextFile:
        if not path.is_file():
            cause = "is a folder" if path.is_dir() else "is not a regular file" if path.exists() else "does not exist"
            raise UsageError(f"{path} {cause}")
        try:
            return TextFile(path, _encoding(path))
        except OSError as error:
            raise UsageError(f"can't read {path}: {error.strerror}") from error

    def lines(self, longest: int = -1) -> Iterator[str]:
        """Each line, ending in LF however it was saved. A line of over `longest` characters comes in pieces."""
        with self.path.open(encoding=self.encoding) as stream:
            while line := stream.readline(longest):
                # Files joined with `cat` have byte-order marks inside, and DOS tools end a file with Ctrl-Z.
                yield line.lstrip("\ufeff").rstrip("\x1a")


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as stream:
        while block := stream.read(_BLOCK):
            yield block


def _encoding(path: Path) -> str:
    start = next(_blocks(path), b"")[:4096]
    for signature, kind in _CONTAINERS.items():
        if start.startswith(signature):
            raise UsageError(f"{path} is {kind}")
    declared = next((encoding for mark, encoding in _MARKS if start.startswith(mark)), None)
    if declared is None and b"\0" in start:
        declared = _unmarked_utf16(path, start)
    encoding = declared or "utf-8"
    line = _first_bad_line(path, encoding)
    if line is None:
        return encoding
    if declared is None and _is_western(path):
        return WINDOWS
    name = encoding.removesuffix("-sig").upper()
    raise UsageError.at(path, line, f"this is not valid {name}. Save the file as UTF-8")


def _unmarked_utf16(path: Path, start: bytes) -> str:
    """In UTF-16 the zero bytes are the upper halves of ASCII characters, so they fall on one side."""
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) < len(start) / 20 or min(even, odd) > max(even, odd) / 10:
        raise UsageError.at(path, start[: start.index(0)].count(b"\n") + 1, "a zero byte, so this is not a text file")
    return "utf-16-be" if even > odd else "utf-16-le"


def _first_bad_line(path: Path, encoding: str) -> int | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for block in _blocks(path):
            line += decoder.decode(block).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].decode(error.encoding, "replace").count("\n")
    return None


def _is_western(path: Path) -> bool:
    """Whether this can be what Excel saves in Western Europe and the Americas: ASCII with the odd accent."""
    if any(_UTF8_LETTER.search(block) or _WORD_OF_ANOTHER_SCRIPT.search(block) for block in _blocks(path)):
        return False
    return _first_bad_line(path, WINDOWS) is None
