"""Row normalisation through `map_batches` beside a pandas UDF, a second job's start, and memory."""

from __future__ import annotations

import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import psutil
from pyflink.table import Table, TableEnvironment
from pyflink.table.udf import udf

import flink_gpu as gpu
from benchmarks.plane_support import VECTOR, discard, generated_rows, parser, rows_per_second, show
from flink_gpu.operators.bridge import Bridge

Line = tuple[str, ...]
# For each width: our rows, the baseline's rows, and the target ratio.
SIZES = {128: (12_000_000, 500_000, 40), 768: (3_000_000, 120_000, 60)}
PANDAS_TUNING = {"python.fn-execution.arrow.batch.size": 10_000, "python.fn-execution.bundle.size": 100_000}


def normalise(v: Any) -> Any:
    v *= 1 / np.sqrt(np.einsum("ij,ij->i", v, v))[:, None]
    return v


def ours(table: Table, device: str) -> Table:
    return gpu.map_batches(table, normalise, inputs=["vector"], outputs=VECTOR, device=device)


def stock(table: Table) -> Table:
    @udf(result_type="ARRAY<FLOAT>", func_type="pandas")
    def through_pandas(column: pd.Series) -> pd.Series:
        return pd.Series(list(normalise(np.concatenate(column.to_numpy()).reshape(len(column), -1))))

    return table.select(table.n, table.id, through_pandas(table.vector).alias("vector"))


def throughput(t_env: TableEnvironment, device: str, shrink: int) -> Iterator[Line]:
    for width, (rows, stock_rows, target) in SIZES.items():
        fast = rows_per_second(t_env, partial(ours, device=device), rows // shrink, width, runs=3)
        slow = rows_per_second(t_env, stock, stock_rows // shrink, width, runs=1)
        yield f"rows/s, {width} floats", f"{fast:,.0f}", f"{slow:,.0f}", f"{fast / slow:.1f}", f">= {target}"


def second_job(t_env: TableEnvironment, device: str) -> Line:
    """Runs before any other job, so that the first is cold."""
    table = gpu.from_numpy(t_env, np.ones((1, 1)))
    clock = gpu.map_batches(
        table, lambda n: [time.time()], inputs=["id"], outputs={"at": "DOUBLE"}, device=device
    )
    results = []
    for _ in range(2):
        submitted = time.time()
        reached = gpu.to_numpy(clock, "at")[0] - submitted
        results.append(f"{reached:.2f} s, {Bridge.of(t_env).last_report['workersStarted']} started")
    return "first batch of a second job; of the first", results[1], results[0], "", "none started"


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


def memory(device: str, shrink: int) -> Line:
    command = [sys.executable, "-m", __spec__.name, "--device", device, "--peak-of"]
    large, small = (
        int(subprocess.check_output([*command, str(rows // shrink)])) for rows in (20_000_000, 2_000_000)
    )
    return (
        "peak memory, 20M rows; 2M",
        f"{large >> 20} MB",
        f"{small >> 20} MB",
        f"{large / small:.2f}",
        "<= 1.2",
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
    show([second_job(t_env, given.device)])
    show(throughput(t_env, given.device, shrink))
    show([memory(given.device, shrink)])


if __name__ == "__main__":
    main()
