"""AᵀA, beside NumPy's syrk."""

import numpy as np

from benchmarks.linalg.bench import Bench
from flink_gpu.linalg import Matrix


def run(bench: Bench) -> None:
    rows, columns = bench.size(2_000_000, 2_000_000), 512 if bench.on_gpu else 128
    array, table = bench.points(rows, columns)
    matrix = Matrix.from_rows(table)
    found, expected = bench.beside(
        f"Gram, {rows:,} x {columns}",
        lambda: (matrix.T @ matrix).to_numpy(**bench.options),
        {"NumPy": lambda: array.T @ array},
        0.8,
    )
    np.testing.assert_allclose(found, expected, atol=1e-4 * expected.max())
