"""The gang of ALS, from arguments that are checked here for Python, SQL and Java alike."""

from __future__ import annotations

from flink_gpu import checks
from flink_gpu.compute.linalg.task import Task
from flink_gpu.errors import UsageError
from flink_gpu.runtime.types import Schema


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
    arguments = {
        "user": user,
        "item": item,
        "rating": rating,
        "rank": checks.check_count(rank, "rank"),
        "implicit": bool(implicit),
        "iterations": checks.check_count(iterations, "iterations"),
        "regularization": checks.check_number(regularization, "regularization"),
        "alpha": 1.0 if alpha is None else checks.check_number(alpha, "alpha"),
        "seed": checks.check_seed(seed),
    }
    return Task("recommend.als_jobs:fit", arguments, {"input": [user, item, rating]})
