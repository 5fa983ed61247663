"""Numbers of bytes, from and to text."""

from __future__ import annotations

import numbers
import re

from flink_gpu.errors import UsageError

_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB")


def parse_size(value: object, name: str) -> int:
    """Bytes, from a number or from text such as "1.5 gb". As in Flink's options, a kilobyte is 1,024."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        size = int(value)
    else:
        match = re.fullmatch(
            r"(\d{1,18}(?:\.\d+)?)\s*(?:([kmgt])(?:i?b)?|b|bytes)?", str(value).strip().lower()
        )
        size = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else 0
    if size < 1:
        raise UsageError(f"{name} must be a size such as '512 mb' or '4 gb', not {value!r}.")
    return size


def describe_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{size / 1024**power:,.{min(power, 1)}f} {_UNITS[power]}"
