"""`VECTOR_SEARCH` over a persisted table. The Java side is `sql/cache/Search.java`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import torch

from flink_gpu.compute.linalg.knn import nearest
from flink_gpu.compute.linalg.stages import take
from flink_gpu.runtime.batches import IrregularVectorError
from flink_gpu.runtime.devices import to_tensor
from flink_gpu.runtime.stored import StoredRows


class VectorSearch:
    """Gives each query a list of its matches, best first: the `returned` columns, then the score."""

    def __init__(self, corpus: StoredRows, vector: str, returned: Sequence[str], metric: str) -> None:
        self._corpus, self._vector, self._returned, self._metric = corpus, vector, returned, metric

    def __call__(self, k: torch.Tensor, queries: torch.Tensor) -> pa.Array:
        # k is a literal, so it is the same in every row.
        most = min(int(k[0]), max(1, self._corpus.rows))
        found = nearest(queries, self._blocks(), most, self._metric)
        scores, positions = (part.cpu().numpy() for part in found)
        filled = positions >= 0
        columns = [take(self._corpus, name, positions[filled]) for name in self._returned]
        columns.append(pa.array(scores[filled]))
        matches = pa.StructArray.from_arrays(columns, [f"f{index}" for index in range(len(columns))])
        return pa.ListArray.from_arrays(np.append(0, filled.sum(axis=1).cumsum()).astype(np.int32), matches)

    def _blocks(self) -> Iterator[torch.Tensor]:
        """The vectors, from the worker's cache. A NULL becomes NaNs, which match nothing."""
        first_row, skipped, width = 0, 0, None
        for batch, _ in self._corpus.batches([self._vector]):
            column = batch.columns[self._vector]
            rows = None if (valid := column.valid()) is None else np.flatnonzero(valid)
            if rows is not None and not len(rows):
                skipped += batch.rows
            else:
                try:
                    present = column if rows is None else column.take(rows)
                    vectors = to_tensor(present.dense(self._corpus.device, width))
                except IrregularVectorError as irregular:
                    row = first_row + (irregular.row if rows is None else rows[irregular.row])
                    raise irregular.explain(self._vector, f"row {row:,} of the searched table") from None
                width = vectors.shape[1]
                if rows is not None or skipped:
                    spread = vectors.new_full((skipped + batch.rows, width), math.nan)
                    spread[skipped:][slice(None) if rows is None else rows] = vectors
                    vectors, skipped = spread, 0
                yield vectors
            first_row += batch.rows
