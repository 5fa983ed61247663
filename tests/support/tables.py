import flink_gpu as gpu
from flink_gpu.operators.bridge import Bridge


def in_jvm(table):
    """The same rows as a plain Flink table, onto which nothing can be fused."""
    from pyflink.table.expressions import col

    return table.select(col("*"))


def rows_by_id(table):
    return sorted(gpu.to_arrow(table).to_pylist(), key=lambda row: row["id"])


def report(t_env):
    """The summed counters of the environment's last job."""
    return Bridge.of(t_env).last_report
