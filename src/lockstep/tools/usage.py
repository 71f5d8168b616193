"""Mistakes in a command's input, which the command line reports in one line with no traceback."""

from __future__ import annotations

import importlib.util
from pathlib import Path

_MODULE_OF_EXTRA = {"transformers": "transformers", "timm": "timm", "plots": "matplotlib"}


class UsageError(Exception):
    """The message names the cause and, where there is one, the remedy."""

    @staticmethod
    def at(path: Path, line: int, cause: str) -> UsageError:
        return UsageError(f"{path}, line {line}: {cause}")


def require(*extras: str) -> None:
    """Stop before any work is done if one of the package's extras is not installed."""
    missing = [extra for extra in extras if importlib.util.find_spec(_MODULE_OF_EXTRA[extra]) is None]
    if missing:
        modules = " and ".join(_MODULE_OF_EXTRA[extra] for extra in missing)
        raise UsageError(
            f"this command needs {modules}. Install torch-lockstep[{','.join(missing)}]: "
            f'in a checkout, pip install ".[{",".join(missing)}]"'
        )
