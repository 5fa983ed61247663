"""Times work on cached blocks from inside a worker, where it is too short to tell from a job's start-up."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch
from pyflink.table import Table

from benchmarks.linalg.bench import Bench
from flink_gpu.compute.linalg import expression
from flink_gpu.compute.linalg.tables import read_matrix
from flink_gpu.operators.gang import run_gang


def time_resident(
    bench: Bench, table: Table, ours: Callable[[Any], Any], bare: Callable[[torch.Tensor], Any]
) -> tuple[float, float]:
    """Time `ours` on the table's rows, and `bare` on one contiguous tensor. Both must be lambdas."""
    source = expression.source(expression.Source("rows", "rows", ("vector",)), (None, None), "float32")

    def body(gang: Any) -> tuple[float, float]:
        def best(call: Callable[[Any], Any], argument: Any) -> float:
            times = []
            for _ in range(4):
                gang.placement.synchronize()
                start = time.perf_counter()
                call(argument)
                gang.placement.synchronize()
                times.append(time.perf_counter() - start)
            return min(times)

        torch.set_float32_matmul_precision("highest")
        rows = read_matrix(gang, source)
        return best(ours, rows), best(bare, torch.cat(list(rows)))

    return run_gang(body, name="resident", inputs={"rows": table}, workers=1, device=bench.device).values[0]
