"""Opens a text file in the encoding that it was saved in."""

from __future__ import annotations

import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path

import chardet

from lockstep.tools.usage import UsageError

WINDOWS = "cp1252"
# With more code pages to choose from, chardet takes some Western files with few accents for another script.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", WINDOWS)
LFS_POINTER = b"version https://git-lfs."
LFS_REMEDY = "a Git LFS pointer, and not the file itself. Fetch it with `git lfs pull`"
_CONTAINERS = {
    LFS_POINTER: LFS_REMEDY,
    b"PK\x03\x04": "a workbook or a zip archive. Save or unpack it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"PAR1": "a Parquet file. Save it as CSV or JSON Lines",
}
_BLOCK = 4096
# A few of these, from DOS or a terminal's colours, would make chardet call a short file binary.
_CONTROLS_AS_SPACES = bytes.maketrans(b"\x1a\x1b", b"  ")
# Windows-1252 decodes almost anything. A file with a letter in UTF-8 or a word in another script would be garbled.
_GARBLED = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\x80-\xff]{4}")


@dataclass(frozen=True)
class TextFile:
    """A file that can be read as a stream any number of times."""

    path: Path
    encoding: str

    @staticmethod
    def find(path: Path) -> TextFile:
        try:
            mode = path.stat().st_mode  # from Python 3.14, `is_file` hides every error
        except (FileNotFoundError, NotADirectoryError):
            raise UsageError(f"{path} does not exist") from None
        if not stat.S_ISREG(mode):
            raise UsageError(f"{path} {'is a folder' if stat.S_ISDIR(mode) else 'is not a regular file'}")
        sample = _sample(path)
        for signature, kind in _CONTAINERS.items():
            if sample.startswith(signature):
                raise UsageError(f"{path} is {kind}")
        found = chardet.detect(sample.translate(_CONTROLS_AS_SPACES), include_encodings=_ENCODINGS, compat_names=False)
        if (encoding := found["encoding"]) is None:
            raise UsageError(f"{path} holds binary data, so it is not a text file")
        if encoding == WINDOWS and _GARBLED.search(sample):
            raise _not_valid(path, encoding)
        return TextFile(path, encoding)

    def lines(self, longest: int = -1) -> Iterator[str]:
        """Each line, ending in LF however it was saved. A line of over `longest` characters comes in pieces."""
        try:
            with self.path.open(encoding=self.encoding) as stream:
                while line := stream.readline(longest):
                    # Files joined with `cat` have byte-order marks inside, and DOS tools end a file with Ctrl-Z.
                    yield line.lstrip("\ufeff").rstrip("\x1a")
        except UnicodeDecodeError as error:
            raise _not_valid(self.path, self.encoding) from error


def _sample(path: Path) -> bytes:
    """The file's first block, and the first of the others that are not plain ASCII, however far in they are."""
    try:
        with path.open("rb") as stream:
            first = stream.read(_BLOCK)
            telling = (block for block in iter(lambda: stream.read(_BLOCK), b"") if not block.isascii())
            return first + b"".join(islice(telling, chardet.DEFAULT_MAX_BYTES // _BLOCK + 1))
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from error


def _not_valid(path: Path, encoding: str) -> UsageError:
    """Names the first line that does not decode. A file that fails as Windows-1252 is held to UTF-8."""
    encoding = "utf-8" if encoding == WINDOWS else encoding
    with path.open(encoding=encoding, errors="replace") as marked, path.open(encoding=encoding, errors="ignore") as cut:
        line = next((number for number, (one, other) in enumerate(zip_longest(marked, cut), 1) if one != other), 1)
    name = encoding.removesuffix("-sig").upper()
    return UsageError.at(path, line, f"this is not valid {name}. Save the file as UTF-8")
