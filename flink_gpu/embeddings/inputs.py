"""Checking the tables of a graph on the client, before a job starts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pyflink.table import Table

from flink_gpu.checks import check_columns
from flink_gpu.compute.embeddings.edges import LABEL_COLUMNS, NODE_COLUMNS
from flink_gpu.compute.embeddings.requests import check_edge_columns
from flink_gpu.operators.flow import common_bridge, schema_of_table


def check_edges(table: Table, argument: str) -> None:
    check_edge_columns(schema_of_table(table), argument)


def graph_tables(
    edges: Table, validation: Table | None = None, known: Any = (), **nodes: Table | None
) -> dict[str, Table]:
    """The checked tables, as "edges", "validation", "known[0]" onwards, and "nodes".

    The keyword for the last is the user's: `features`, which must have vectors, or `nodes`.
    """
    tables = {"edges": edges} if validation is None else {"edges": edges, "validation": validation}
    tables |= {f"known[{index}]": table for index, table in enumerate(listed(known))}
    common_bridge([*tables.values(), *(table for table in nodes.values() if table is not None)])
    for name, table in tables.items():
        check_edges(table, name)
    for name, table in nodes.items():
        if table is not None:
            check_columns(schema_of_table(table), name, NODE_COLUMNS, ["vector"] * (name == "nodes"))
            tables["nodes"] = table
    return tables


def check_labels(tables: Mapping[str, Table]) -> None:
    common_bridge(tables.values())
    for name, table in tables.items():
        check_columns(schema_of_table(table), name, LABEL_COLUMNS)


def listed(tables: Any) -> list[Any]:
    """One table may stand for a list of one."""
    return list(tables) if isinstance(tables, list | tuple) else [tables]
