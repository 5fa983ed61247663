"""Tables from and to Arrow and NumPy. The rows travel as blocks, not through py4j."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyflink.table import Table, TableEnvironment

from flink_gpu.errors import DataError, UsageError
from flink_gpu.operators.bridge import Bridge
from flink_gpu.operators.flow import schema_of_table
from flink_gpu.operators.persistence import blocks_of, keep, new_generation
from flink_gpu.runtime.batches import IrregularVectorError, dense_view
from flink_gpu.runtime.casting import to_arrow_array, to_arrow_batch
from flink_gpu.runtime.containers import as_array
from flink_gpu.runtime.devices import to_host
from flink_gpu.runtime.types import parse_type, schema_of, select_columns
from flink_gpu.storage.block_store import Snapshot
from flink_gpu.storage.table_rows import StoredRows, is_dense
from flink_gpu.storage.writing import BlockWriter

# Keeps a batch's offsets well inside 32 bits.
_VALUES_PER_BATCH = 1 << 24


def from_arrow(t_env: TableEnvironment, arrow_table: pa.Table | pa.RecordBatch) -> Table:
    """A table of the rows, as a snapshot that behaves like a persisted table without a name."""
    bridge = Bridge.of(t_env)
    if isinstance(arrow_table, pa.RecordBatch):
        arrow_table = pa.Table.from_batches([arrow_table])
    if not isinstance(arrow_table, pa.Table):
        raise UsageError(
            f"A pyarrow.Table is needed, not a {type(arrow_table).__name__}. pyarrow.table() makes one."
        )
    schema = schema_of(arrow_table.schema)
    if not schema:
        raise UsageError("The table has no columns, and Flink needs at least one.")
    store = bridge.store()
    with new_generation(store) as lease:
        writer = BlockWriter(store, lease.generation, bridge.options()["gpu.persist.block-size"])
        for batch in arrow_table.to_batches():
            writer.write(to_arrow_batch(batch, schema))
        manifest = store.commit(lease.generation, schema, "device", writer.flush())
    return keep(bridge, Snapshot(manifest, lease))


def from_numpy(t_env: TableEnvironment, matrix: Any, *, dtype: Any = None) -> Table:
    """A table of the matrix's rows: `id BIGINT`, counting from 0, and `vector`.

    The vectors are `ARRAY<FLOAT>` where float32 holds every value of the matrix's type, and otherwise
    `ARRAY<DOUBLE>`. `dtype`, float32 or float64, rounds them to that. Masked values become NULLs. An
    array of more dimensions gives nested arrays.
    """
    if dtype is not None and np.dtype(dtype) not in (np.float32, np.float64):
        raise UsageError(f"dtype must be float32 or float64, not {np.dtype(dtype)}.")
    matrix = np.asanyarray(to_host(as_array(matrix)))
    if matrix.ndim < 2 or matrix.dtype.kind not in "biuf":
        raise UsageError(
            f"A 2-D array of real numbers, or one of more dimensions, is needed, not one of shape "
            f"{matrix.shape} and type {matrix.dtype}."
        )
    depth = matrix.ndim - 1
    is_narrow = np.can_cast(matrix.dtype if dtype is None else dtype, np.float32)
    type_ = parse_type("ARRAY<" * depth + ("FLOAT" if is_narrow else "DOUBLE") + ">" * depth)
    step = max(1, _VALUES_PER_BATCH // max(math.prod(matrix.shape[1:]), 1))
    parts = (matrix[start : start + step] for start in range(0, max(len(matrix), 1), step))
    if dtype is not None and matrix.dtype.kind != "f":
        parts = (part.astype(dtype) for part in parts)
    vectors = pa.chunked_array([to_arrow_array(part, type_, "vector") for part in parts])
    return from_arrow(t_env, pa.table({"id": np.arange(len(matrix)), "vector": vectors}))


def to_arrow(table: Table) -> pa.Table:
    """Run the table and return its rows: in order for a sorted, persisted or file table."""
    with blocks_of(table, "disk", "to_arrow") as manifest:
        return StoredRows(manifest).to_arrow()


def to_numpy(table: Table, column: str = "vector", order_by: str | Sequence[str] | None = None) -> np.ndarray:
    """Run the table and return one column: vectors as a 2-D array, and most else as a 1-D one.

    Nested arrays of one shape give more dimensions. A NULL among numbers or vectors is an error, since
    NumPy cannot tell it from a value.
    """
    keys = [order_by] if isinstance(order_by, str) else list(order_by or ())
    type_ = select_columns(schema_of_table(table), [column, *keys])[column]
    with blocks_of(table, "disk", "to_numpy") as manifest:
        rows = StoredRows(manifest)
        if not is_dense(type_):
            whole = rows.to_arrow(list(dict.fromkeys([column, *keys])))
            values = _stacked(whole[column]) if type_.is_nested_array else whole[column].to_numpy()
            return values[_order(whole, keys)] if keys else values
        values, key_batches = _gather(rows, column, keys)
    order = _order(pa.Table.from_batches(key_batches), keys) if key_batches else None
    return values if order is None or (np.diff(order) == 1).all() else values[order]


def _gather(rows: StoredRows, column: str, keys: list[str]) -> tuple[np.ndarray, list[pa.RecordBatch]]:
    """The column in one array, and the keys, from one pass over the blocks."""
    type_ = rows.schema[column]
    values = np.empty((0, 0) if pa.types.is_list(type_.arrow) else 0, type_.dtype or np.float64)
    key_batches, done = [], 0
    for batch, (part,) in rows.batches_with_arrays([column], also=keys):
        if done == 0:
            values = np.empty((rows.rows, *part.shape[1:]), part.dtype)
        values[done : done + batch.rows] = part
        done += batch.rows
        if keys:
            key_batches.append(batch.select(keys).copy_to_arrow())
    return values, key_batches


def _stacked(arrays: pa.ChunkedArray) -> np.ndarray:
    """One array of all, or of objects where they differ in shape or hold NULLs."""
    if len(arrays) and not arrays.null_count:
        with suppress(IrregularVectorError, ValueError):
            return np.concatenate([dense_view(chunk) for chunk in arrays.chunks if len(chunk)])
    return arrays.to_numpy()


def _order(table: pa.Table, keys: list[str]) -> np.ndarray:
    try:
        return pc.sort_indices(table, [(key, "ascending") for key in keys]).to_numpy().astype(np.int64)
    except pa.ArrowException as failure:
        raise DataError(f"The rows cannot be ordered by {keys}: {failure}") from None
