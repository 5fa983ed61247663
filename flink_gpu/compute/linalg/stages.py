"""The lazy, per-batch operations. Each takes a batch's vectors as a tensor on the session's device."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import torch

from flink_gpu.compute.linalg.kmeans import Assigner
from flink_gpu.compute.linalg.knn import nearest
from flink_gpu.errors import DataError
from flink_gpu.kernels.matmul import matmul
from flink_gpu.runtime.stored import StoredRows


def project(vectors: torch.Tensor, *, weights: torch.Tensor, column: str) -> torch.Tensor:
    """Return `vectors @ weights`, in the weights' type."""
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
    if vectors.shape[1] != centers.shape[1]:
        raise DataError(
            f"Column {column!r} holds vectors of {vectors.shape[1]} values, but the centres have "
            f"{centers.shape[1]}."
        )
    vectors = _floats(vectors)
    labels = Assigner(centers, vectors.dtype).labels(vectors).int()
    return pa.array(labels.cpu().numpy(), mask=~vectors.isfinite().all(dim=1).cpu().numpy())


def neighbors(
    queries: torch.Tensor, *, corpus: StoredRows, vector: str, id: str, k: int, metric: str
) -> tuple[np.ndarray, pa.Array, pa.Array, pa.Array]:
    """Return, for each neighbour found, its query's row in the batch, its id, its score and its rank from 1.

    A query that has no neighbour gets one row of NULLs.
    """
    blocks = (_floats(block) for (block,) in corpus.tensors([vector]))
    found = nearest(_floats(queries), blocks, min(k, max(1, corpus.rows)), metric)
    scores, positions = (part.cpu().numpy() for part in found)
    parents, places = np.nonzero((positions >= 0) | (np.arange(positions.shape[1]) == 0))
    positions = positions[parents, places]
    missing = positions < 0
    ranks = pa.array((places + 1).astype(np.int32), mask=missing)
    return parents, take(corpus, id, positions), pa.array(scores[parents, places], mask=missing), ranks


def take(table: StoredRows, column: str, positions: np.ndarray) -> pa.Array:
    """The column's values at `positions`, NULL for -1. It reads the blocks that it needs, in turn."""
    wanted, places = np.unique(positions, return_inverse=True)
    parts = [pa.nulls(int((wanted < 0).sum()), table.schema[column].arrow)]
    start = 0
    for batch, _ in table.batches([column]):
        first, last = np.searchsorted(wanted, [start, start + batch.rows])
        if last > first:
            parts.append(batch.columns[column].arrow().take(wanted[first:last] - start))
        start += batch.rows
    return pa.concat_arrays(parts).take(places)


def _floats(vectors: torch.Tensor) -> torch.Tensor:
    return vectors if vectors.is_floating_point() else vectors.double()
