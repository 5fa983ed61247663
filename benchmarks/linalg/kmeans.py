"""Ten rounds of k-means: from the same centres as scikit-learn, and each from its own start beside Spark."""

import numpy as np
from sklearn.cluster import KMeans

import flink_gpu as gpu
from benchmarks.linalg.bench import Bench

K, ROUNDS = 64, 10


def run(bench: Bench) -> None:
    rows, columns = bench.size(500_000, 2_000_000), 512 if bench.on_gpu else 128
    array, table = bench.points(rows, columns)
    what, options = f"k-means, {rows:,} x {columns}, k={K}", {"iterations": ROUNDS, **bench.options}
    seconds, found = bench.ours(lambda: gpu.linalg.kmeans(table, K, init=array[:K], **options))
    model = KMeans(K, init=array[:K], n_init=1, max_iter=ROUNDS, tol=0, copy_x=False)
    baseline, _ = bench.best(lambda: model.fit(array), repeats=2)
    np.testing.assert_allclose(found.inertia, model.inertia_, rtol=1e-2)
    bench.beside_libraries(what, seconds, {"scikit-learn": baseline})
    if bench.spark.available():
        from pyspark.ml.clustering import KMeans as SparkKMeans

        seconds, found = bench.ours(lambda: gpu.linalg.kmeans(table, K, **options), repeats=2)
        frame = bench.spark.frame("points", gpu.to_arrow(table))
        estimator = SparkKMeans(k=K, maxIter=ROUNDS, tol=0, seed=0)
        estimator.fit(frame.limit(2000))  # Warms the JVM up.
        baseline, fitted = bench.best(lambda: estimator.fit(frame), repeats=1)
        bench.report.seconds(f"{what}, own start", seconds, "Spark MLlib", baseline, 10)
        bench.report.add(
            "Its inertia", f"{found.inertia:.4g}", f"{fitted.summary.trainingCost:.4g}, Spark MLlib"
        )
