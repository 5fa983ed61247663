"""Rows of the training table that judge each epoch, and so are not learnt from."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from flink_gpu.compute.recommend.features import Features
from flink_gpu.compute.recommend.targets import ROW_WEIGHT, Share

# Multiples of the golden ratio spread evenly over any stretch of rows, and fall in with no period of theirs.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True, eq=False)
class Holdout:
    """As a transform, it gives those rows no weight. So the table can stay on a GPU as it is."""

    features: Features
    fraction: float

    is_repeatable = takes_first_row = True

    def __call__(self, batch: pa.RecordBatch, first_row: int = 0) -> dict[str, Any]:
        result = self.features(batch)
        is_learnt = ~self._is_held(first_row, batch.num_rows)
        return result | {ROW_WEIGHT: is_learnt * result.get(ROW_WEIGHT, np.float32(1))}

    def rows(self, share: Share, columns: list[str]) -> Iterator[pa.RecordBatch]:
        row = share.start
        for batch in share.arrow(columns):
            yield batch.filter(pa.array(self._is_held(row, batch.num_rows)))
            row += batch.num_rows

    def _is_held(self, first_row: int, count: int) -> np.ndarray:
        return np.arange(first_row, first_row + count, dtype=np.uint64) * _GOLDEN < np.uint64(
            self.fraction * 2**64
        )
