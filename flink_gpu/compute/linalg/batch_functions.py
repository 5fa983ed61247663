"""The lazy, per-batch operations. Each takes a batch's vectors as a tensor on the session's device.

The client names them in its plans, and needs no torch for that. So each imports what it computes with.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from flink_gpu.errors import DataError

if TYPE_CHECKING:
    import torch

    from flink_gpu.storage.predicates import Tree
    from flink_gpu.storage.table_rows import StoredRows


def project(vectors: torch.Tensor, *, weights: torch.Tensor, column: str) -> torch.Tensor:
    """Return `vectors @ weights`, in the weights' type."""
    from flink_gpu.kernels.matmul import matmul

    if vectors.shape[1] != len(weights):
        raise DataError(
            f"Column {column!r} holds vectors of {vectors.shape[1]} values, but the weights have "
            f"{len(weights)} rows.\n"
            "Pass weights of shape (length of a vector, length of a result)."
        )
    product = matmul(vectors.to(weights.dtype), weights.reshape(len(weights), -1))
    return product if weights.dim() == 2 else product[:, 0]


def assign(vectors: torch.Tensor, *, centers: torch.Tensor, column: str) -> pa.Array:
    """Return the number of each vector's nearest centre, or NULL where it holds NaN or infinity."""
    from flink_gpu.compute.linalg.corpus import floats
    from flink_gpu.kernels.kmeans import Assigner

    if vectors.shape[1] != centers.shape[1]:
        raise DataError(
            f"Column {column!r} holds vectors of {vectors.shape[1]} values, but the centres have "
            f"{centers.shape[1]}."
        )
    vectors = floats(vectors)
    labels = Assigner(centers, vectors.dtype).labels(vectors).int()
    return pa.array(labels.cpu().numpy(), mask=~vectors.isfinite().all(dim=1).cpu().numpy())


def neighbors(
    queries: torch.Tensor,
    *wanted: pa.Array,
    corpus: StoredRows,
    vector: str,
    id: str,
    k: int,
    metric: str,
    match: Sequence[str] = (),
    where: Tree | None = None,
    columns: Sequence[str] = (),
) -> tuple[np.ndarray | pa.Array, ...]:
    """Return, for each neighbour, its query's row in the batch, its id, score, rank from 1, and `columns`.

    `wanted` are the values that a query's neighbours have in the columns `match`. A query that has no
    neighbour gets one row of NULLs.
    """
    from flink_gpu.compute.linalg.filtered import search_stored
    from flink_gpu.compute.linalg.stored_corpus import StoredCorpus

    stored = StoredCorpus(corpus, vector, metric, where)
    scores, positions = search_stored(queries, stored, k, dict(zip(match, wanted, strict=True)))
    parents, places = np.nonzero((positions >= 0) | (np.arange(positions.shape[1]) == 0))
    positions = positions[parents, places]
    missing = positions < 0
    ranks = pa.array((places + 1).astype(np.int32), mask=missing)
    ids, *payload = (stored.take(name, positions) for name in (id, *columns))
    return parents, ids, pa.array(scores[parents, places], mask=missing), ranks, *payload
