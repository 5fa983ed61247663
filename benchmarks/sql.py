"""The SQL routes against a pandas UDF: `python -m benchmarks.sql`.

Every query runs in one subtask, from a cross join into a blackhole. A rate is its rows over the whole job's
time, planning and start-up included, as the median of three runs after a small one.
"""

from __future__ import annotations

import statistics
import tempfile
import time
from typing import Any

import numpy as np

import flink_gpu as gpu
from benchmarks.figures import Report, parser
from benchmarks.normalising import normalise

INNER_ROWS = 1000
CORPUS_ROWS = 20_000
PANDAS_ON_THE_RING = "unmodified pandas UDF on the ring"
PAIRS = "(SELECT l.vector AS a, r.vector AS v FROM {outer} l, inner_rows r)"

# A route's query, and the thousands of rows that it gets for vectors of 128 and of 768 floats.
ROUTES = {
    "map_batches": ("SELECT y FROM {mapped}", 8000, 1600),
    "gpu.udf": ("SELECT gpu_normalize(v) FROM {rows}", 8000, 1600),
    "ML_PREDICT": ("SELECT y FROM ML_PREDICT(TABLE {rows}, MODEL unit_length, DESCRIPTOR(v))", 8000, 1600),
    "pandas normalize": ("SELECT pandas_normalize(v) FROM {rows}", 1000, 200),
    PANDAS_ON_THE_RING: ("SELECT pandas_normalize(v) FROM {rows}", 1000, 200),
    "VEC_COSINE": (f"SELECT VEC_COSINE(a, v) FROM {PAIRS}", 12_000, 3000),
    "pandas cosine": (f"SELECT pandas_cosine(a, v) FROM {PAIRS}", 1000, 150),
    "GPU_COVARIANCE": ("SELECT GPU_COVARIANCE(v) FROM {rows}", 2000, 100),
    "VECTOR_SEARCH": (
        "SELECT id FROM {rows} q, LATERAL TABLE(VECTOR_SEARCH(TABLE corpus, DESCRIPTOR(vector), q.v, 10))",
        20,
        6,
    ),
}
# Each baseline's route, its name in the report, and the ratio to reach.
AS_MAP_BATCHES = [("map_batches", "map_batches", 0.7), ("pandas normalize", "pandas UDF", 20)]
BASELINES = {
    "gpu.udf": AS_MAP_BATCHES,
    "ML_PREDICT": AS_MAP_BATCHES,
    PANDAS_ON_THE_RING: [("pandas normalize", "pandas UDF", 4)],
    "VEC_COSINE": [("pandas cosine", "pandas UDF", 50)],
}


def add_pandas_functions(t_env: Any) -> None:
    import pandas as pd
    from pyflink.table.udf import udf

    def as_matrix(column: pd.Series) -> np.ndarray:
        return np.concatenate(column.to_numpy()).reshape(len(column), -1)

    def pandas_normalize(v: pd.Series) -> pd.Series:
        return pd.Series(list(normalise(as_matrix(v))))

    def pandas_cosine(a: pd.Series, b: pd.Series) -> pd.Series:
        left, right = as_matrix(a), as_matrix(b)
        squares = np.einsum("ij,ij->i", left, left) * np.einsum("ij,ij->i", right, right)
        return pd.Series(np.einsum("ij,ij->i", left, right) / np.sqrt(squares), dtype=np.float64)

    for function, result in ((pandas_normalize, "ARRAY<FLOAT>"), (pandas_cosine, "DOUBLE")):
        t_env.create_temporary_function(
            function.__name__, udf(function, result_type=result, func_type="pandas")
        )


class Bench:
    def __init__(self, width: int, device: str, folder: str) -> None:
        config = {
            "gpu.device": device,
            "gpu.persist.dir": folder,
            # Large bundles spare the pandas UDF a pause after every 1,000 rows.
            "python.fn-execution.bundle.size": 100_000,
            "python.fn-execution.bundle.time": 10_000,
        }
        self._t_env = t_env = gpu.environment(1, config=config)
        self._random, self._width = np.random.default_rng(0), width
        self._inputs: set[int] = set()
        add_pandas_functions(t_env)
        t_env.create_temporary_function("gpu_normalize", gpu.udf("ARRAY<FLOAT>")(normalise))
        t_env.create_temporary_view("inner_rows", self._vectors(INNER_ROWS))
        gpu.persist(self._vectors(CORPUS_ROWS), "corpus")
        t_env.execute_sql(
            "CREATE TABLE corpus (id BIGINT, vector ARRAY<FLOAT>) WITH ('connector' = 'gpu-cache')"
        )
        t_env.execute_sql(
            """CREATE MODEL unit_length INPUT (v ARRAY<FLOAT>) OUTPUT (y ARRAY<FLOAT>)
            WITH ('provider' = 'gpu', 'function' = 'benchmarks.normalising:normalise')"""
        )

    def rows_per_second(self, route: str, thousands: int, runs: int) -> float:
        self._t_env.get_config().set("gpu.pandas-udfs.enabled", str(route == PANDAS_ON_THE_RING).lower())
        query = ROUTES[route][0]
        self._seconds(query, 1 + thousands // 8)
        return (
            thousands * INNER_ROWS / statistics.median(self._seconds(query, thousands) for _ in range(runs))
        )

    def _vectors(self, rows: int) -> Any:
        return gpu.from_numpy(self._t_env, self._random.standard_normal((rows, self._width), np.float32))

    def _seconds(self, query: str, thousands: int) -> float:
        from pyflink.table import TableDescriptor

        t_env, outer, rows = self._t_env, f"outer_{thousands}", f"rows_{thousands}"
        if thousands not in self._inputs:
            self._inputs.add(thousands)
            t_env.create_temporary_view(outer, self._vectors(thousands))
            t_env.execute_sql(f"CREATE TEMPORARY VIEW {rows} AS SELECT v FROM {PAIRS.format(outer=outer)}")
            mapped = gpu.map_batches(
                t_env.from_path(rows), normalise, inputs=["v"], outputs={"y": "ARRAY<FLOAT>"}
            )
            t_env.create_temporary_view(f"mapped_{thousands}", mapped)
        started = time.perf_counter()
        table = t_env.sql_query(query.format(outer=outer, rows=rows, mapped=f"mapped_{thousands}"))
        job = table.execute_insert(TableDescriptor.for_connector("blackhole").build()).get_job_client()
        job.get_job_execution_result().result()
        return time.perf_counter() - started


def measure(width: int, device: str, quick: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        bench, rates = Bench(width, device, folder), {}
        for route, (_, *sizes) in ROUTES.items():
            thousands = max(1, sizes[width > 128] // (100 if quick else 1))
            rates[route] = bench.rows_per_second(route, thousands, runs=1 if quick else 3)
        return rates


def main() -> None:
    options = parser(__doc__).parse_args()
    with Report("sql", options) as report:
        for width in [128] if options.quick else [128, 768]:
            rates = measure(width, options.device, options.quick)
            for route, rate in rates.items():
                for baseline, name, target in BASELINES.get(route, ()):
                    report.rate(f"{route}, {width} floats", rate, "rows/s", name, rates[baseline], target)
                if route not in BASELINES and not route.startswith("pandas"):
                    report.add(f"{route}, {width} floats", f"{rate:,.0f} rows/s")


if __name__ == "__main__":
    main()
