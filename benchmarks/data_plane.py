"""Row normalisation through `map_batches` beside a pandas UDF and Spark, and its memory."""

from __future__ import annotations

import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd
import psutil
from pyflink.table import Table, TableEnvironment
from pyflink.table.udf import udf

import flink_gpu as gpu
from benchmarks.apart import figures_of
from benchmarks.figures import Report, parser
from benchmarks.normalising import normalise
from benchmarks.plane_support import VECTOR, discard, generated_rows, rows_per_second

# For each width: our rows, the baseline's rows, and the target ratio.
SIZES = {128: (12_000_000, 1_200_000, 40), 768: (3_000_000, 240_000, 60)}
PANDAS_TUNING = {"python.fn-execution.arrow.batch.size": 10_000, "python.fn-execution.bundle.size": 100_000}


def ours(table: Table, device: str) -> Table:
    return gpu.map_batches(table, normalise, inputs=["vector"], outputs=VECTOR, device=device)


def stock(table: Table) -> Table:
    @udf(result_type="ARRAY<FLOAT>", func_type="pandas")
    def through_pandas(column: pd.Series) -> pd.Series:
        return pd.Series(list(normalise(np.concatenate(column.to_numpy()).reshape(len(column), -1))))

    return table.select(table.n, table.id, through_pandas(table.vector).alias("vector"))


def throughput(report: Report, t_env: TableEnvironment, device: str, shrink: int) -> None:
    rates = {}
    for width, (rows, stock_rows, target) in SIZES.items():
        rates[width] = rows_per_second(t_env, partial(ours, device=device), rows // shrink, width)
        slow = rows_per_second(t_env, stock, stock_rows // shrink, width)
        report.rate(f"map_batches, {width} floats", rates[width], "rows/s", "pandas UDF", slow, target)
    sizes = [f"{2 * stock_rows // shrink}x{width}" for width, (_, stock_rows, _) in SIZES.items()]
    for width, theirs in zip(SIZES, figures_of("pyspark", "spark_arrow", *sizes), strict=False):
        name, target = f"map_batches, {width} floats", 15 if width == 128 else None
        report.rate(name, rates[width], "rows/s", "Spark mapInArrow", theirs, target)


def peak_memory(rows: int, device: str) -> int:
    """The peak resident memory of the JVM and the workers while `rows` pass, in a new program."""
    t_env = gpu.environment(1)
    table = ours(generated_rows(t_env, rows, 128), device)
    job = threading.Thread(target=discard, args=(t_env, table))
    job.start()
    peak = 0
    while job.is_alive():
        with suppress(psutil.Error):
            peak = max(
                peak, sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))
            )
        time.sleep(0.05)
    return peak


def memory(report: Report, device: str, shrink: int) -> None:
    command = [sys.executable, "-m", __spec__.name, "--device", device, "--peak-of"]
    large, small = (
        int(subprocess.check_output([*command, str(rows // shrink)])) for rows in (20_000_000, 2_000_000)
    )
    report.add(
        "Peak memory, 20M rows",
        f"{large >> 20:,} MB",
        f"{small >> 20:,} MB, 2M rows",
        target="within 20%",
        met=large <= 1.2 * small,
    )


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--peak-of", type=int, help="print only the peak memory for this many rows")
    given = arguments.parse_args()
    if given.peak_of:
        print(peak_memory(given.peak_of, given.device))
        return
    shrink = 10 if given.quick else 1
    t_env = gpu.environment(1, config=PANDAS_TUNING)
    with Report("data_plane", given) as report:
        throughput(report, t_env, given.device, shrink)
        memory(report, given.device, shrink)


if __name__ == "__main__":
    main()
