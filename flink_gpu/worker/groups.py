"""A `groups` stage: batches of whole groups, one call for each group, and what a call may return."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from flink_gpu.errors import SetupError
from flink_gpu.runtime.batches import ColumnBatch
from flink_gpu.runtime.devices import CPU
from flink_gpu.runtime.types import SqlType
from flink_gpu.worker.bad_rows import ROW_ERRORS, add_line, describe
from flink_gpu.worker.cutting import Cutter
from flink_gpu.worker.plan import POSITION


class WholeGroups(Cutter):
    """Batches that end where a group does."""

    def __init__(self) -> None:
        super().__init__()
        self._last_position = 0

    def add(self, batch: ColumnBatch) -> Iterator[ColumnBatch]:
        positions = batch.columns[POSITION].dense(CPU)
        if ((np.diff(positions, prepend=self._last_position) != 1) & (positions != 1)).any():
            raise SetupError(
                "Flink dealt the rows of a group to several subtasks after sorting them. Leave "
                "pipeline.operator-chaining.enabled on for map_groups."
            )
        self._last_position = int(positions[-1])
        starts = np.flatnonzero(positions == 1)
        last_start = int(starts[-1]) if len(starts) else 0
        if last_start or (len(starts) and self._held):
            yield self._completed_by(batch.slice(0, last_start))
        self._hold(batch.slice(last_start, batch.rows))

    def release(self, is_end: bool) -> Iterator[ColumnBatch]:
        return super().release(is_end) if is_end else iter(())


def call_on_each(
    call: Callable[[list[Any]], ColumnBatch],
    arguments: Sequence[Any],
    batch: ColumnBatch,
    shown: np.ndarray | None,
    keys: Sequence[str],
) -> ColumnBatch:
    """Each group's outputs beside its keys. `arguments` hold the rows at `shown`, or all of the batch's."""
    starts = np.flatnonzero(batch.columns[POSITION].dense(CPU) == 1)
    bounds = np.append(starts, batch.rows)
    bounds = bounds if shown is None else np.searchsorted(shown, bounds)
    results, sizes = [], np.zeros(len(starts), np.int64)
    for group, (start, stop) in enumerate(pairwise(bounds.tolist())):
        if start < stop:
            try:
                results.append(call([_rows_between(argument, start, stop) for argument in arguments]))
            except ROW_ERRORS as failure:
                add_line(failure, f"The group is that of {describe(batch, starts[group], keys)}.")
                raise
            sizes[group] = results[-1].rows
    outputs, parents = ColumnBatch.joined(results), np.repeat(starts, sizes)
    return ColumnBatch(
        {name: batch.columns[name].take(parents) for name in keys} | outputs.columns, outputs.rows
    )


def as_rows(value: Any, type_: SqlType) -> Any:
    """A single value, such as a group's sum or mean vector, is one row."""
    depth, leaf = 0, type_
    while pa.types.is_list(leaf.arrow):
        depth, leaf = depth + 1, leaf.children[0]
    if hasattr(value, "ndim") and not hasattr(value, "iloc") and not isinstance(value, (str, bytes)):
        holds_rows = value.ndim != depth or (depth and getattr(value.dtype, "kind", "") == "O")
        return value if holds_rows else value[None]
    inner = value
    for _ in range(depth):
        if not isinstance(inner, (list, tuple)) or not inner:
            return value
        inner = inner[0]
    if isinstance(inner, Mapping):  # A dict of lists is a table of a row's fields.
        is_single = not pa.types.is_struct(leaf.arrow) or not any(map(_is_sequence, inner.values()))
    else:
        is_single = not _is_sequence(inner) and (inner is not None or not depth)
    return [value] if is_single else value


def _is_sequence(value: Any) -> bool:
    is_one_value = isinstance(value, (str, bytes, pa.Scalar)) or getattr(value, "ndim", 1) == 0
    return hasattr(value, "__len__") and not is_one_value


def _rows_between(argument: Any, start: int, stop: int) -> Any:
    """Part of an argument, as if the batch held nothing else."""
    if hasattr(argument, "iloc"):
        return argument.iloc[start:stop].reset_index(drop=True)
    return argument[start:stop]
