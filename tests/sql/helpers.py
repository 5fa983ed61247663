import sys
import uuid

import numpy as np
import pyarrow as pa
from pyflink.table import EnvironmentSettings, TableEnvironment

import flink_gpu as gpu
from flink_gpu.operators.bridge import Bridge
from flink_gpu.operators.flow import schema_of_table
from flink_gpu.operators.java import jar_path
from flink_gpu.runtime.batches import arrow_from_dense


def fresh(prefix):
    return f"{prefix}_{uuid.uuid4().hex[:8]}"


def not_routed(tables_folder):
    """An environment that has only the jar, as a SQL client without a `gpu-` target does."""
    t_env = TableEnvironment.create(EnvironmentSettings.in_streaming_mode())
    for key, value in {
        "pipeline.jars": jar_path().as_uri(),
        "parallelism.default": "1",
        "python.executable": sys.executable,
        "gpu.persist.dir": str(tables_folder),
        "gpu.python.executable": sys.executable,
    }.items():
        t_env.get_config().set(key, value)
    return t_env


def random_rows(rows, width, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=(rows, width)).astype(dtype)


def vectors(matrix, null_at=()):
    """The matrix as an Arrow column, with NULL for some rows."""
    positions = np.arange(len(matrix))
    return arrow_from_dense(matrix).take(pa.array(positions, mask=np.isin(positions, null_at)))


def view(t_env, **columns):
    """Registers the columns, with an `id` from 0, and returns the view's name."""
    name, rows = fresh("view"), len(next(iter(columns.values())))
    t_env.create_temporary_view(name, gpu.from_arrow(t_env, pa.table({"id": np.arange(rows), **columns})))
    return name


def options_of(options):
    return ", ".join(f"'{key.replace('_', '-')}' = '{value}'" for key, value in options.items())


def model(t_env, inputs, outputs, **options):
    name = fresh("model")
    with_ = options_of({"provider": "gpu", **options})
    t_env.execute_sql(f"CREATE TEMPORARY MODEL {name} INPUT ({inputs}) OUTPUT ({outputs}) WITH ({with_})")
    return name


def cache_table(t_env, columns, **options):
    name = fresh("cache")
    with_ = options_of({"connector": "gpu-cache", **options})
    t_env.execute_sql(f"CREATE TEMPORARY TABLE {name} ({columns}) WITH ({with_})")
    return name


def query(t_env, text, order_by="id"):
    result = gpu.to_arrow(t_env.sql_query(text))
    return result.sort_by(order_by) if order_by else result


def matrix_of(column):
    return np.array(column.to_pylist())


def report(t_env):
    return Bridge.of(t_env).last_report


def timed(t_env, source, time="TIMESTAMP '2024-01-01 00:00:00'"):
    """The rows with an event time, since only a window ends a streaming aggregate."""
    name = fresh("timed")
    rows = t_env.sql_query(f"SELECT *, CAST({time} AS TIMESTAMP(3)) AS at_time FROM {source}")
    columns = ", ".join(f"`{key}` {type_.text}" for key, type_ in schema_of_table(rows).items())
    gpu.persist(rows, name)
    t_env.execute_sql(
        f"""CREATE TEMPORARY TABLE {name} ({columns}, WATERMARK FOR at_time AS at_time - INTERVAL '1' DAY)
        WITH ('connector' = 'gpu-cache')"""
    )
    return name
