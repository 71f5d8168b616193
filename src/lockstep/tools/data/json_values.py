"""Streams the records out of a JSON array or a JSON Lines file, each with the line that it starts on."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from lockstep.tools.data.text_file import TextFile
from lockstep.tools.usage import UsageError

FORMS = "A JSON file must be an array of objects, or have one whole object on each line"
_PIECE = 1 << 16
_LONGEST_RECORD = 1 << 26
_SPACE = re.compile(r"\s*")


def opening(file: TextFile) -> str:
    """The first two characters that are not spaces."""
    found = ""
    for piece in file.lines(_PIECE):
        if len(found := found + "".join(piece.split())) >= 2:
            break
    return found[:2]


def json_values(file: TextFile) -> Iterator[tuple[int, Any]]:
    return _Array(file).items() if opening(file).startswith("[") else _lines(file)


def _lines(file: TextFile) -> Iterator[tuple[int, Any]]:
    for line, text in enumerate(file.lines(), 1):
        try:
            if text.strip():
                yield line, json.loads(text)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)
            raise UsageError.at(file.path, line, f"{cause}. {FORMS}") from error


class _Array:
    """`json` can only parse a whole array in memory, so this hands it one item at a time."""

    def __init__(self, file: TextFile) -> None:
        self._path = file.path
        self._pieces = file.lines(_PIECE)
        self._decoder = json.JSONDecoder()
        self._text, self._at, self._line = "", 0, 1

    def items(self) -> Iterator[tuple[int, Any]]:
        self._take("[")
        closed = self._take("]")
        while not closed:
            self._peek()
            yield self._line, self._value()
            if not (closed := self._take("]")) and not self._take(","):
                cause = "a comma or ] is missing here" if self._peek() else "the array is not closed"
                raise UsageError.at(self._path, self._line, cause)
        if self._peek():
            raise UsageError.at(self._path, self._line, f"there is more after the end of the array. {FORMS}")

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._at, error.pos)
                if len(self._text) > _LONGEST_RECORD or not self._read():
                    raise UsageError.at(self._path, line, f"this is not valid JSON ({error.msg})") from error
            except (ValueError, RecursionError) as error:
                raise UsageError.at(self._path, self._line, str(error)) from error
            else:
                self._advance(end)
                return value

    def _peek(self) -> str:
        """The next character after any spaces, or nothing at the end of the file."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read():
                return self._text[self._at : self._at + 1]

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        self._at += found
        return found

    def _advance(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _read(self) -> bool:
        """At least doubles the unread text, so that a long item is parsed only a few times."""
        pieces = [self._text[self._at :]]
        wanted = max(len(pieces[0]), _PIECE)
        for piece in self._pieces:
            pieces.append(piece)
            if (wanted := wanted - len(piece)) <= 0:
                break
        self._text, self._at = "".join(pieces), 0
        return len(pieces) > 1
