"""Counts rows by a key that a worker computes, for ever, so that there is state to checkpoint."""

import flink_gpu as gpu

t_env = gpu.environment(streaming=True)
t_env.execute_sql("CREATE TABLE numbers (n BIGINT) WITH ('connector' = 'datagen', 'rows-per-second' = '20')")
t_env.execute_sql("CREATE TABLE counts (digit BIGINT, seen BIGINT) WITH ('connector' = 'blackhole')")
digits = gpu.map_batches(t_env.from_path("numbers"), lambda n: n % 10, inputs=["n"], outputs={"n": "BIGINT"})
digits.group_by(digits.n).select(digits.n, digits.n.count).execute_insert("counts")
