"""What the client shares with the workers' algorithms. It imports no torch, so the client need not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from flink_gpu.errors import UsageError

if TYPE_CHECKING:
    import pyarrow as pa
    import torch

    from flink_gpu.distributed.collectives import Group
    from flink_gpu.runtime.types import SqlType
    from flink_gpu.storage.table_rows import StoredRows

METRICS = ("cosine", "dot", "l2")


class Gang(Protocol):
    """The part of a gang's rank that the algorithms use."""

    group: Group
    device: torch.device
    inputs: dict[str, StoredRows]
    may_fall_back: bool

    def note_fallback(self, reason: str) -> None: ...

    def write(self, name: str, rows: pa.Table) -> None: ...


@dataclass(frozen=True)
class Task:
    """A gang's body: `flink_gpu.compute.<function>`, as `module:name`, and its keyword arguments."""

    function: str
    arguments: Mapping[str, Any]
    columns: Mapping[str, Sequence[str | None]] = field(default_factory=dict)
    """What it reads of each input, where that may be less than all."""

    def __call__(self, gang: Gang) -> Any:
        return resolve_name(f"flink_gpu.compute.{self.function}")(gang, **self.arguments)


def check_metric(metric: str) -> str:
    if metric not in METRICS:
        raise UsageError(f"Unknown metric {metric!r}. Choose one of {', '.join(METRICS)}.")
    return metric


def float_type(column: SqlType) -> str:
    """The type that a column's numbers are computed in: float32 for FLOAT, and float64 for all others."""
    return "float32" if column.dtype == np.float32 else "float64"
