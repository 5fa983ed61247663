"""Print the rows per second of the data plane's job through Spark's `mapInArrow`, for each rows x width."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from benchmarks.clock import less_start_up
from benchmarks.normalising import DISTINCT_VECTORS, RUNS, normalise_arrow
from benchmarks.spark import Spark


def rows_per_second(spark: Spark, rows: int, width: int) -> float:
    """The same cross join and function, in one task, into a sink that discards."""

    def through_arrow(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            columns = [batch["n"], batch["id"], normalise_arrow(batch["vector"])]
            yield pa.record_batch(columns, names=batch.schema.names)

    session = spark.session()
    # As large as ours.
    session.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", min(10_000, 1_200_000 // width))
    values = np.random.default_rng(0).random((DISTINCT_VECTORS, width), np.float32)
    vectors = session.createDataFrame(pa.table({"id": np.arange(len(values)), "vector": list(values)}))

    def run(count: int) -> None:
        repeats = session.range(0, count // DISTINCT_VECTORS, 1, 1).withColumnRenamed("id", "n")
        joined = repeats.crossJoin(vectors.hint("broadcast"))
        joined.mapInArrow(through_arrow, joined.schema).write.format("noop").mode("append").save()

    return (rows - DISTINCT_VECTORS) / less_start_up(partial(run, DISTINCT_VECTORS), partial(run, rows), RUNS)


def main() -> None:
    spark = Spark(wanted=True)
    rates = [rows_per_second(spark, *map(int, size.split("x"))) for size in sys.argv[1:]]
    spark.stop()
    print(*rates)


if __name__ == "__main__":
    main()
