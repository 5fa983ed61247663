"""`linalg.matmul` from a persisted table to a new one, beside NumPy's product of the whole matrix."""

import numpy as np

import flink_gpu as gpu
from benchmarks.linalg.bench import Bench


def run(bench: Bench) -> None:
    rows, columns = bench.size(500_000, 2_000_000), 512 if bench.on_gpu else 128
    array, table = bench.points(rows, columns)
    weights = np.random.default_rng(1).standard_normal((columns, columns), np.float32)
    found, expected = bench.beside(
        f"matmul and persist, {rows:,} x {columns}",
        lambda: gpu.persist(
            gpu.linalg.matmul(table, "vector", weights, output="vector", device=bench.device)
        ),
        {"NumPy, in memory": lambda: array @ weights},
        None,
        on_gpu=None,
    )
    np.testing.assert_allclose(gpu.to_numpy(found), expected, atol=1e-4 * expected.max())
