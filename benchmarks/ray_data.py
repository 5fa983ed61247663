"""Print the seconds in which Ray Data normalises a Parquet folder's vectors: in memory, and to Parquet."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import pyarrow as pa

from benchmarks.clock import medians
from benchmarks.normalising import RUNS, normalise_arrow


def main() -> None:
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    import ray

    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        os.environ["HOME"] = folder  # It would leave a token there.
        ray.init(
            include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=folder, logging_level="ERROR"
        )
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars, context.print_on_execution_start = False, False

        def mapped(rows: ray.data.Dataset) -> ray.data.Dataset:
            def through_arrow(batch: pa.Table) -> pa.Table:
                return batch.set_column(1, "vector", normalise_arrow(batch["vector"].combine_chunks()))

            return rows.map_batches(
                through_arrow, batch_format="pyarrow", batch_size=None, zero_copy_batch=True
            )

        def to_parquet(target: Path) -> None:
            shutil.rmtree(target, ignore_errors=True)
            mapped(ray.data.read_parquet(sys.argv[1])).write_parquet(str(target), use_dictionary=False)

        stored = ray.data.read_parquet(sys.argv[1]).materialize()
        [in_memory] = medians(lambda: mapped(stored).materialize().count(), runs=RUNS)
        [through_files] = medians(partial(to_parquet, Path(folder, "result")), runs=RUNS)
        ray.shutdown()
    print(in_memory.seconds, through_files.seconds)


if __name__ == "__main__":
    main()
