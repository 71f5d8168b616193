"""Real English that is on every machine with Python: its reference manual and its library's docstrings."""

from __future__ import annotations

import ast
import importlib.util
import re
from collections import Counter
from pathlib import Path

from lockstep.tools.data.examples import Examples, passages
from lockstep.tools.usage import UsageError

PACKAGES = ("asyncio", "email", "importlib", "logging")
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def reference_manual() -> Examples:
    from pydoc_data.topics import topics

    # Topics quote each other, and rules and tables are drawn in punctuation. Keep each line of words once.
    lines = (line for name in sorted(topics) for line in topics[name].splitlines(keepends=True))
    worded = dict.fromkeys(re.sub(r"(\W)\1{3,}", r"\1", line) for line in lines if re.search(r"[a-z]{2}", line))
    return Examples("Python's reference manual", list(passages(worded)), [], [], [])


def docstrings() -> Examples:
    """Sentences from the standard library. The label is derived by rule: it is the package that they are in."""
    sentences = [_sentences(package) for package in PACKAGES]
    packages_with = Counter(sentence for group in sentences for sentence in group)
    labelled = [(s, label) for label, group in enumerate(sentences) for s in group if packages_with[s] == 1]
    texts, labels = [text for text, _ in labelled], [label for _, label in labelled]
    return Examples("docstrings of Python's standard library", texts, labels, list(PACKAGES), [])


def _sentences(package: str) -> list[str]:
    spec = importlib.util.find_spec(package)
    files = sorted(Path(spec.origin).parent.rglob("*.py")) if spec and spec.origin else []
    if not files:
        raise UsageError(f"this Python has no source for {package}, which the default data is read from. Give --data")
    found: list[str] = []
    for file in files:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, _DOCUMENTED):
                found += re.split(r"(?<=[.?!]) (?=[A-Z])", " ".join((ast.get_docstring(node) or "").split()))
    return list(dict.fromkeys(sentence for sentence in found if len(sentence.split()) >= 5))
