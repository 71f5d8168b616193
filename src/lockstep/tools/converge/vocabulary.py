"""Turns text into token numbers, with a model's own tokenizer or with a word list made from the data."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

# Chinese and Japanese put no spaces between words, so there each character is a token.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_TOKEN = re.compile(rf"[^\W{_UNSPACED}]+|\S")
_PAD, _UNKNOWN, _START, _MASK = range(4)


@dataclass(frozen=True)
class Vocabulary:
    """`encode(texts, length)` gives running text where `length` is None, else a classifier's inputs cut to it."""

    size: int
    pad: int
    mask: int | None
    encode: Callable[[Sequence[str], int | None], list[list[int]]]


def from_words(texts: Sequence[str], size: int) -> Vocabulary:
    """The commonest words of `texts`. All others share one token."""
    counts = Counter(word for text in texts for word in _TOKEN.findall(text.casefold()))
    numbers = {word: number for number, (word, _) in enumerate(counts.most_common(size - _MASK - 1), _MASK + 1)}

    def encode(texts: Sequence[str], length: int | None) -> list[list[int]]:
        rows = [[numbers.get(word, _UNKNOWN) for word in _TOKEN.findall(text.casefold())] for text in texts]
        return rows if length is None else [[_START, *row][:length] for row in rows]

    return Vocabulary(size, _PAD, _MASK, encode)


def from_tokenizer(tokenizer: Any) -> Vocabulary:
    def encode(texts: Sequence[str], length: int | None) -> list[list[int]]:
        whole = length is None
        # JSON can spell half of a surrogate pair, which the tokenizers library rejects.
        valid = [text.encode(errors="replace").decode() for text in texts]
        encoded = tokenizer(valid, add_special_tokens=not whole, truncation=not whole, max_length=length, verbose=False)
        return list(encoded["input_ids"])

    pad = next((token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id) if token is not None), 0)
    return Vocabulary(len(tokenizer), pad, tokenizer.mask_token_id, encode)
