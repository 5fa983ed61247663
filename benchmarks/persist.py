"""Passes over a persisted table, fused stages, Parquet into a GPU operator, and `to_numpy`."""

from __future__ import annotations

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from pyflink.table import Table

import flink_gpu as gpu
from benchmarks.figures import Report, parser
from benchmarks.plane_support import VECTOR, rows_per_second, seconds
from flink_gpu.operators.bridge import Bridge


def seconds_inside(table: Table, column: str, device: str) -> float:
    """Reduce a column, and time the job from its first batch to its last."""
    outputs = {"total": "DOUBLE", "at": "DOUBLE"}
    reduce = lambda v: ([float(v.sum())], [time.time()])  # noqa: E731
    moments = gpu.to_numpy(
        gpu.flat_map_batches(table, reduce, inputs=[column], outputs=outputs, device=device), "at"
    )
    # The first batch's own time lies before the first moment.
    return np.ptp(moments) * len(moments) / (len(moments) - 1)


def passes(report: Report, cached: Table, device: str) -> None:
    weights = np.random.default_rng(1).random((128, 8), np.float32)

    def one_pass(table: Table) -> float:
        return seconds_inside(
            gpu.linalg.matmul(table, "vector", weights, output="y", device=device), "y", device
        )

    one_pass(cached)
    later, copied, computing = [], 0, []
    for _ in range(9):
        later.append(one_pass(cached))
        counters = Bridge.of(cached._t_env).last_report
        copied += counters["bytesToDevice"]
        computing.append(counters["computeMillis"] / 1e3)
    through_jvm = min(one_pass(cached.select(cached.id, cached.vector)) for _ in range(3))
    report.seconds("Slowest of passes 2 to 10", max(later), "through the JVM", through_jvm, 5)
    report.add("Median pass", f"{statistics.median(later):.3f} s")
    report.add("Of that, inside the two functions", f"{statistics.median(computing):.3f} s")
    if device != "cpu":
        only_weights = copied <= 9 * weights.nbytes
        report.add(
            "Bytes to the device, passes 2 to 10", f"{copied:,}", target="the weights", met=only_weights
        )


def fusion(report: Report, rows: int, device: str) -> None:
    def three_stages(table: Table) -> Table:
        for _ in range(3):
            table = gpu.map_batches(table, lambda v: v + 1, inputs=["vector"], outputs=VECTOR, device=device)
        return table

    fused, unfused = (
        rows
        / rows_per_second(
            gpu.environment(1, config={"gpu.fusion.enabled": on}), three_stages, rows, 128, runs=3
        )
        for on in (True, False)
    )
    report.seconds("Three fused stages", fused, "unfused", unfused, 2)


def parquet(report: Report, cached: Table, device: str) -> None:
    def stream(file: Path) -> None:
        for _ in pq.ParquetFile(file).iter_batches(8192):
            pass

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "vectors.parquet")
        rows = gpu.to_arrow(cached)
        pq.write_table(rows, file, row_group_size=len(rows) // 16)
        alone = min(seconds(partial(read, file)) for read in (pq.read_table, stream) for _ in range(2))
        ours = min(
            seconds_inside(gpu.read_parquet(gpu.environment(2), file), "vector", device) for _ in range(3)
        )
    report.seconds("read_parquet into an operator", ours, "PyArrow alone", alone, 0.7)


def collecting(report: Report, cached: Table, matrix: Any) -> None:
    for label, table in (("a persisted table", cached), ("a Flink query", cached.filter(cached.id >= 0))):
        started = time.perf_counter()
        result = gpu.to_numpy(table, order_by="id")
        taken = time.perf_counter() - started
        assert np.array_equal(result, matrix)
        report.add(f"to_numpy of {label}", f"{taken:.2f} s", target="5 s", met=taken < 5)


def main() -> None:
    given = parser(__doc__).parse_args()
    rows = 100_000 if given.quick else 1_000_000
    matrix = np.random.default_rng(0).random((rows, 128), np.float32)
    cached = gpu.persist(gpu.from_numpy(gpu.environment(1), matrix))
    with Report("persist", given) as report:
        passes(report, cached, given.device)
        fusion(report, 4 * rows, given.device)
        parquet(report, cached, given.device)
        collecting(report, cached, matrix)


if __name__ == "__main__":
    main()
