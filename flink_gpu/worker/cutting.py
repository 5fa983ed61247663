"""Cutting the batches that arrive into those that a stage asks for."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from flink_gpu.runtime.batches import ColumnBatch
from flink_gpu.worker.plan import Stage

# Rows with NULL inputs do not fill a batch, and must not pile up behind one that waits.
_MOST_HIDDEN_ROWS = 1 << 18


class Cutter:
    """Holds copies of the rows that do not complete a batch yet. This base holds none."""

    def __init__(self) -> None:
        self._held: list[ColumnBatch] = []

    def add(self, batch: ColumnBatch) -> Iterator[ColumnBatch]:
        yield batch

    def release(self, is_end: bool) -> Iterator[ColumnBatch]:
        """The rows that are held, at a flush or at the end of the input."""
        if self._held:
            held, self._held = self._held, []
            yield ColumnBatch.joined(held)

    def _completed_by(self, rows: ColumnBatch) -> ColumnBatch:
        held, self._held = self._held, []
        return ColumnBatch.joined([*held, rows]) if held else rows

    def _hold(self, rows: ColumnBatch) -> None:
        if rows.rows:
            self._held.append(ColumnBatch.joined([rows]))


class ExactBatches(Cutter):
    """Batches in which the function sees `size` rows."""

    def __init__(self, stage: Stage, size: int) -> None:
        super().__init__()
        self._size, self._hiding = size, () if stage.library == "arrow" else stage.inputs
        self._shown = self._hidden = 0

    def add(self, batch: ColumnBatch) -> Iterator[ColumnBatch]:
        shown = batch.complete_rows(self._hiding)
        shown = np.arange(batch.rows) if shown is None else shown
        start = 0
        for last in shown[self._size - self._shown - 1 :: self._size].tolist():
            yield self._completed_by(batch.slice(start, last + 1))
            start, self._hidden = last + 1, 0
        self._shown = (self._shown + len(shown)) % self._size
        self._hidden += batch.rows - start - int((shown >= start).sum())
        self._hold(batch.slice(start, batch.rows))
        if not self._shown or self._hidden > _MOST_HIDDEN_ROWS:
            yield from self.release(is_end=False)

    def release(self, is_end: bool) -> Iterator[ColumnBatch]:
        self._shown = self._hidden = 0
        return super().release(is_end)
