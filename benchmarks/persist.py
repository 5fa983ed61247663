"""Passes over a persisted table, fused stages, Parquet into a GPU operator, and `to_numpy`."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from pyflink.table import Table

import flink_gpu as gpu
from benchmarks.plane_support import VECTOR, parser, rows_per_second, seconds, show
from flink_gpu.operators.bridge import Bridge

Line = tuple[str, ...]


def seconds_inside(table: Table, column: str, device: str) -> float:
    """Reduce a column, and time the job from its first batch to its last."""
    outputs = {"total": "DOUBLE", "at": "DOUBLE"}
    reduce = lambda v: ([float(v.sum())], [time.time()])  # noqa: E731
    moments = gpu.to_numpy(
        gpu.flat_map_batches(table, reduce, inputs=[column], outputs=outputs, device=device), "at"
    )
    # The first batch's own time lies before the first moment.
    return np.ptp(moments) * len(moments) / (len(moments) - 1)


def passes(cached: Table, device: str) -> Iterator[Line]:
    weights = np.random.default_rng(1).random((128, 8), np.float32)

    def one_pass(table: Table) -> float:
        return seconds_inside(
            gpu.linalg.matmul(table, "vector", weights, output="y", device=device), "y", device
        )

    one_pass(cached)
    later, copied, computing = [], 0, []
    for _ in range(9):
        later.append(one_pass(cached))
        report = Bridge.of(cached._t_env).last_report
        copied += report["bytesToDevice"]
        computing.append(report["computeMillis"] / 1e3)
    through_jvm = min(one_pass(cached.select(cached.id, cached.vector)) for _ in range(3))
    times = f"{max(later):.3f} s (median {statistics.median(later):.3f})"
    yield (
        "slowest of passes 2 to 10; through the JVM",
        times,
        f"{through_jvm:.3f} s",
        f"{through_jvm / max(later):.1f}",
        ">= 5",
    )
    yield "of the median pass, inside the functions", f"{statistics.median(computing):.3f} s", "", "", ""
    if device != "cpu":
        yield "bytes to the device in passes 2 to 10", f"{copied:,}", "", "", "the weights only"


def fusion(rows: int, device: str) -> Line:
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
    return (
        "three stages fused; unfused",
        f"{fused:.2f} s",
        f"{unfused:.2f} s",
        f"{fused / unfused:.2f}",
        "<= 0.5",
    )


def parquet(cached: Table, device: str) -> Line:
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
    return (
        "read_parquet into an operator; PyArrow alone",
        f"{ours:.2f} s",
        f"{alone:.2f} s",
        f"{alone / ours:.0%}",
        ">= 70%",
    )


def collecting(cached: Table, matrix: Any) -> Iterator[Line]:
    for label, table in (("a persisted table", cached), ("a Flink query", cached.filter(cached.id >= 0))):
        started = time.perf_counter()
        result = gpu.to_numpy(table, order_by="id")
        taken = time.perf_counter() - started
        assert np.array_equal(result, matrix)
        yield f"to_numpy of {label}", f"{taken:.2f} s", "", "", "< 5 s"


def main() -> None:
    given = parser(__doc__).parse_args()
    rows = 100_000 if given.quick else 1_000_000
    matrix = np.random.default_rng(0).random((rows, 128), np.float32)
    cached = gpu.persist(gpu.from_numpy(gpu.environment(1), matrix))
    show(passes(cached, given.device))
    show([fusion(4 * rows, given.device)])
    show([parquet(cached, given.device)])
    show(collecting(cached, matrix))


if __name__ == "__main__":
    main()
