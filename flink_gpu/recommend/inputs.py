"""How tables and folders reach the recommenders' jobs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import pyarrow as pa
from pyflink.datastream import DataStream
from pyflink.table import Table

from flink_gpu.compute.recommend.parquet_rows import ParquetRows
from flink_gpu.formats.parquet import ParquetScan
from flink_gpu.operators.algorithms import narrowed
from flink_gpu.operators.flow import FileInput, FlowTable, common_bridge, flow_of, schema_of_table
from flink_gpu.runtime.types import arrow_schema


def columns_of(rows: Table | DataStream) -> pa.Schema:
    return arrow_schema(schema_of_table(rows))


def gang_inputs(
    tables: Mapping[str, Table], columns: Sequence[str]
) -> tuple[dict[str, Table], dict[str, ParquetRows]]:
    """The tables that a gang persists first, and those that its ranks read from their Parquet files."""
    columns = list(dict.fromkeys(columns))
    common_bridge(tables.values())
    in_place = {name: rows for name, table in tables.items() if (rows := _in_place(table, columns))}
    return {
        name: narrowed(table, columns) for name, table in tables.items() if name not in in_place
    }, in_place


def _in_place(table: Table, columns: Sequence[str]) -> ParquetRows | None:
    flow = flow_of(table) if isinstance(table, FlowTable) else None
    if flow is None or flow.stages or not isinstance(flow.source, FileInput):
        return None
    scan = flow.source.scan
    if not isinstance(scan, ParquetScan) or set(scan.keys) & set(columns):
        return None
    rows = ParquetRows(list(dict.fromkeys(split.file for split in scan.splits)), columns)
    return rows if rows.holds(scan.schema) else None
