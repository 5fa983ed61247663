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
    what = f"PCA, {rows:,} x {columns}"
    found, expected = bench.beside(
        what,
        lambda: Matrix.from_rows(table).pca(K, **bench.options),
        {"scikit-learn": lambda: PCA(K, svd_solver="covariance_eigh").fit(array)},
        1,
        on_gpu=None,
        runs=15,
    )
    np.testing.assert_allclose(found.explained_variance, expected.explained_variance_, rtol=1e-3)
    if bench.spark.available():
        from pyspark.ml.feature import PCA as SparkPCA

        _, doubles = bench.points(rows, columns, np.float64)
        frame = bench.spark.frame("points", gpu.to_arrow(doubles))
        found, model = bench.beside(
            f"{what}, float64",
            lambda: Matrix.from_rows(doubles).pca(K, **bench.options),
            {"Spark MLlib": lambda: SparkPCA(k=K, inputCol="features").fit(frame)},
            20,
        )
        np.testing.assert_allclose(found.explained_variance_ratio, model.explainedVariance, rtol=1e-3)
