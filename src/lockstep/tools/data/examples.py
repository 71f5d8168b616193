"""Turns a user's file into examples, holding no more than a fixed-size sample of it in memory."""

from __future__ import annotations

import random
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from lockstep.tools.data.json_values import opening
from lockstep.tools.data.records import Column, Record, read_json, read_table
from lockstep.tools.data.text_file import WINDOWS, TextFile
from lockstep.tools.usage import UsageError

TEXT_NAMES = ("text", "sentence", "content", "review", "document", "message", "body", "comment", "tweet")
LABEL_NAMES = ("label", "labels", "class", "category", "sentiment", "target", "topic")
MOST_LABELS = 1000
_LONGEST_TEXT = 4000  # characters, which is more than any batch's row holds
_PASSAGE = 1000
_NUMBER = re.compile(r"[+-]?\d{1,15}([.,]\d{1,2})?|[+-]?\d([.,]\d+)?e[+-]?\d\d?")  # 1.000 may be a thousand
_MISSING = re.compile(
    r"|nan|null|-?inf(inity)?|#(n/a|name\?|(div/0|value|ref|num|null|spill|calc)!)"
)  # or a failed formula


@dataclass(frozen=True)
class Examples:
    """`labels[i]` is the index in `classes` of the label of `texts[i]`. Unlabelled examples have neither."""

    source: str
    texts: list[str]
    labels: list[int]
    classes: list[str]
    notes: list[str]


def read_examples(
    path: Path, *, labelled: bool, text_column: str | None = None, label_column: str | None = None, most: int = 20_000
) -> Examples:
    """Check the whole file, and keep a uniform sample of at most `most` examples, in the file's order."""
    file = TextFile.find(path)
    columns = [Column((text_column,) if text_column else TEXT_NAMES, "--text-column")]
    if labelled:
        columns.append(Column((label_column,) if label_column else LABEL_NAMES, "--label-column"))

    chooser = random.Random(0)
    kept: list[tuple[int, str, str]] = []
    spellings: dict[str, str] = {}
    uses: Counter[str] = Counter()
    last_line: dict[str, int] = {}
    count = textless = first_textless = 0
    for line, (text, *rest) in _records(file, columns, needs_columns=labelled or text_column is not None):
        if not text:
            textless += 1
            first_textless = first_textless or line
            continue
        key = _class_key(file, line, rest[0], spellings) if labelled else ""
        example = (count, text[:_LONGEST_TEXT], key)
        count += 1
        uses[key] += 1
        last_line[key] = line
        if len(kept) < most:
            kept.append(example)
        elif (slot := chooser.randrange(count)) < most:
            kept[slot] = example
    if not kept:
        raise UsageError(f"{path} has no text to train on")
    if labelled and len(spellings) < 2:
        raise UsageError(f"{path} has only the label {next(iter(spellings.values()))!r}, and classifying needs two")

    notes = []
    if file.encoding == WINDOWS:
        notes.append("The file is not UTF-8, and was read as Windows-1252.")
    if textless:
        notes.append(f"Rows with no text were left out: {textless}, the first on line {first_textless}.")
    if lone := [f"{spellings[key]!r} on line {last_line[key]}" for key in spellings if uses[key] == 1]:
        notes.append(f"Labels that are used only once, and may be slips: {', '.join(lone[:5])}.")
    if count > most:
        notes.append(f"A random {most:,} of the file's {count:,} examples were used.")
    kept.sort()
    index = {key: i for i, key in enumerate(sorted(spellings))}
    labels = [index[key] for _, _, key in kept] if labelled else []
    return Examples(str(path), [text for _, text, _ in kept], labels, [spellings[key] for key in index], notes)


def passages(lines: Iterable[str]) -> Iterator[str]:
    """Join running text into passages of about the same size, whatever its line lengths."""
    passage = ""
    for line in lines:
        passage += line
        if len(passage) >= _PASSAGE:
            if passage.strip():
                yield passage.strip()
            passage = ""
    if passage.strip():
        yield passage.strip()


def _records(file: TextFile, columns: list[Column], needs_columns: bool) -> Iterator[Record]:
    suffix = file.path.suffix.lower()
    if suffix in (".csv", ".tsv", ".tab"):
        return read_table(file, columns)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return read_json(file, columns)
    if not needs_columns:
        return ((0, [passage]) for passage in passages(file.lines(_LONGEST_TEXT - _PASSAGE)))
    # Excel's "Unicode Text" is a table in a .txt file.
    is_json = opening(file).startswith(("{", "[{"))
    return read_json(file, columns) if is_json else read_table(file, columns)


def _class_key(file: TextFile, line: int, label: str, spellings: dict[str, str]) -> str:
    """One key for a class however it is spelled: Spam and spam, or 1 and a spreadsheet's 1.0."""
    key = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    if _MISSING.fullmatch(key):
        raise UsageError.at(file.path, line, "this row has text but no label" + (f", only {label!r}" if label else ""))
    if _NUMBER.fullmatch(key):
        key = label = f"{float(key.replace(',', '.')):.15g}"
    spellings.setdefault(key, label[:100])
    if len(spellings) > MOST_LABELS:
        cause = f"over {MOST_LABELS} different labels by here, such as {label[:40]!r}. Check --label-column"
        raise UsageError.at(file.path, line, cause)
    return key
