"""Checks of single settings, whether a caller passed them or a stored model holds them."""

from __future__ import annotations

import numbers
from collections.abc import Collection
from typing import Any

from flink_gpu.errors import UsageError

MOST_ROWS = 2**31 - 3
MOST_WIDTH = 1 << 16


def whole(value: Any, name: str, least: int = 1, most: int = MOST_ROWS) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise UsageError(f"{name} must be a whole number from {least:,} to {most:,}, not {value!r}.")
    return int(value)


def real(value: Any, name: str, *, positive: bool = False, below: float = 1e9) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 <= value < below or (positive and value == 0):
        least = "above 0" if positive else "of at least 0"
        raise UsageError(f"{name} must be a number {least} and below {below:g}, not {value!r}.")
    return float(value)


def choice(value: Any, name: str, choices: Collection[str]) -> str:
    chosen = value.lower().replace("-", "_") if isinstance(value, str) else None
    if chosen is None or chosen not in choices:
        raise UsageError(f"Unknown {name} {value!r}. Choose one of: {', '.join(choices)}.")
    return chosen


def text(value: Any, name: str) -> str:
    if not isinstance(value, str) or not value:
        raise UsageError(f"{name} must be a string that is not empty, not {value!r}.")
    return value
