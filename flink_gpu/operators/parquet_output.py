"""`write_parquet`: workers write the parts, and the client publishes them."""

from __future__ import annotations

import json
import os
from pathlib import Path

import pyarrow as pa
from pyflink.table import Table

from flink_gpu.errors import UsageError
from flink_gpu.formats.parquet_writer import ParquetPartWriter
from flink_gpu.operators.flow import flow_of
from flink_gpu.operators.parquet_folder import parts_to_replace, publish, staging_for
from flink_gpu.operators.persistence import commit, stopped_early
from flink_gpu.runtime.types import arrow_schema, schema_to_json
from flink_gpu.worker.plan import RECEIPT

_PART_LIST = "_parts.json"


def write_parquet(table: Table, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Run the table into a folder of `part-N.parquet` files, which appears whole or not at all.

    `overwrite` replaces a Parquet file, or the parts of a data set in a folder that holds no other data.
    """
    if "://" in os.fspath(path):
        raise UsageError("write_parquet writes to a local or mounted folder, not to a URI.")
    target = Path(os.path.realpath(os.path.expanduser(path)))
    flow = flow_of(table).fusable()
    with staging_for(target) as staging:
        parts_to_replace(target, overwrite)
        sink = {
            "folder": str(staging),
            "takes": schema_to_json(flow.schema),
            "columns": schema_to_json(RECEIPT),
        }
        receipts = flow.into({"kind": "parquet", **sink}, list(flow.schema), "write_parquet")
        commit(
            flow.bridge,
            receipts,
            {"kind": "commit-parquet", "folder": str(staging), "list": _PART_LIST},
            "write_parquet",
        )
        publish(_gather_parts(staging, arrow_schema(flow.schema)), target, overwrite)


def _gather_parts(staging: Path, schema: pa.Schema) -> Path:
    """Move the parts of finished attempts into a folder of their own, numbered in row order."""
    finished = staging / "finished"
    finished.mkdir()
    if not (staging / _PART_LIST).exists():
        raise stopped_early("write_parquet")
    parts = json.loads((staging / _PART_LIST).read_text())
    for number, part in enumerate(parts):
        (staging / part).rename(finished / f"part-{number:05}.parquet")
    if not parts:
        ParquetPartWriter(str(finished / "part-00000.parquet"), schema).close()
    return finished
