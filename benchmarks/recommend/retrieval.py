"""Two towers beside implicit ALS on MovieLens, where every rating counts as a click."""

from __future__ import annotations

import numpy as np
import pandas as pd
import pyarrow as pa
from pyflink.table import Table

import flink_gpu as gpu
from benchmarks.figures import Report, data_folder

ALS_GRID = [
    {"rank": rank, "alpha": alpha, "regularization": 0.01} for rank in (16, 32, 64) for alpha in (1.0, 4.0)
]


def run(report: Report, device: str, quick: bool) -> None:
    t_env, folder = gpu.environment(1), data_folder("ml-latest-small")
    ratings = pd.read_csv(
        folder / "ratings.csv", usecols=["userId", "movieId"], nrows=3000 if quick else None
    )
    is_test = np.random.default_rng(1).random(len(ratings)) < 0.2
    clicks, test = (
        gpu.from_arrow(t_env, pa.Table.from_pandas(ratings[~is_test], preserve_index=False)),
        ratings[is_test],
    )

    def recall(recommended: Table) -> float:
        hits = gpu.to_arrow(recommended).to_pandas().merge(test).groupby("userId").size()
        return (hits / test.groupby("userId").size()).fillna(0).mean()

    towers = gpu.recommend.two_tower(clicks, user="userId", item="movieId", device=device, progress=False)
    users, items = (clicks.select(column).distinct() for column in (clicks.userId, clicks.movieId))
    ours = recall(towers.recommend(users, items, k=10, exclude=clicks, device=device))
    columns = {"user": "userId", "item": "movieId", "rating": None, "implicit": True, "device": device}
    theirs = max(recall(gpu.recommend.als(clicks, **columns, **each).recommend(10)) for each in ALS_GRID)
    baseline = f"{theirs:.4f}, implicit ALS at its best of {len(ALS_GRID)} settings"
    report.add(
        "ml-latest-small, recall@10 of two towers",
        f"{ours:.4f}",
        baseline,
        target="no lower",
        met=ours >= theirs,
    )
