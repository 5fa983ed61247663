"""`load`: a stored model of linear algebra."""

from __future__ import annotations

import numpy as np

from flink_gpu.compute.linalg import models
from flink_gpu.linalg.clustering import KMeansModel
from flink_gpu.linalg.matrix import PCA
from flink_gpu.storage.paths import Location, locate


def load(folder: Location) -> KMeansModel | PCA | np.ndarray:
    """The `KMeansModel` or `PCA` in `folder`, or the coefficients that SQL's or Java's `lstsq` left."""
    fitted = models.Fitted.load(locate(folder, "folder"))
    if fitted.kind == models.LEAST_SQUARES:
        coefficients = fitted.values["coefficients"]
        return coefficients[:, 0] if fitted.values["has_one_target"] else coefficients
    return KMeansModel(**fitted.values) if fitted.kind == models.KMEANS else PCA.of(fitted)
