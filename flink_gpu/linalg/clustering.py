"""k-means on a column of vectors."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from pyflink.table import Table

from flink_gpu.compute.linalg import batch_functions, models, tasks
from flink_gpu.operators import algorithms
from flink_gpu.operators.flow import Placement, add_stage, schema_of_table
from flink_gpu.runtime.blobs import pack
from flink_gpu.runtime.types import parse_type
from flink_gpu.storage.paths import Location, locate
from flink_gpu.worker.plan import Stage


@dataclass(frozen=True, eq=False)
class KMeansModel:
    centers: np.ndarray
    """One row for each cluster."""
    sizes: np.ndarray
    """How many of the training rows are nearest to each centre."""
    inertia: float
    """The sum of the squared distances from each training row to its centre."""
    iterations: int
    vector: str
    """The column that was clustered."""

    def save(self, folder: Location) -> None:
        """Write the model for `load` and `ML_PREDICT`, replacing one that is there in one step."""
        models.Fitted(models.KMEANS, vars(self)).save(locate(folder, "folder"))

    def predict(
        self, table: Table, *, vector: str | None = None, output: str = "cluster", device: str | None = None
    ) -> Table:
        """The table's columns, plus the number of each row's nearest centre. Lazy, and fit for streams."""
        vector = vector or self.vector
        algorithms.column_type(table, vector, "arrays of numbers", "vector")
        stage = Stage(
            name="kmeans",
            inputs=[vector],
            outputs={output: parse_type("INT")},
            library="torch",
            function=batch_functions.assign,
            pickled=pack((None, {"centers": self.centers})),
            constants={"column": vector},
            trusted=True,
        )
        return add_stage(table, stage, Placement(device, stay_on_cpu=algorithms.too_small_for_a_gpu([table])))


def kmeans(
    table: Table,
    k: int,
    *,
    vector: str = "vector",
    init: ArrayLike | None = None,
    iterations: int | None = None,
    max_iterations: int | None = None,
    tolerance: float | None = None,
    seed: int = 0,
    workers: int | None = None,
    device: str | None = None,
) -> KMeansModel:
    """Cluster the vectors with Lloyd's algorithm, now. The counterpart is scikit-learn's `KMeans`.

    Args:
        k: The number of clusters.
        vector: The column of vectors.
        seed: Seeds the choice of the first centres.
        init: The `k` centres to start from. Unset, greedy k-means++ chooses them from a sample.
        iterations: Run this many rounds, or fewer if nothing moves, and do not ask for convergence.
        max_iterations: Raise `NumericalError` if this many rounds do not converge. Unset, 300.
        tolerance: Converged is when the centres' squared movement is at most this times the mean variance
            of a column. Unset, 1e-4.
    """
    stopping = {"iterations": iterations, "max_iterations": max_iterations, "tolerance": tolerance}
    task = tasks.kmeans(schema_of_table(table), k=k, vector=vector, init=init, seed=seed, **stopping)
    _, found = algorithms.run("kmeans", task, {"input": table}, workers=workers, device=device).values[0]
    return KMeansModel(**found, vector=vector)
