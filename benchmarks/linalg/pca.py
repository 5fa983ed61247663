"""Ten principal components, beside scikit-learn and Spark."""

import numpy as np
from sklearn.decomposition import PCA

import flink_gpu as gpu
from benchmarks.linalg.bench import Bench
from flink_gpu.linalg import Matrix

K = 10


def run(bench: Bench) -> None:
    rows, columns = bench.size(500_000, 2_000_000), 512 if bench.on_gpu else 128
    array, table = bench.points(rows, columns)
    what, matrix = f"PCA, {rows:,} x {columns}", Matrix.from_rows(table)
    seconds, found = bench.ours(lambda: matrix.pca(K, **bench.options), repeats=5)
    baseline, expected = bench.best(lambda: PCA(K, svd_solver="covariance_eigh").fit(array))
    np.testing.assert_allclose(found.explained_variance, expected.explained_variance_, rtol=1e-3)
    bench.beside_libraries(what, seconds, {"scikit-learn": baseline}, gpu_target=False)
    if bench.spark.available():
        from pyspark.ml.feature import PCA as SparkPCA

        frame = bench.spark.frame("points", gpu.to_arrow(table))
        baseline, model = bench.best(lambda: SparkPCA(k=K, inputCol="features").fit(frame), repeats=2)
        np.testing.assert_allclose(found.explained_variance_ratio, model.explainedVariance, rtol=1e-3)
        bench.report.seconds(what, seconds, "Spark MLlib", baseline, 10)
