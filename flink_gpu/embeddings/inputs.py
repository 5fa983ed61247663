"""Checks that run on the client, before a job starts."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from flink_gpu.compute.embeddings.requests import check_edge_columns
from flink_gpu.errors import UsageError
from flink_gpu.storage.paths import AnyPath, Location, is_uri, locate

if TYPE_CHECKING:
    from pyflink.table import Table, TableEnvironment

PathLike = str | os.PathLike[str]


def check_edges(table: Table, argument: str) -> None:
    from flink_gpu.operators.flow import schema_of_table

    check_edge_columns(schema_of_table(table), argument)


def check_nodes(table: Table) -> None:
    from flink_gpu.operators.flow import schema_of_table

    schema = schema_of_table(table)
    if "id" not in schema or not (
        pa.types.is_string(schema["id"].arrow) or pa.types.is_integer(schema["id"].arrow)
    ):
        raise UsageError("nodes needs a column id of strings or integers. Rename or CAST it in a SELECT.")
    if "vector" in schema and not schema["vector"].is_vector:
        raise UsageError(f"Column 'vector' of nodes is {schema['vector'].text}. CAST it to ARRAY<FLOAT>.")


def allows_cpu(t_env: TableEnvironment, device: str | None) -> bool:
    from flink_gpu.operators.bridge import Bridge

    return (device or Bridge.of(t_env).options()["gpu.device"]) == "auto"


def require_batch_mode(t_env: TableEnvironment, action: str) -> None:
    if t_env.get_config().get("execution.runtime-mode", "STREAMING").upper() != "BATCH":
        raise UsageError(
            f"{action} sorts the edges, which Flink does only in batch mode. Use gpu.environment() without "
            "streaming; a table that is persisted under a name can be opened there."
        )


def listed(tables: Any) -> list[Any]:
    """One table may stand for a list of one."""
    return list(tables) if isinstance(tables, list | tuple) else [tables]


def model_path(path: Location, argument: str) -> AnyPath:
    if path == "":
        raise UsageError(f"{argument} is empty. Give a path or a URI.")
    return locate(path, argument)


def graph_path(path: PathLike, argument: str) -> Path:
    if is_uri(path):
        raise UsageError(
            f"{argument} must be a local or mounted path, not a URI: a preprocessed graph is mapped into "
            "memory. The model that is trained on it may go to a URI."
        )
    return Path(str(model_path(path, argument)))
