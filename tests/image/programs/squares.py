"""Sums the squares up to 100 twice, in jobs that the program waits for: by a query and in a gang."""

import numpy as np
import pyarrow as pa

import flink_gpu as gpu

t_env = gpu.environment()
numbers = gpu.from_arrow(t_env, pa.table({"n": np.arange(101)}))
squares = gpu.persist(gpu.map_batches(numbers, lambda n: n * n, inputs=["n"], outputs={"n": "BIGINT"}))
(total,) = gpu.to_numpy(squares.select(squares.n.sum.alias("total")), "total")
(trained,) = gpu.train(
    squares, lambda ctx: sum(int(batch["n"].sum()) for batch in ctx.batches(16)), workers=1
)
print(f"Sums: {total} and {trained}")
