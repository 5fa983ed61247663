"""`preprocess`: a gang that turns named edges into a partitioned graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from flink_gpu.compute.embeddings import jobs
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.compute.embeddings.partitioned.placement import partitions_for, row_bytes
from flink_gpu.compute.embeddings.partitioned.preprocessing import Partitions
from flink_gpu.embeddings.inputs import (
    PathLike,
    check_edges,
    check_nodes,
    graph_path,
    listed,
    require_batch_mode,
)
from flink_gpu.embeddings.scratch import Scratch, snapshot
from flink_gpu.embeddings.splitting import split_table
from flink_gpu.errors import UsageError
from flink_gpu.storage import part_folders as folders

if TYPE_CHECKING:
    from pyflink.table import Table, TableEnvironment

# A rank is only worth its start for this many rows.
_ROWS_PER_RANK = 1 << 20


class Graph:
    """A preprocessed graph in a folder, for `train` and `Model.evaluate`."""

    def __init__(self, t_env: TableEnvironment, folder: Path) -> None:
        self.t_env, self.folder = t_env, folder
        self.stored = stored = PartitionedGraph(folder)
        self.partitions, self.entities, self.relations = (
            stored.partitions,
            stored.entities,
            len(stored.relations),
        )
        self.edges = stored.edge_counts
        """How many edges "train", "validation" and "test" have."""
        self.unseen = stored.unseen
        """How many more were left out, because no training edge has one of their names."""

    def __repr__(self) -> str:
        return (
            f"<graph: {self.entities:,} entities in {self.partitions} partitions, "
            f"{self.relations:,} relations, {self.edges['train']:,} training edges>"
        )

    @property
    def validates(self) -> bool:
        return bool(self.edges["validation"] or self.unseen["validation"])


def preprocess(
    edges: Table,
    output: PathLike,
    *,
    validation: Table | None = None,
    test: Table | None = None,
    split: Sequence[float] | None = None,
    nodes: Table | None = None,
    partitions: int | None = None,
    seed: int = 0,
) -> Graph:
    """Give names dense ids, count their degrees and sort the edges into buckets, now, for any number of runs.

    Args:
        output: A folder that the client and every TaskManager share. A graph that is there is replaced.
        split: Ratios by which to hold out validation and test edges, drawn with `seed`, as `split` does.
        nodes: A column `id` of further entities, which need no edge, and optionally features as `vector`.
        partitions: Unset, enough for a few to fit in memory at the default `dim`.
    """
    from flink_gpu.operators.persistence import unpersist

    config = TrainingConfig(partitions=partitions, seed=seed)
    if split is not None and (validation is not None or test is not None):
        raise UsageError("split holds out edges itself. Leave out either it, or validation and test.")
    if split is None and seed:
        raise UsageError("seed only draws a split. Pass split, or leave out seed.")
    path = graph_path(output, "output")
    _check(edges, validation, [] if test is None else [test], nodes)
    folders.prepare(path, folders.GRAPH)
    with ExitStack() as stack:
        if split is not None:
            (edges, validation, test), persisted = split_table(edges, split, seed)
            for table in persisted:
                stack.callback(unpersist, table)
        count = config.partitions or partial(partitions_for, row_bytes=row_bytes(config))
        return _write(path, edges, validation, [] if test is None else [test], nodes, count)


def load_graph(t_env: TableEnvironment, folder: PathLike) -> Graph:
    """The graph that `preprocess` left in `folder`. Jobs on it run in `t_env`."""
    from flink_gpu.operators.bridge import Bridge

    return Graph(Bridge.of(t_env).t_env, graph_path(folder, "folder"))


@contextmanager
def temporary_graph(
    edges: Table,
    *,
    validation: Table | None = None,
    test: Table | Sequence[Table] = (),
    nodes: Table | None = None,
    partitions: Partitions,
) -> Iterator[Graph]:
    """A graph in the persist folder, for as long as the block runs."""
    from flink_gpu.operators.flow import bridge_of

    _check(edges, validation, listed(test), nodes)
    with Scratch(bridge_of(edges).t_env) as scratch:
        path = scratch.folder()
        folders.prepare(path, folders.GRAPH)
        yield _write(path, edges, validation, listed(test), nodes, partitions)


def _check(edges: Table, validation: Table | None, tests: Sequence[Table], nodes: Table | None) -> None:
    from flink_gpu.operators.flow import bridge_of

    require_batch_mode(bridge_of(edges).t_env, "Partitioning a graph")
    named = [
        ("edges", edges),
        ("validation", validation),
        ("nodes", nodes),
        *(("test", test) for test in tests),
    ]
    for name, table in named:
        if table is not None or name == "edges":
            if bridge_of(table) is not bridge_of(edges):
                raise UsageError("The tables belong to different environments. Make them all from one.")
            check_nodes(table) if name == "nodes" else check_edges(table, name)


def _write(
    path: Path,
    edges: Table,
    validation: Table | None,
    tests: Sequence[Table],
    nodes: Table | None,
    partitions: Partitions,
) -> Graph:
    from flink_gpu.operators.flow import bridge_of, manifest_of
    from flink_gpu.operators.gang import run_gang

    bridge = bridge_of(edges)
    tables = {"edges": edges, "validation": validation, "nodes": nodes}
    tables |= {f"test[{index}]": test for index, test in enumerate(tests)}
    with ExitStack() as stack:
        inputs = {
            name: stack.enter_context(snapshot(_only_read_columns(table, name)))
            for name, table in tables.items()
            if table is not None
        }
        rows = sum(manifest.rows for table in inputs.values() if (manifest := manifest_of(table)))
        workers = min(bridge.parallelism(), max(1, rows // _ROWS_PER_RANK))
        if workers > 1 and (slots := bridge.jobs().freeSlots()) is not None:
            workers = max(1, min(workers, slots))
        body = partial(jobs.write_graph, path=path, partitions=partitions)
        try:
            run_gang(
                body, name="embeddings.preprocess", inputs=inputs, workers=workers, device="cpu", restarts=0
            )
        except BaseException:
            folders.tidy(path, folders.GRAPH)
            raise
    return Graph(bridge.t_env, path)


def _only_read_columns(table: Table, role: str) -> Table:
    from flink_gpu.operators.algorithms import narrowed
    from flink_gpu.operators.flow import schema_of_table

    read = ("id", "vector") if role == "nodes" else ("head", "relation", "tail", "weight")
    return narrowed(table, [name for name in read if name in schema_of_table(table)])
