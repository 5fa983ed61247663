"""Named tables, written and read without Flink or a worker."""

import os
from pathlib import Path

import pyarrow as pa

from flink_gpu.runtime.types import schema_of
from flink_gpu.storage.blocks import REMOVES, ROW_ID
from flink_gpu.storage.changes import Change, Committer
from flink_gpu.storage.table_rows import StoredRows
from flink_gpu.storage.targets import Target
from flink_gpu.storage.writing import BlockWriter


def write(
    store, rows, name="t", mode="replace", key=(), *, level="host", block_bytes=256, types=None, **progress
):
    """Commit a record batch or a dict of columns, and return the new version."""
    rows = pa.record_batch(rows) if isinstance(rows, dict) else rows
    schema = {n: type_ for n, type_ in schema_of(rows.schema).items() if n not in (ROW_ID, REMOVES)}
    with store.begin(name) as lease:
        writer = BlockWriter(store, lease.generation, block_bytes)
        writer.write(rows)
        change = Change(Target(name, mode, schema | (types or {}), key, level), writer.flush(), **progress)
        with Committer(store, block_bytes).commit(change) as manifest:
            return manifest


def read(store, name="t", columns=None):
    with store.resolve(name) as manifest:
        return StoredRows(manifest).to_arrow(columns)


def generations(store):
    return set(os.listdir(Path(store.root, "generations")))


def block_files(store):
    return {path.name for path in Path(store.root).glob("generations/*/*.arrow*")}
