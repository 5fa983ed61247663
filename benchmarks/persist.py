"""Passes over a persisted table, fused stages, a function between Parquet files, and `to_numpy`."""

from __future__ import annotations

import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from pyflink.table import Table

import flink_gpu as gpu
from benchmarks.apart import figures_of
from benchmarks.clock import medians, timed
from benchmarks.figures import Report, parser
from benchmarks.normalising import RUNS, normalise
from benchmarks.plane_support import VECTOR, rows_per_second
from flink_gpu.operators.bridge import Bridge

LATER_PASSES = 9


def total(table: Table, column: str, device: str) -> float:
    sums = gpu.flat_map_batches(
        table, lambda v: [float(v.sum())], inputs=[column], outputs={"total": "DOUBLE"}, device=device
    )
    return gpu.to_numpy(sums, "total").sum()


def passes(report: Report, cached: Table, device: str) -> None:
    weights = np.random.default_rng(1).random((128, 8), np.float32)

    def one_pass(table: Table) -> int:
        total(gpu.linalg.matmul(table, "vector", weights, output="y", device=device), "y", device)
        return Bridge.of(cached._t_env).last_report["bytesToDevice"]

    def later_passes(table: Table) -> tuple[list[float], int]:
        one_pass(table)
        times, copied = zip(*(timed(partial(one_pass, table)) for _ in range(LATER_PASSES)), strict=True)
        return list(times), sum(copied)

    (through_jvm, _), (later, copied) = map(later_passes, (cached.select(cached.id, cached.vector), cached))
    usual = statistics.median(through_jvm)
    report.seconds("Median of passes 2 to 10", statistics.median(later), "through the JVM", usual)
    report.seconds("Slowest of those passes", max(later), "the median through the JVM", usual, 5)
    if device != "cpu":
        only_weights = copied <= LATER_PASSES * weights.nbytes
        report.add(
            "Bytes to the device, passes 2 to 10", f"{copied:,}", target="the weights", met=only_weights
        )


def fusion(report: Report, rows: int, device: str) -> None:
    def three_stages(table: Table) -> Table:
        for _ in range(3):
            table = gpu.map_batches(table, lambda v: v + 1, inputs=["vector"], outputs=VECTOR, device=device)
        return table

    fused, unfused = (
        rows_per_second(gpu.environment(1, config={"gpu.fusion.enabled": on}), three_stages, rows, 128)
        for on in (True, False)
    )
    report.rate("Three fused stages", fused, "rows/s", "unfused", unfused, 2)


def parquet(report: Report, cached: Table, device: str) -> None:
    t_env = gpu.environment(2)

    def stream(file: Path) -> None:
        for _ in pq.ParquetFile(file).iter_batches(8192):
            pass

    def mapped(table: Table) -> Table:
        return gpu.map_batches(table, normalise, inputs=["vector"], outputs=VECTOR, device=device)

    with tempfile.TemporaryDirectory() as folder:
        file, parts, rows = Path(folder, "vectors.parquet"), Path(folder, "parts"), gpu.to_arrow(cached)
        pq.write_table(rows, file, row_group_size=len(rows) // 16)
        ours, *alone = medians(
            lambda: total(gpu.read_parquet(t_env, file), "vector", device),
            partial(pq.read_table, file),
            partial(stream, file),
            runs=RUNS,
        )
        fastest = min(side.seconds for side in alone)
        report.seconds("read_parquet into an operator", ours.seconds, "PyArrow alone", fastest, 0.7)

        # Ray Data reads files side by side, but not the row groups of one.
        step = len(rows) // 8
        pq.write_to_dataset(
            rows, parts, max_rows_per_file=step, row_group_size=step // 2, use_dictionary=False
        )
        stored = gpu.persist(gpu.read_parquet(t_env, parts))
        calls = {
            "Persisted table, function, persisted table": lambda: gpu.unpersist(gpu.persist(mapped(stored))),
            "Parquet, function, Parquet": lambda: gpu.write_parquet(
                mapped(gpu.read_parquet(t_env, parts)), Path(folder, "result"), overwrite=True
            ),
        }
        own = [medians(call, runs=RUNS)[0].seconds for call in calls.values()]
        rays = figures_of("ray", "ray_data", parts)
    for name, seconds, theirs, least in zip(calls, own, rays, (None, 1), strict=False):
        report.seconds(name, seconds, "Ray Data", theirs, least)


def collecting(report: Report, cached: Table, matrix: Any) -> None:
    for label, table in (("a persisted table", cached), ("a Flink query", cached.filter(cached.id >= 0))):
        [(seconds, result)] = medians(partial(gpu.to_numpy, table, order_by="id"), runs=RUNS)
        assert np.array_equal(result, matrix)
        report.add(f"to_numpy of {label}", f"{seconds:.2f} s", target="5 s", met=seconds < 5)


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
