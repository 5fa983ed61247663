"""A seeded split of one edge table into training, validation and test edges.

Each edge has a draw, a hash that its copies and its reverse share. The edge of least draw at each name is an
anchor, and stays in training. Of the others, those with the highest draws are held out.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from flink_gpu.compute.embeddings import keys
from flink_gpu.compute.embeddings.edges import name_columns
from flink_gpu.errors import DataError, UsageError

TRAINING, VALIDATION, TEST = range(3)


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

    Copies of an edge and its reverse stay together, and every name keeps an edge in the training part, so
    each held-out edge is new and can be ranked.
    """
    check_ratios(ratios)
    draws = draw_rows(edges, seed)["draw"].to_numpy()
    distinct = np.unique(draws)[::-1]
    is_anchor = np.isin(distinct, anchor_rows(edges, seed)["draw"].to_numpy())
    ranked = pa.table({"draw": distinct, "is_anchor": is_anchor})
    held = held_rows(ranked, *least_draws([ranked], len(distinct), ratios))
    places = keys.find(held["held"].to_numpy()[::-1], draws)
    parts = np.append(held["part"].to_numpy()[::-1], TRAINING)[places]
    return edges.filter(parts == TRAINING), edges.filter(parts == VALIDATION), edges.filter(parts == TEST)


def draws_of(heads: np.ndarray, relations: np.ndarray, tails: np.ndarray, *, seed: int) -> np.ndarray:
    return keys.combine(np.minimum(heads, tails), relations, np.maximum(heads, tails), seed=seed)


def draw_rows(edges: pa.Table, seed: int) -> pa.Table:
    return pa.table({"draw": draws_of(*map(keys.name_keys, name_columns(edges)), seed=seed)})


def anchor_rows(edges: pa.Table, seed: int) -> pa.Table:
    """The least draw of each name among these edges. A relation's key is inverted."""
    heads, relations, tails = map(keys.name_keys, name_columns(edges))
    draws = np.tile(draws_of(heads, relations, tails, seed=seed), 3)
    rows = pa.table({"key": np.concatenate([heads, ~relations, tails]), "draw": draws})
    least = rows.group_by("key", use_threads=False).aggregate([("draw", "min")])
    return pa.table({"key": least["key"], "draw": least["draw_min"]})


def least_draws(
    ranked: Iterable[pa.Table | pa.RecordBatch], distinct: int, ratios: Sequence[float]
) -> tuple[int, int]:
    """The least draw of a validation edge, and of any held-out edge.

    `ranked` has the `distinct` draws in descending order, as `draw` and `is_anchor`.
    """
    if not distinct:
        raise DataError("There are no edges to split. Check the file or the query's filter.")
    validation, test = (max(round(distinct * ratio / sum(ratios)), ratio > 0) for ratio in ratios[1:])
    least, seen = {0: 2**63 - 1}, 0
    for rows in ranked:
        free = np.asarray(rows["draw"])[np.asarray(rows["is_anchor"]) == 0]
        for count in (validation, validation + test):
            if seen < count <= seen + len(free):
                least[count] = int(free[count - seen - 1])
        seen += len(free)
        if seen >= validation + test:
            return least[validation], least[validation + test]
    raise DataError(
        f"The split holds out {validation + test:,} edges, but only {seen:,} can go without leaving "
        "a name untrained. Hold out fewer edges."
    )


def held_rows(ranked: pa.Table, least_validation: int, least_held: int) -> pa.Table:
    """The draws that are `held` out, each with its `part`."""
    draws = ranked["draw"].to_numpy()
    held = draws[(draws >= least_held) & (ranked["is_anchor"].to_numpy() == 0)]
    return pa.table({"held": held, "part": np.where(held >= least_validation, VALIDATION, TEST)})


def part_rows(edges: pa.Table, part: int) -> pa.Table:
    """The edges whose last column, which is NULL for training, says `part`."""
    last = edges.num_columns - 1
    return edges.remove_column(last).filter(edges.column(last).fill_null(TRAINING).to_numpy() == part)
