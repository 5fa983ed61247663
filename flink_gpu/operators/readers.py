"""Tables from files. Workers parse them; docs/files.md lists the options."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from pyflink.table import Table, TableEnvironment

from flink_gpu.errors import UsageError
from flink_gpu.formats.delimited import scan_csv
from flink_gpu.formats.edges import scan_edges
from flink_gpu.formats.heads import TextOptions
from flink_gpu.formats.json_lines import scan_json
from flink_gpu.formats.matrix_market import scan_matrix_market
from flink_gpu.formats.parquet import scan_parquet
from flink_gpu.formats.scan import Scan
from flink_gpu.formats.vectors import scan_vectors
from flink_gpu.formats.whole_files import scan_files
from flink_gpu.operators.bridge import Bridge
from flink_gpu.operators.flow import FileInput, Flow, FlowTable
from flink_gpu.runtime.types import schema_of


def read_edges(t_env: TableEnvironment, path: Any, **options: Any) -> Table:
    """An edge list or N-Triples as `head`, `relation` and `tail`, and any `weight` and `timestamp`."""
    return _read(t_env, "read_edges", scan_edges, path, options)


def read_csv(t_env: TableEnvironment, path: Any, **options: Any) -> Table:
    """Delimited text, with its dialect, header and types worked out from the file."""
    return _read(t_env, "read_csv", scan_csv, path, options)


def read_vectors(t_env: TableEnvironment, path: Any, **options: Any) -> Table:
    """`.npy`, `.fvecs`, word2vec text or delimited columns, as `id` and `vector`."""
    return _read(t_env, "read_vectors", scan_vectors, path, options)


def read_matrix_market(t_env: TableEnvironment, path: Any, **options: Any) -> Table:
    """A Matrix Market file as `row_index`, `column_index` (both from 0) and `entry`."""
    return _read(t_env, "read_matrix_market", scan_matrix_market, path, options)


def read_parquet(t_env: TableEnvironment, path: Any, **options: Any) -> Table:
    """Parquet files. A GPU call that follows reads only the columns that it needs."""
    return _read(t_env, "read_parquet", scan_parquet, path, options)


def read_json(t_env: TableEnvironment, path: Any, **options: Any) -> Table:
    """JSON Lines, with a column for each field. Arrays and objects become ARRAY and ROW."""
    return _read(t_env, "read_json", scan_json, path, options)


def read_files(t_env: TableEnvironment, path: Any, **options: Any) -> Table:
    """Files such as images or documents, a row for each: `path` (STRING) and `content` (BYTES)."""
    return _read(t_env, "read_files", scan_files, path, options)


def _read(
    t_env: TableEnvironment, name: str, make_scan: Callable[..., Scan], path: Any, options: dict[str, Any]
) -> Table:
    known = list(inspect.signature(make_scan).parameters)[1:]
    if known[-1:] == ["text_options"]:
        known[-1:] = inspect.signature(TextOptions).parameters
    if unknown := sorted(options.keys() - set(known)):
        raise UsageError(f"{name} has no option {unknown[0]!r}. Its options are {', '.join(known)}.")
    bridge = Bridge.of(t_env)
    scan = make_scan(path, **options)
    return FlowTable(Flow(bridge, FileInput(scan, schema_of(scan.schema))))
