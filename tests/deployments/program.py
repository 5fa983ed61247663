"""An application that makes every kind of job. Its first run stops in mid-training, to be killed."""

import itertools
import json
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

import flink_gpu as gpu

FOLDER = Path(sys.argv[1])


def endless(ids):
    for number in itertools.count():
        yield {"n": np.full(1000, number)}


def stalls_once(ctx):
    if not (FOLDER / "stalled").exists():
        (FOLDER / "stalled").touch()
        time.sleep(600)
    return ctx.world_size


t_env = gpu.environment(2)
edges = gpu.from_arrow(t_env, pa.table({"head": [0, 1, 2], "tail": [1, 2, 0]}))
gpu.persist(edges.select(edges.head), "log", mode="append")
gpu.persist(gpu.from_arrow(t_env, pa.table({"head": [7]})), "log", mode="append")
t_env.execute_sql("CREATE OR REPLACE TABLE gpu.sys.replaced AS SELECT * FROM gpu.sys.log").wait()
found = {"ranks": gpu.train(edges, stalls_once, workers=1)}

gpu.persist(edges, "edges")
t_env.execute_sql("CALL gpu.sys.bfs('edges', 'hops', 'source=0')")
found["hops"] = gpu.to_arrow(t_env.sql_query("SELECT SUM(distance) AS d FROM gpu.sys.hops"))["d"].to_pylist()
found["log"] = sorted(gpu.to_numpy(gpu.persisted(t_env, "log"), "head").tolist())
found["replaced"] = len(gpu.to_arrow(gpu.persisted(t_env, "replaced")))

numbers = gpu.flat_map_batches(edges, endless, inputs=["head"], outputs={"n": "BIGINT"})
found["early"] = gpu.train(numbers.where(numbers.n >= 0), lambda ctx: len(next(iter(ctx.batches(4)))["n"]))

t_env.execute_sql("CREATE TABLE nowhere (head BIGINT) WITH ('connector' = 'blackhole')")
edges.select(edges.head).execute_insert("nowhere").wait()
(FOLDER / "found.json").write_text(json.dumps(found))
