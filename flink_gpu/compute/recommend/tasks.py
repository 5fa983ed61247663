"""The gang of ALS, from arguments that are checked here for Python, SQL and Java alike."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

from flink_gpu import checks
from flink_gpu.distributed.gang import Gang, Task
from flink_gpu.errors import UsageError
from flink_gpu.runtime.types import Schema
from flink_gpu.storage.table_rows import StoredRows


def als(
    ratings: Schema,
    *,
    rank: int,
    user: str,
    item: str,
    rating: str | None,
    implicit: bool,
    iterations: int,
    regularization: float,
    alpha: float | None,
    seed: int,
) -> Task:
    checks.holds_strings(ratings, user, "user")
    checks.holds_strings(ratings, item, "item")
    if user == item or {user, item} & {"score", "item_rank"}:
        raise UsageError(
            "user and item must be two different columns, and named neither score nor item_rank."
        )
    if rating is not None:
        checks.column_type(ratings, rating, "numbers", "rating")
    if not implicit and (rating is None or alpha is not None):
        raise UsageError(
            f"{'rating=None' if rating is None else 'alpha'} is for implicit feedback. Pass implicit=True."
        )
    settings: dict[str, Any] = {
        "rank": checks.check_count(rank, "rank"),
        "implicit": bool(implicit),
        "iterations": checks.check_count(iterations, "iterations"),
        "regularization": checks.check_number(regularization, "regularization"),
        "alpha": 1.0 if alpha is None else checks.check_number(alpha, "alpha"),
        "seed": checks.check_seed(seed),
    }

    def body(gang: Gang) -> float:
        from flink_gpu.compute.recommend import als_jobs

        return als_jobs.fit(gang, user, item, rating, **settings)

    return Task(body, {"input": [user, item, rating]})


def best_items(user: str, item: str, mean: float, k: int, wanted: list[Any] | None) -> Task:
    def body(gang: Gang) -> None:
        from flink_gpu.compute.recommend import als_jobs

        als_jobs.recommend(gang, user, item, mean, k, wanted)

    return Task(body)


class PairStage:
    """The stage of `ALSModel.predict`, which the client can name without importing torch."""

    def __init__(self, users: StoredRows, items: StoredRows, mean: float, device: Any) -> None:
        from flink_gpu.compute.recommend.als_jobs import PairScorer

        self._scorer = PairScorer(users, items, mean, device)

    def __call__(self, user_ids: pa.Array, item_ids: pa.Array) -> pa.Array:
        return self._scorer(user_ids, item_ids)
