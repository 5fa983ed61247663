"""`preprocess`: a gang that turns named edges into a partitioned graph."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from pyflink.table import Table, TableEnvironment

from flink_gpu.checks import check_local_path
from flink_gpu.compute.embeddings import jobs
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.edges import EDGE_COLUMNS, NODE_COLUMNS
from flink_gpu.compute.embeddings.evaluation import nothing_to_rank
from flink_gpu.compute.embeddings.partitioned.graph import GRAPH, PartitionedGraph
from flink_gpu.compute.embeddings.partitioned.placement import partitions_for
from flink_gpu.compute.embeddings.partitioned.preprocessing import Partitions
from flink_gpu.embeddings.inputs import graph_tables
from flink_gpu.embeddings.scratch import Scratch, snapshot
from flink_gpu.embeddings.splitting import split_table
from flink_gpu.errors import UsageError
from flink_gpu.operators.algorithms import narrowed
from flink_gpu.operators.bridge import Bridge
from flink_gpu.operators.flow import bridge_of, common_bridge, manifest_of, schema_of_table
from flink_gpu.operators.gang import run_gang
from flink_gpu.operators.persistence import unpersist
from flink_gpu.storage.manifests import Manifest

# A rank is only worth its start for this many rows.
_ROWS_PER_RANK = 1 << 20
ChoosePartitions = Callable[[Mapping[str, Manifest]], Partitions]
"""Given the tables, once they have been run."""


class Graph:
    """A preprocessed graph in a folder, for `train` and `Model.evaluate`."""

    def __init__(self, t_env: TableEnvironment, folder: Path) -> None:
        self.t_env, self.folder = t_env, folder
        self.stored = stored = PartitionedGraph(folder)
        self.partitions, self.entities = stored.partitions, stored.entities
        self.relations = len(stored.relations)
        self.edges = stored.edge_counts
        """How many edges "train", "validation" and "test" have."""
        self.unseen = stored.unseen
        """How many more were left out, because no training edge has one of their names."""

    def __repr__(self) -> str:
        return (
            f"<graph: {self.entities:,} entities in {self.partitions} partitions, "
            f"{self.relations:,} relations, {self.edges['train']:,} training edges>"
        )


def preprocess(
    edges: Table,
    output: str | os.PathLike[str],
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
    config = TrainingConfig(partitions=partitions, seed=seed)
    if split is not None and (validation is not None or test is not None):
        raise UsageError("split holds out edges itself. Leave out either it, or validation and test.")
    if split is None and seed:
        raise UsageError("seed only draws a split. Pass split, or leave out seed.")
    path = Path(check_local_path(output, "output"))
    graph_tables(edges, validation, [] if test is None else [test], nodes=nodes)
    GRAPH.at(path).prepare()
    with ExitStack() as stack:
        if split is not None:
            (edges, validation, test), persisted = split_table(edges, split, seed)
            for table in persisted:
                stack.callback(unpersist, table)
        count = config.partitions or partial(partitions_for, row_bytes=config.row_bytes)
        tables = graph_tables(edges, validation, [] if test is None else [test], nodes=nodes)
        return _write(path, tables, lambda _: count)


def load_graph(t_env: TableEnvironment, folder: str | os.PathLike[str]) -> Graph:
    """The graph that `preprocess` left in `folder`. Jobs on it run in `t_env`."""
    return Graph(Bridge.of(t_env).t_env, Path(check_local_path(folder, "folder")))


def temporary_graph(tables: Mapping[str, Table], choose: ChoosePartitions, scratch: Scratch) -> Graph:
    """The graph of what `graph_tables` gave, in the persist folder."""
    if not isinstance(path := scratch.folder(bridge_of(tables["edges"]).t_env), Path):
        raise UsageError(
            "A partitioned graph needs a local or mounted folder, and gpu.persist.dir is a URI. Call "
            "embeddings.preprocess with such a folder, and train on the graph that it returns."
        )
    GRAPH.at(path).prepare()
    graph = _write(path, tables, choose)
    if "validation" in tables and not graph.stored.validates:
        raise nothing_to_rank(0)
    return graph


def _write(path: Path, tables: Mapping[str, Table], choose: ChoosePartitions) -> Graph:
    bridge, inputs = common_bridge(tables.values()), {}
    with ExitStack() as stack:
        for name, table in tables.items():
            read = (NODE_COLUMNS if name == "nodes" else EDGE_COLUMNS).keys() & schema_of_table(table)
            inputs[name] = stack.enter_context(snapshot(narrowed(table, sorted(read))))
        manifests = {name: manifest for name, table in inputs.items() if (manifest := manifest_of(table))}
        rows = sum(manifest.rows for manifest in manifests.values())
        workers = min(bridge.parallelism(), max(1, rows // _ROWS_PER_RANK))
        if workers > 1 and (slots := bridge.jobs().freeSlots()) is not None:
            workers = max(1, min(workers, slots))
        body = partial(jobs.write_graph, path=path, partitions=choose(manifests))
        with GRAPH.at(path).tidied_on_failure():
            run_gang(body, name="embeddings.preprocess", inputs=inputs, workers=workers, device="cpu")
    return Graph(bridge.t_env, path)
