"""The work of the data-plane benchmarks, which is the same for every system."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

DISTINCT_VECTORS = 1000
RUNS = 3


def normalise(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]


def normalise_arrow(vectors: pa.ListArray) -> pa.ListArray:
    """For the systems that hand over Arrow. Neither conversion copies."""
    unit = normalise(vectors.flatten().to_numpy().reshape(len(vectors), -1))
    return pa.ListArray.from_arrays(np.arange(len(unit) + 1, dtype=np.int32) * unit.shape[1], unit.ravel())
