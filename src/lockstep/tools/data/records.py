"""Streams chosen columns out of CSV, TSV and JSON files."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from lockstep.tools.data.json_values import FORMS, json_values
from lockstep.tools.data.text_file import TextFile
from lockstep.tools.usage import UsageError

Record = tuple[int, list[str]]
"""The line that a record starts on, and its cells."""

_DELIMITERS = ",\t;|"
_HEADER_WITHIN = 50
_LONGEST_CELL = 1 << 26
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


@dataclass(frozen=True)
class Column:
    """A column to look for under any of `names`. `option` is the flag that names it, if there is one."""

    names: tuple[str, ...]
    option: str | None = None

    def matches(self, header: Sequence[str]) -> list[int]:
        """The places in `header` that could be this column. The first of `names` rules out the others."""
        keys = [plain_name(cell) for cell in header]
        names = [plain_name(name) for name in self.names]
        wanted = names[:1] if names[0] in keys else names
        return [i for i, key in enumerate(keys) if key in wanted]

    def locate(self, file: TextFile, line: int, header: Sequence[str]) -> int:
        places = self.matches(header)
        if len(places) == 1:
            return places[0]
        listed = ", ".join(repr(header[i][:40]) for i in places or range(min(len(header), 20)))
        remedy = f". Name it with {self.option}" if self.option else ""
        if not places:
            cause = f"no column is called {self.names[0]!r}: the header has {listed}{remedy}"
        elif len({plain_name(header[i]) for i in places}) == 1:
            cause = f"more than one column is called {header[places[0]]!r}. Rename one"
        else:
            cause = f"the {self.names[0]} could be in any of {listed}{remedy}"
        raise UsageError.at(file.path, line, cause)


def plain_name(name: str) -> str:
    """A header without its letter case, padding and choice of word separator."""
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def read_json(file: TextFile, columns: Sequence[Column]) -> Iterator[Record]:
    """Where only the text is wanted, a record may be that string alone."""
    chosen: list[Column] = []
    for line, record in json_values(file):
        if isinstance(record, str) and len(columns) == 1:
            yield line, [record.strip()]
            continue
        if not isinstance(record, dict):
            raise UsageError.at(file.path, line, f"this is not an object. {FORMS}")
        keys = list(record)
        found = [keys[column.locate(file, line, keys)] for column in chosen or columns]
        # The first record settles the names, so that a later one can't be read from some other field.
        chosen = chosen or [Column((key,)) for key in found]
        for key in found:
            if isinstance(record[key], list | dict):
                raise UsageError.at(file.path, line, f"{key!r} holds a {type(record[key]).__name__}, not one value")
        yield line, ["" if record[key] is None else str(record[key]).strip() for key in found]


def read_table(file: TextFile, columns: Sequence[Column]) -> Iterator[Record]:
    """Rows above the header, blank rows and repeats of the header are passed over."""
    delimiter, header_line, header = _find_header(file, columns)
    places = [column.locate(file, header_line, header) for column in columns]
    if len(header) == 1:
        delimiter = "\x1f"  # with one column there is no delimiter, and a comma is text
    unquoted = delimiter == "\t" and all(len(row) == len(header) for _, row in _split_lines(file, header_line))
    for line, row in _split_lines(file, header_line) if unquoted else _parse(file, delimiter, header_line):
        if any(row[len(header) :]):
            cause = f"{len(row)} cells under a header of {len(header)}. Put a cell that holds {delimiter!r} in quotes"
            raise UsageError.at(file.path, line, cause)
        row += [""] * (len(header) - len(row))
        if any(cell.casefold() != name.casefold() for cell, name in zip(row, header, strict=False)):
            yield line, [row[place] for place in places]


def read_header(file: TextFile, columns: Sequence[Column]) -> list[str]:
    """The cells of the header that has all of `columns`."""
    _, line, header = _find_header(file, columns)
    for column in columns:
        column.locate(file, line, header)
    return header


def _find_header(file: TextFile, columns: Sequence[Column]) -> tuple[str, int, list[str]]:
    """Pick the delimiter and the row that show the most of the wanted names.

    Among equals, a row of several cells beats a title, an earlier row beats a later, and more cells beat fewer.
    """
    candidates = []
    for line, text in enumerate(islice(file.lines(1 << 16), _HEADER_WITHIN), 1):
        for delimiter in _DELIMITERS:
            row = [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])]
            if any(row) and not text.lower().startswith("sep="):
                filled = sum(map(bool, row))
                named = sum(bool(column.matches(row)) for column in columns)
                candidates.append(((named, filled > 1, -line, filled), delimiter, line, row))
    if not candidates:
        raise UsageError(f"{file.path} is empty")
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _split_lines(file: TextFile, after: int) -> Iterator[Record]:
    """Tab-separated values with one row a line. Data sets are written so, with stray quotes as part of the text."""
    for line, text in enumerate(islice(file.lines(), after, None), after + 1):
        cells = [cell.strip() for cell in text.split("\t")]
        if any(cells):
            quoted = [_QUOTED.fullmatch(cell) for cell in cells]
            yield line, [q[1].replace('""', '"').strip() if q else cell for q, cell in zip(quoted, cells, strict=True)]


def _parse(file: TextFile, delimiter: str, after: int) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    # The csv module accepts spaces before an opening quote, but not after a closing one.
    padding = re.compile(rf'(?<=") +(?={re.escape(delimiter)} |$)')
    lines = (padding.sub("", text) for text in islice(file.lines(), after, None))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = after + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield line, cells
            line = after + reader.line_num + 1
    except csv.Error as error:
        cause = f"a quoted cell is not closed, or has a quote inside that is not doubled ({error})"
        raise UsageError.at(file.path, line, cause) from error
