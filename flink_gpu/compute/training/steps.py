"""What a loop asks of its input, and what it gets in each step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flink_gpu.checks import check_count
from flink_gpu.compute.training.batching import RowRun, Transform
from flink_gpu.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    size: int
    shuffle_buffer: int
    columns: tuple[str, ...] | None
    ragged: tuple[str, ...]
    drop_last: bool
    prefetch: int
    synchronized: bool
    transform: Transform | None = None

    def __post_init__(self) -> None:
        for name, least in (("size", 1), ("shuffle_buffer", 0), ("prefetch", 1)):
            check_count(getattr(self, name), f"The {name} of ctx.batches", least)
        if self.columns == ():
            raise UsageError("ctx.batches needs at least one name in columns. Omit it to get every column.")
        if self.transform is not None and (not callable(self.transform) or self.columns or self.ragged):
            raise UsageError(
                "transform must be a function of an Arrow batch. It chooses what a batch holds, so leave out "
                "columns and ragged."
            )

    @property
    def capacity(self) -> int:
        # One row more than a batch shows that the batch is not the last.
        return self.size * self.prefetch + 1


class StepRows(NamedTuple):
    """This rank's rows, and the number that each rank has in the same step."""

    rows: RowRun
    sizes: Sequence[int]
