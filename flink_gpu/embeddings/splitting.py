"""`split`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from flink_gpu.compute.embeddings import splitting
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.embeddings.inputs import check_edges, require_batch_mode
from flink_gpu.embeddings.scratch import derive, snapshot
from flink_gpu.storage.table_rows import StoredRows

if TYPE_CHECKING:
    from pyflink.table import Table

# Below this, starting two jobs would take longer than the work.
_MOST_BYTES_ON_THE_CLIENT = 32 << 20
_NAMES = ("head", "relation", "tail")
_KEY = "BIGINT NOT NULL"


def split(
    edges: Table, ratios: Sequence[float] = (0.9, 0.05, 0.05), *, seed: int = 0
) -> tuple[Table, Table, Table]:
    """Split edges into training, validation and test tables, now.

    Copies of an edge stay together, and every name keeps a training edge. The rows' order does not matter.
    """
    return split_table(edges, ratios, seed)[0]


def split_table(
    edges: Table, ratios: Sequence[float], seed: int
) -> tuple[tuple[Table, Table, Table], list[Table]]:
    """The three parts, and the persisted tables that hold their rows."""
    from flink_gpu.operators.flow import bridge_of, manifest_of, schema_of_table
    from flink_gpu.operators.interchange import from_arrow

    t_env = bridge_of(edges).t_env
    check_edges(edges, "edges")
    splitting.check_ratios(ratios)
    seed = TrainingConfig(seed=seed).seed
    with snapshot(edges) as edges:
        manifest = manifest_of(edges)
        assert manifest is not None
        if manifest.bytes <= _MOST_BYTES_ON_THE_CLIENT:
            parts = splitting.split_edges(StoredRows(manifest).to_arrow(), ratios, seed)
            training, validation, test = (from_arrow(t_env, part) for part in parts)
            return (training, validation, test), [training, validation, test]
        require_batch_mode(t_env, "Splitting a large table")
        marked = _marked(edges, ratios, seed)
    columns = {name: type_.text for name, type_ in schema_of_table(edges).items()}
    training, validation, test = (
        derive(marked, splitting.part_rows, tuple(schema_of_table(marked)), columns, part)
        for part in range(3)
    )
    return (training, validation, test), [marked]


def _marked(edges: Table, ratios: Sequence[float], seed: int) -> Table:
    """The edges, persisted, with a last column that is the part of those that are held out."""
    from pyflink.table.expressions import col, lit

    from flink_gpu.operators.flow import manifest_of
    from flink_gpu.operators.persistence import persist

    draws = derive(edges, splitting.draw_rows, _NAMES, {"draw": _KEY}, seed)
    least = derive(edges, splitting.anchor_rows, _NAMES, {"key": _KEY, "draw": _KEY}, seed)
    anchors = least.group_by(col("key")).select(col("draw").min.alias("draw"), lit(1).alias("is_anchor"))
    both = draws.select(col("draw"), lit(0).alias("is_anchor")).union_all(anchors)
    distinct = both.group_by(col("draw")).select(col("draw"), col("is_anchor").max.alias("is_anchor"))
    with snapshot(distinct.order_by(col("draw").desc)) as ranked:
        manifest = manifest_of(ranked)
        assert manifest is not None
        bounds = splitting.least_draws(StoredRows(manifest).arrow(), manifest.rows, ratios)
        held = derive(
            ranked, splitting.held_rows, ("draw", "is_anchor"), {"_held": _KEY, "_part": "INT"}, *bounds
        )
        drawn = derive(edges, splitting.draw_rows, _NAMES, {"_draw": _KEY}, seed, keep_columns=True)
        joined = drawn.left_outer_join(held, col("_draw") == col("_held"))
        return persist(joined.drop_columns(col("_draw"), col("_held")), level="disk")
