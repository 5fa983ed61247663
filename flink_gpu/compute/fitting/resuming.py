"""Refusing to resume a checkpoint of other data or settings."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Collection, Mapping
from typing import Any

from flink_gpu.compute.fitting.settings import Settings
from flink_gpu.errors import DataError, UsageError


def changed_settings(stored: Mapping[str, Any], given: Settings, free: Collection[str]) -> list[str]:
    """The differences, in words. A setting that is newer than the checkpoint had its default there."""
    changes = []
    for field in dataclasses.fields(given):
        pair = stored.get(field.name, field.default), getattr(given, field.name)
        before, after = json.loads(json.dumps(pair))
        if field.name not in free and before != after:
            changes.append(f"{field.name} was {before!r} and is now {after!r}")
    return changes


def check_resumable(where: object, changes: Collection[str], changed_data: str | None, afresh: str) -> None:
    """`changed_data` names the rows that differ, if any do. `afresh` says how to start a new run."""
    if changed_data:
        raise DataError(
            f"The {changed_data} have changed since {where} was written. Resume on the same, or {afresh}."
        )
    if changes:
        raise UsageError(
            f"Cannot resume {where} with other settings: {', '.join(changes)}. Set them back, or {afresh}."
        )
