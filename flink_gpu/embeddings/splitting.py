"""`split`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa
from pyflink.table import Table
from pyflink.table.expressions import col, lit

from flink_gpu.checks import check_seed
from flink_gpu.compute.embeddings import splitting
from flink_gpu.compute.embeddings.edges import NAME_COLUMNS
from flink_gpu.embeddings.inputs import check_edges
from flink_gpu.embeddings.scratch import snapshot
from flink_gpu.errors import UsageError
from flink_gpu.operators.flow import bridge_of, manifest_of, schema_of_table
from flink_gpu.operators.interchange import from_arrow
from flink_gpu.operators.mapping import flat_map_batches, map_batches
from flink_gpu.operators.persistence import persist
from flink_gpu.storage.table_rows import StoredRows

# Below this, starting two jobs would take longer than the work.
_MOST_BYTES_ON_THE_CLIENT = 32 << 20
_KEY = "BIGINT NOT NULL"


def split(
    edges: Table, ratios: Sequence[float] = (0.9, 0.05, 0.05), *, seed: int = 0
) -> tuple[Table, Table, Table]:
    """Split edges into training, validation and test tables, now.

    Copies of an edge and its reverse stay together, and every name keeps a training edge. The rows' order
    does not matter.
    """
    return split_table(edges, ratios, seed)[0]


def split_table(
    edges: Table, ratios: Sequence[float], seed: int
) -> tuple[tuple[Table, Table, Table], list[Table]]:
    """The three parts, and the persisted tables that hold their rows."""
    t_env = bridge_of(edges).t_env
    check_edges(edges, "edges")
    splitting.check_ratios(ratios)
    seed = check_seed(seed)
    with snapshot(edges) as edges:
        manifest = manifest_of(edges)
        assert manifest is not None
        if manifest.bytes <= _MOST_BYTES_ON_THE_CLIENT:
            parts = splitting.split_edges(StoredRows(manifest).to_arrow(), ratios, seed)
            training, validation, test = (from_arrow(t_env, part) for part in parts)
            return (training, validation, test), [training, validation, test]
        if t_env.get_config().get("execution.runtime-mode", "STREAMING").upper() != "BATCH":
            raise UsageError(
                "Splitting a large table sorts the edges, which Flink does only in batch mode. Use "
                "gpu.environment() without streaming. A table persisted under a name can be opened there."
            )
        marked = _marked(edges, ratios, seed)
    columns = {name: type_.text for name, type_ in schema_of_table(edges).items()}
    training, validation, test = (
        _derive(marked, splitting.part_rows, tuple(schema_of_table(marked)), columns, part)
        for part in range(3)
    )
    return (training, validation, test), [marked]


def _marked(edges: Table, ratios: Sequence[float], seed: int) -> Table:
    """The edges, persisted, with a last column that is the part of those that are held out."""
    draws = _derive(edges, splitting.draw_rows, NAME_COLUMNS, {"draw": _KEY}, seed)
    least = _derive(edges, splitting.anchor_rows, NAME_COLUMNS, {"key": _KEY, "draw": _KEY}, seed)
    anchors = least.group_by(col("key")).select(col("draw").min.alias("draw"), lit(1).alias("is_anchor"))
    both = draws.select(col("draw"), lit(0).alias("is_anchor")).union_all(anchors)
    distinct = both.group_by(col("draw")).select(col("draw"), col("is_anchor").max.alias("is_anchor"))
    with snapshot(distinct.order_by(col("draw").desc)) as ranked:
        manifest = manifest_of(ranked)
        assert manifest is not None
        bounds = splitting.least_draws(StoredRows(manifest).arrow(), manifest.rows, ratios)
        held = _derive(
            ranked, splitting.held_rows, ("draw", "is_anchor"), {"_held": _KEY, "_part": "INT"}, *bounds
        )
        drawn = _derive(edges, splitting.draw_rows, NAME_COLUMNS, {"_draw": _KEY}, seed, keep_columns=True)
        joined = drawn.left_outer_join(held, col("_draw") == col("_held"))
        return persist(joined.drop_columns(col("_draw"), col("_held")), level="disk")


def _derive(
    table: Table,
    make: Callable[..., pa.Table],
    inputs: Sequence[str],
    outputs: Mapping[str, str],
    *arguments: Any,
    keep_columns: bool = False,
) -> Table:
    """The rows that `make(batch, *arguments)` gives for batches of those `inputs` that the table has."""
    present = [name for name in inputs if name in schema_of_table(table)]

    def stage(*arrays: pa.Array) -> dict[str, pa.Array]:
        made = make(pa.table(dict(zip(present, arrays, strict=True))), *arguments)
        return {name: column.combine_chunks() for name, column in zip(outputs, made.columns, strict=True)}

    stage.__name__ = make.__name__
    mapper = map_batches if keep_columns else flat_map_batches
    return mapper(table, stage, inputs=present, outputs=outputs, library="arrow", device="cpu")
