"""What the data-plane and persist benchmarks share: a cheap source, and a sink that discards."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
from pyflink.table import Table, TableEnvironment

import flink_gpu as gpu
from benchmarks.clock import less_start_up
from benchmarks.normalising import DISTINCT_VECTORS, RUNS

VECTOR = {"vector": "ARRAY<FLOAT>"}


def generated_rows(t_env: TableEnvironment, rows: int, width: int) -> Table:
    """`n`, `id` and `vector`, made in the JVM by a cross join. A projection would copy each vector."""
    vectors = gpu.from_numpy(
        t_env, np.random.default_rng(0).random((DISTINCT_VECTORS, width)), dtype=np.float32
    )
    repeats = gpu.from_arrow(t_env, pa.table({"n": np.arange(max(1, rows // DISTINCT_VECTORS))}))
    return t_env.sql_query(f"SELECT * FROM {repeats}, {vectors}")


def discard(t_env: TableEnvironment, table: Table) -> None:
    """Run a table like that of `generated_rows` as an ordinary Flink job."""
    sink = f"hole_{uuid.uuid4().hex}"
    t_env.execute_sql(
        f"CREATE TEMPORARY TABLE {sink} (n BIGINT, id BIGINT, vector ARRAY<FLOAT>) "
        "WITH ('connector' = 'blackhole')"
    )
    table.execute_insert(sink).wait()


def rows_per_second(t_env: TableEnvironment, make: Callable[[Table], Table], rows: int, width: int) -> float:
    """Less the time of the same job on a thousand rows."""
    small, large = (
        partial(discard, t_env, make(generated_rows(t_env, count, width)))
        for count in (DISTINCT_VECTORS, rows)
    )
    return (rows - DISTINCT_VECTORS) / less_start_up(small, large, RUNS)
