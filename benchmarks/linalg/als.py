"""Ten rounds of explicit ALS at rank 32 on generated ratings, beside Spark, with both held-out errors."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

import flink_gpu as gpu
from benchmarks.linalg.bench import Bench

RANK, ROUNDS, REGULARIZATION = 32, 10, 0.05


def _ratings(count: int) -> pa.Table:
    """Tastes of rank 8 under noise. A few items get most of the ratings."""
    random = np.random.default_rng(0)
    users, items = (random.standard_normal((size, 8)) / 8**0.25 for size in (count // 100, count // 400))
    user = random.integers(len(users), size=count, dtype=np.int32)
    item = (len(items) * random.random(count) ** 2).astype(np.int32)
    rating = 3 + (users[user] * items[item]).sum(axis=1) + random.normal(0, 0.7, count)
    return pa.table({"user": user, "item": item, "rating": rating.astype(np.float32)})


def run(bench: Bench) -> None:
    count = bench.size(2_000_000, 50_000_000)
    ratings = _ratings(count + count // 20)
    train, test = ratings[:count], ratings[count:]
    table, what = gpu.from_arrow(bench.t_env, train), f"ALS, {count:,} ratings, rank {RANK}"
    options = {"iterations": ROUNDS, "regularization": REGULARIZATION, **bench.options}
    ours = partial(gpu.recommend.als, table, RANK, **options)

    def error(model: Any) -> float:
        scores = gpu.to_numpy(model.predict(gpu.from_arrow(bench.t_env, test)), "score")
        return np.sqrt(np.mean((scores - test["rating"].to_numpy()) ** 2))

    if not bench.spark.available():
        [(seconds, model)] = bench.medians(ours, runs=3)
        bench.report.add(what, f"{seconds:.3g} s, held-out RMSE {error(model):.4f}")
        return
    from pyspark.ml.evaluation import RegressionEvaluator
    from pyspark.ml.recommendation import ALS

    frame, held_out = bench.spark.frame("ratings", train), bench.spark.frame("held-out", test)
    # On one machine, more blocks than cores only add shuffling.
    blocks = {"numUserBlocks": bench.spark.cores, "numItemBlocks": bench.spark.cores}
    estimator = ALS(
        rank=RANK, maxIter=ROUNDS, regParam=REGULARIZATION, seed=0, coldStartStrategy="drop", **blocks
    )
    model, fitted = bench.beside(what, ours, {"Spark MLlib": lambda: estimator.fit(frame)}, 3, runs=3)
    theirs = RegressionEvaluator(labelCol="rating").evaluate(fitted.transform(held_out))
    bench.report.add("Its held-out RMSE", f"{error(model):.4f}", f"{theirs:.4f}, Spark MLlib")
