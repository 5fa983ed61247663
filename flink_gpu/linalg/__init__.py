"""Linear algebra on Flink tables, on a GPU where there is one. docs/linalg.md is the manual."""

from flink_gpu.linalg.clustering import KMeansModel, kmeans
from flink_gpu.linalg.loading import load
from flink_gpu.linalg.matrix import PCA, Matrix
from flink_gpu.linalg.neighbors import knn
from flink_gpu.linalg.vectors import matmul

__all__ = ["PCA", "KMeansModel", "Matrix", "kmeans", "knn", "load", "matmul"]
