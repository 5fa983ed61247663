"""`write_parquet`: workers write the parts, and the client publishes them."""

from __future__ import annotations

import json
import os
from pathlib import Path

from pyflink.table import Table

from flink_gpu.formats.parquet_writer import ParquetPartWriter
from flink_gpu.operators import parquet_folder, parquet_remote
from flink_gpu.operators.flow import Flow, flow_of
from flink_gpu.operators.persistence import stopped_early, write_files
from flink_gpu.runtime.types import arrow_schema
from flink_gpu.storage.paths import AnyPath, Location, RemotePath, locate

_PART_LIST = "_parts.json"


def write_parquet(table: Table, path: Location, *, overwrite: bool = False) -> None:
    """Run the table into a folder of Parquet parts, which appears whole or not at all.

    `overwrite` replaces a Parquet file, or the parts of a data set in a folder that holds no other data.
    Behind an `s3://` or `hdfs://` URI, the folder holds the file `_INCOMPLETE` while its parts change.
    """
    target, flow = locate(path, "path"), flow_of(table).fusable()
    if isinstance(target, RemotePath):
        with parquet_remote.staging_for(target) as remote:
            parquet_folder.parts_to_replace(target, overwrite)
            parquet_remote.publish([remote / name for name in _write_parts(flow, remote)], target, overwrite)
        return
    target = Path(os.path.realpath(target))
    with parquet_folder.staging_for(target) as staging:
        parquet_folder.parts_to_replace(target, overwrite)
        (finished := staging / "finished").mkdir()
        for number, name in enumerate(_write_parts(flow, staging)):
            (staging / name).rename(finished / f"part-{number:05}.parquet")
        parquet_folder.publish(finished, target, overwrite)


def _write_parts(flow: Flow, staging: AnyPath) -> list[str]:
    """Run the job, and return the names of its finished attempts' parts, in row order."""
    place = (
        {"folder": staging.path, "uri": staging.uri}
        if isinstance(staging, RemotePath)
        else {"folder": str(staging)}
    )
    write_files(flow, "parquet", {**place, "list": _PART_LIST}, "write_parquet")
    if not (staging / _PART_LIST).exists():
        raise stopped_early("write_parquet")
    if parts := json.loads((staging / _PART_LIST).read_bytes()):
        return parts
    ParquetPartWriter(staging / "empty.parquet", arrow_schema(flow.schema)).close()
    return ["empty.parquet"]
