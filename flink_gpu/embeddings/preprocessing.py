"""`preprocess`: Flink jobs that turn named edges into a partitioned graph.

Workers hash names to keys. Flink aggregates the names and sorts the edges into buckets, spilling to disk
as it needs to. One worker then reads both in order and writes the files, a partition at a time.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING

from flink_gpu.compute.embeddings import folder as folders
from flink_gpu.compute.embeddings import ranks
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.partitioned import rows
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.compute.embeddings.partitioned.placement import partitions_for, row_bytes
from flink_gpu.embeddings.arguments import (
    PathLike,
    check_edges,
    check_nodes,
    graph_path,
    listed,
    require_batch_mode,
)
from flink_gpu.embeddings.scratch import Scratch, derive, snapshot
from flink_gpu.embeddings.splitting import split_table
from flink_gpu.errors import UsageError

if TYPE_CHECKING:
    from pyflink.table import Table, TableEnvironment

Partitions = int | Callable[[int], int]
"""A number, or a function of the number of entities."""

_NAMES = ("head", "relation", "tail")
_KEY = "BIGINT NOT NULL"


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
    from pyflink.table.expressions import col

    from flink_gpu.operators.flow import bridge_of, manifest_of, schema_of_table
    from flink_gpu.operators.gang import run_gang

    held_out = [("test", test) for test in tests] + (
        [] if validation is None else [("validation", validation)]
    )
    with ExitStack() as sources:
        # These are read twice.
        edges = sources.enter_context(snapshot(edges, unless_files=True))
        nodes = None if nodes is None else sources.enter_context(snapshot(nodes, unless_files=True))
        for salt in itertools.count():
            with ExitStack() as stack:
                inputs = {"names": stack.enter_context(snapshot(_sorted_names(edges, nodes, salt)))}
                names = manifest_of(inputs["names"])
                assert names is not None
                count = partitions(names.rows) if callable(partitions) else partitions
                placed = _sorted_edges([("train", edges), *held_out], count, salt)
                inputs["edges"] = stack.enter_context(snapshot(placed))
                if nodes is not None and "vector" in schema_of_table(nodes):
                    columns = {"key": _KEY, "vector": "ARRAY<FLOAT>"}
                    features = derive(nodes, rows.feature_rows, ("id", "vector"), columns, salt)
                    inputs["features"] = stack.enter_context(snapshot(features.order_by(col("key"))))
                body = partial(ranks.write_graph, path=path, partitions=count, salt=salt)
                result = run_gang(
                    body, name="embeddings.preprocess", inputs=inputs, workers=1, device="cpu", restarts=0
                )
            if result.values[0]:
                break
    return Graph(bridge_of(edges).t_env, path)


def _sorted_names(edges: Table, nodes: Table | None, salt: int) -> Table:
    from pyflink.table.expressions import col

    columns = {"key": _KEY, "name": "STRING NOT NULL", "degree": _KEY}
    names = derive(edges, rows.name_rows, _NAMES, columns, salt)
    if nodes is not None:
        names = names.union_all(derive(nodes, rows.node_rows, ("id",), columns, salt))
    key, name = col("key"), col("name")
    return names.group_by(key, name).select(key, name, col("degree").sum.alias("degree")).order_by(key)


def _sorted_edges(splits: Sequence[tuple[str, Table]], partitions: int, salt: int) -> Table:
    from pyflink.table.expressions import col

    from flink_gpu.operators.flow import schema_of_table

    is_weighted = "weight" in schema_of_table(splits[0][1])
    columns = dict.fromkeys(("place", *_NAMES), _KEY) | ({"weight": "DOUBLE NOT NULL"} if is_weighted else {})
    parts = [
        derive(table, rows.edge_rows, (*_NAMES, "weight"), columns, split, partitions, salt, is_weighted)
        for split, table in splits
    ]
    return reduce(lambda rest, part: rest.union_all(part), parts).order_by(col("place"))
