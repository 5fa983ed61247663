"""AᵀA, beside NumPy's syrk on the CPU and bare cuBLAS on a GPU."""

import numpy as np

from benchmarks.linalg.bench import Bench
from benchmarks.linalg.resident import time_resident
from flink_gpu.compute.linalg.products import gram
from flink_gpu.linalg import Matrix


def run(bench: Bench) -> None:
    rows, columns = bench.size(2_000_000, 2_000_000), 512 if bench.on_gpu else 128
    array, table = bench.points(rows, columns)
    what = f"Gram, {rows:,} x {columns}"
    if bench.on_gpu:
        seconds, bare = time_resident(bench, table, lambda rows: gram(rows), lambda whole: whole.T @ whole)
        bench.report.seconds(f"{what}, resident", seconds, "cuBLAS", bare, 0.8)
        return
    matrix = Matrix.from_rows(table)
    seconds, found = bench.ours(lambda: (matrix.T @ matrix).to_numpy(**bench.options), repeats=5)
    baseline, expected = bench.best(lambda: array.T @ array)
    np.testing.assert_allclose(found, expected, atol=1e-4 * expected.max())
    bench.beside_libraries(what, seconds, {"NumPy": baseline})
