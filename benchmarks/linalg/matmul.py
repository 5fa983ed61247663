"""The arithmetic of `linalg.matmul` over cached blocks, beside one bare product of the whole matrix."""

from collections import deque

from benchmarks.linalg.bench import Bench
from benchmarks.linalg.resident import time_resident
from flink_gpu.compute.linalg.stages import project


def run(bench: Bench) -> None:
    rows, columns = bench.size(500_000, 2_000_000), 512 if bench.on_gpu else 128
    _, table = bench.points(rows, columns)
    seconds, bare = time_resident(
        bench,
        table,
        lambda rows: deque((project(b, weights=b.new_ones(columns, columns), column="") for b in rows), 0),
        lambda whole: whole @ whole.new_ones(columns, columns),
    )
    name, target = ("cuBLAS", 0.8) if bench.on_gpu else ("torch", None)
    bench.report.seconds(f"matmul, {rows:,} x {columns}, resident", seconds, name, bare, target)
