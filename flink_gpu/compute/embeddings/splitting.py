"""A seeded split of one edge table into training, validation and test edges."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from flink_gpu.compute.embeddings.edges import Vocabulary, name_columns
from flink_gpu.errors import DataError, UsageError


def check_ratios(ratios: Sequence[float]) -> None:
    if len(ratios) != 3 or not all(0 <= ratio < np.inf for ratio in ratios) or not ratios[0]:
        raise UsageError(
            "A split is three ratios, for training, validation and test, such as 0.9,0.05,0.05; "
            f"not {ratios}. The first must be above 0."
        )


def split_edges(
    edges: pa.Table, ratios: Sequence[float], seed: int = 0
) -> tuple[pa.Table, pa.Table, pa.Table]:
    """Split by `ratios`, whatever the rows' order.

    Copies of an edge stay together, and every name keeps an edge in the training part, so each held-out
    edge is new and can be ranked.
    """
    check_ratios(ratios)
    if not edges.num_rows:
        raise DataError("There are no edges to split. Check the file or the query's filter.")
    heads, relations, tails = name_columns(edges)
    entities = Vocabulary.of(heads, tails)
    ids = [entities.encode(heads), Vocabulary.of(relations).encode(relations), entities.encode(tails)]
    distinct_U3, distinct_of_T = np.unique(np.stack(ids, axis=1), axis=0, return_inverse=True)
    order_U = np.random.default_rng(seed).permutation(len(distinct_U3))
    shuffled_U3 = distinct_U3[order_U]
    is_free_U = np.ones(len(order_U), dtype=bool)
    is_free_U[np.unique(shuffled_U3[:, ::2].ravel(), return_index=True)[1] // 2] = False
    is_free_U[np.unique(shuffled_U3[:, 1], return_index=True)[1]] = False
    free = order_U[is_free_U][::-1]

    validation, test = (max(round(len(order_U) * ratio / sum(ratios)), ratio > 0) for ratio in ratios[1:])
    if validation + test > len(free):
        raise DataError(
            f"The split holds out {validation + test:,} edges, but only {len(free):,} can go without leaving "
            "a name untrained. Hold out fewer edges."
        )
    part_U = np.zeros(len(order_U), dtype=np.int8)
    part_U[free[:validation]] = 1
    part_U[free[validation : validation + test]] = 2
    part_T = part_U[distinct_of_T.ravel()]
    return edges.filter(part_T == 0), edges.filter(part_T == 1), edges.filter(part_T == 2)
