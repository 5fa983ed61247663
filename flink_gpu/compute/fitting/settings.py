"""What the trainers' configurations share."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Iterable

from flink_gpu.errors import UsageError


def refuse_unknown(given: Iterable[str], *configs: type) -> None:
    """Refuse a name that is a field of none of these dataclasses."""
    names = [field.name for config in configs for field in dataclasses.fields(config)]
    for name in given:
        if name not in names:
            close = difflib.get_close_matches(name, names, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The settings are: {', '.join(names)}."
            raise UsageError(f"Unknown setting {name!r}. {hint}")
