"""Reduce vectors with PCA, cluster them, and find each cluster's most typical rows.

python examples/linear_algebra.py [VECTORS]     # without a file, on generated vectors
"""

import sys

import numpy as np

import flink_gpu as gpu

t_env = gpu.environment(parallelism=2)
if len(sys.argv) > 1:
    table = gpu.persist(gpu.read_vectors(t_env, sys.argv[1]))
else:
    random = np.random.default_rng(0)
    centers = random.standard_normal((5, 64))
    table = gpu.from_numpy(t_env, centers[np.arange(10_000) % 5] + random.standard_normal((10_000, 64)))

matrix = gpu.linalg.Matrix.from_rows(table)
pca = matrix.pca(4)
print(f"Four components explain {pca.explained_variance_ratio.sum():.0%} of the variance. The projection:")
projection = pca.transform(matrix)
print(projection.explain())

reduced = projection.to_table()
model = gpu.linalg.kmeans(reduced, 5)
typical = gpu.to_arrow(
    gpu.linalg.knn(gpu.from_numpy(t_env, model.centers), reduced, k=3, metric="l2")
).to_pylist()
for cluster, size in enumerate(model.sizes):
    rows = [row["neighbor"] for row in typical if row["id"] == cluster]
    print(f"Cluster {cluster} has {size:,} rows, such as {rows}")
