"""Ten times the rows, beside the same call on a tenth."""

import flink_gpu as gpu
from benchmarks.linalg.bench import Bench

K, ROUNDS = 64, 10


def run(bench: Bench) -> None:
    rows, columns = bench.size(2_000_000, 2_000_000), 512 if bench.on_gpu else 128

    def seconds(rows: int) -> float:
        array, table = bench.points(rows, columns)
        options = {"init": array[:K], "iterations": ROUNDS, **bench.options}
        [(taken, model)] = bench.medians(lambda: gpu.linalg.kmeans(table, K, **options), runs=3)
        return taken * ROUNDS / model.iterations

    whole, tenth = seconds(rows), seconds(rows // 10)
    bench.report.add(
        f"k-means, {rows:,} x {columns}",
        f"{whole:.3g} s",
        f"{tenth:.3g} s, a tenth of the rows",
        target="12 times that",
        met=whole <= 12 * tenth,
    )
