"""Ten rounds of k-means beside scikit-learn and Spark, from the same centres and from each side's own."""

import numpy as np
from sklearn.cluster import KMeans, kmeans_plusplus

import flink_gpu as gpu
from benchmarks.linalg.bench import Bench

K, ROUNDS = 64, 10


def _start_from_a_sample(array: np.ndarray, k: int, random_state: np.random.RandomState) -> np.ndarray:
    """scikit-learn's own start reads all rows for each centre, which takes longer than the rounds."""
    sample = array[random_state.randint(len(array), size=8192)]
    return kmeans_plusplus(sample, k, random_state=random_state)[0]


def run(bench: Bench) -> None:
    rows, columns = bench.size(500_000, 2_000_000), 512 if bench.on_gpu else 128
    array, table = bench.points(rows, columns)
    what, options = f"k-means, {rows:,} x {columns}, k={K}", {"iterations": ROUNDS, **bench.options}
    theirs = {"n_init": 1, "max_iter": ROUNDS, "tol": 0, "copy_x": False}
    found, model = bench.beside(
        what,
        lambda: gpu.linalg.kmeans(table, K, init=array[:K], **options),
        {"scikit-learn": lambda: KMeans(K, init=array[:K], **theirs).fit(array)},
        1,
    )
    np.testing.assert_allclose(found.inertia, model.inertia_, rtol=1e-2)
    found, model = bench.beside(
        f"{what}, own start",
        lambda: gpu.linalg.kmeans(table, K, **options),
        {"scikit-learn": lambda: KMeans(K, init=_start_from_a_sample, random_state=0, **theirs).fit(array)},
        1,
    )
    bench.report.add("Its inertia", f"{found.inertia:.4g}", f"{model.inertia_:.4g}, scikit-learn")
    if bench.spark.available():
        from pyspark.ml.clustering import KMeans as SparkKMeans

        _, doubles = bench.points(rows, columns, np.float64)
        frame = bench.spark.frame("points", gpu.to_arrow(doubles))
        found, fitted = bench.beside(
            f"{what}, own start, float64",
            lambda: gpu.linalg.kmeans(doubles, K, **options),
            {"Spark MLlib": lambda: SparkKMeans(k=K, maxIter=ROUNDS, tol=0, seed=0).fit(frame)},
            30,
            runs=3,
        )
        cost = fitted.summary.trainingCost
        bench.report.add("Its inertia", f"{found.inertia:.4g}", f"{cost:.4g}, Spark MLlib")
