"""Print the rows per second of the data plane's job through Spark's `mapInArrow`, for each rows x width.

It is a program of its own, since Spark needs a newer PyArrow than PyFlink allows.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from benchmarks.spark import Spark

DISTINCT_VECTORS = 1000


def rows_per_second(spark: Spark, rows: int, width: int) -> float:
    """The same cross join and function, in one task, into a sink that discards."""

    def normalise(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            vectors = batch["vector"].flatten().to_numpy().reshape(batch.num_rows, -1)
            unit = vectors * (1 / np.sqrt(np.einsum("ij,ij->i", vectors, vectors)))[:, None]
            offsets = np.arange(batch.num_rows + 1, dtype=np.int32) * unit.shape[1]
            columns = [batch["n"], batch["id"], pa.ListArray.from_arrays(offsets, unit.ravel())]
            yield pa.record_batch(columns, names=batch.schema.names)

    session = spark.session()
    values = np.random.default_rng(0).random((DISTINCT_VECTORS, width), np.float32)
    vectors = session.createDataFrame(pa.table({"id": np.arange(len(values)), "vector": list(values)}))

    def seconds(count: int) -> float:
        repeats = session.range(0, count // DISTINCT_VECTORS, 1, 1).withColumnRenamed("id", "n")
        joined = repeats.crossJoin(vectors.hint("broadcast"))
        started = time.perf_counter()
        joined.mapInArrow(normalise, joined.schema).write.format("noop").mode("append").save()
        return time.perf_counter() - started

    seconds(rows // 4)
    start_up = seconds(DISTINCT_VECTORS)
    return (rows - DISTINCT_VECTORS) / (seconds(rows) - start_up)


def main() -> None:
    spark = Spark(wanted=True)
    for size in sys.argv[1:]:
        print(rows_per_second(spark, *map(int, size.split("x"))))
    spark.stop()


if __name__ == "__main__":
    main()
