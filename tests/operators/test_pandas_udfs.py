"""PyFlink's own pandas UDFs on the ring, against PyFlink."""

import os
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyflink.table.udf import ScalarFunction, udf
from pyflink.table.utils import pandas_to_arrow

import flink_gpu as gpu
from flink_gpu.operators.flow import schema_of_table
from flink_gpu.operators.pandas_udfs import _plain_vectors
from flink_gpu.runtime.types import parse_type, quote
from tests.sql.helpers import query, view
from tests.support.values import every_type

pytestmark = pytest.mark.flink

# PyFlink's route fails on the others, or on some of their values.
COMMON = [
    "boolean",
    "tinyint",
    "int",
    "float",
    "double",
    "short decimal",
    "string",
    "bytes",
    "date",
    "vector",
    "holes",
]


def pandas_udf(fn, result):
    return udf(fn, result_type=result, func_type="pandas")


def test_results_equal_those_of_pyflink(make_env, tmp_path):
    class Scale(ScalarFunction):
        def open(self, context):
            self.factor = int(context.get_job_parameter("factor", "0"))
            self.rows = context.get_metric_group().add_group("mine").counter("rows")

        def eval(self, x):
            self.rows.inc(len(x))
            return x * self.factor

        def close(self):
            Path(tmp_path, f"closed {os.getpid()}").write_text(str(self.rows.get_count()))

    rows = every_type().select(["id", *COMMON])
    moments = np.arange(20) * 3_600_123 + 1_700_000_000_000
    rows = rows.append_column("big", pa.array([2**40 + 1, None] * 10))
    rows = rows.append_column("at", pa.array(moments, pa.timestamp("ms")))
    rows = rows.append_column("instant", pa.array(moments, pa.timestamp("ms", "UTC")))
    rows = rows.append_column("pair", pa.array([{"a": n, "b": "x"} for n in range(20)]))

    def run(is_enabled):
        config = {
            "gpu.pandas-udfs.enabled": is_enabled,
            "table.local-time-zone": "America/Chicago",
            "pipeline.global-job-parameters": "factor:3",
            "python.fn-execution.arrow.batch.size": 7,
        }
        t_env = make_env(1, config=config)
        table = gpu.from_arrow(t_env, rows)
        functions = {
            "shown": pandas_udf(
                lambda x, *more: pd.Series([f"{x.dtypes} {each!r} {more}" for each in x.to_numpy()]), "STRING"
            ),
            "centred": pandas_udf(lambda x: x - x.mean(), "DOUBLE"),
            "ramp": pandas_udf(
                lambda x: pd.Series([np.float32([n] * (n % 3) + [np.nan] * (n == 9)) for n in x]),
                "ARRAY<FLOAT>",
            ),
            "scale": pandas_udf(Scale(), "BIGINT"),
        }
        calls = [
            "id",
            "scale(id)",
            "ramp(id)",
            "centred(centred(id))",
            "shown(id, 1.5, 'a', DATE '2020-01-01')",
        ]
        for number, (name, type_) in enumerate(schema_of_table(table).items()):
            functions[f"same{number}"] = pandas_udf(lambda x: x, type_.text)
            calls += [f"same{number}({quote(name)})", f"shown({quote(name)})"]
        for name, function in functions.items():
            t_env.create_temporary_function(name, function)
        text = f"SELECT {', '.join(calls)} FROM {table}"
        assert (
            "on the ring" in gpu.explain(t_env.sql_query(text)).replace("GPU[read] on the ring", "")
        ) == is_enabled
        return query(t_env, text).to_pydict()

    on_the_ring = run(True)
    assert [file.read_text() for file in tmp_path.glob("closed *")] == ["20"]
    assert on_the_ring == run(False)


@pytest.mark.parametrize("element", ["FLOAT", "DOUBLE", "INT", "BOOLEAN"])
def test_vectors_are_only_copied_where_pyflink_would_give_the_same(element):
    type_ = parse_type(f"ARRAY<{element}>")
    usual = np.arange(4).astype(type_.dtype)
    rows = [
        *(usual, usual[::2], usual[:0], usual.reshape(2, 2), np.ma.masked_equal(usual, 1)),
        *(np.array([0.1, odd], dtype) for dtype in ("f4", "f8", ">f4") for odd in (np.inf, np.nan)),
        *([usual[1].item(), odd] for odd in (2, 2**70, None, np.nan, pd.NA, "2")),
        *(None, np.nan, pd.NA, 1.5, "12"),
    ]
    copied = 0
    for pair in product(rows, repeat=2):
        result = pd.Series(np.fromiter(pair, object))
        if (vectors := _plain_vectors(result, type_)) is not None:
            assert vectors == pandas_to_arrow(pa.schema({"v": type_.arrow}), None, [None], [result])["v"]
            copied += 1
    assert copied >= 36


def test_pandas_udfs_beside_a_gpu_function_come_along(t_env):
    t_env.create_temporary_function("plus_one", pandas_udf(lambda x: x + 1, "BIGINT"))
    t_env.create_temporary_function("squared", gpu.udf("BIGINT")(lambda x: x * x))
    rows = query(t_env, f"SELECT id, plus_one(squared(plus_one(x))) AS y FROM {view(t_env, x=[1, 2])}")
    assert rows["y"].to_pylist() == [5, 10]
