"""Reads the options that are amounts. It imports no torch, so a command can check them before its script starts."""

import math
import os
import re
from decimal import Decimal
from numbers import Real


def bytes_in(amount: object) -> int:
    number = amount
    if isinstance(amount, str) and (
        parts := re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(i?))?b?", amount.strip().lower())
    ):
        number = Decimal(parts[1]) * (1024 if parts[3] else 1000) ** " kmgt".index(parts[2] or " ")
    if isinstance(number, bool) or not isinstance(number, Real | Decimal) or not 1 <= float(number) < math.inf:
        raise ValueError(f'memory_budget must be a positive number of bytes, or text such as "2GB", not {amount!r}')
    return int(float(number))


def check_interval(check: int | None) -> int | None:
    """The `check` of `lockstep.compile`, which `LOCKSTEP_CHECK` gives a default."""
    if check is None and (text := os.environ.get("LOCKSTEP_CHECK", "").strip()):
        if not text.isdecimal():
            raise ValueError(f"LOCKSTEP_CHECK must be a number of calls, or 0 for no checks, not {text!r}")
        return int(text)
    if check is not None and not (isinstance(check, int) and check >= 0):
        raise ValueError(f"check must be a number of calls, or 0 for no checks, not {check!r}")
    return check
