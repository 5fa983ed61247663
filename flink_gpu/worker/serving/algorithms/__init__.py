"""The algorithms that SQL and Java call by name. `make declarations` makes them known to the jar."""

from flink_gpu.worker.serving.algorithms import embeddings, graph, linalg, recommend
from flink_gpu.worker.serving.algorithms.declaring import ALGORITHMS

__all__ = ["ALGORITHMS", "embeddings", "graph", "linalg", "recommend"]
