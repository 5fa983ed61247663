"""A partitioned graph from Arrow tables, without Flink. The tests use it too."""

from pathlib import Path

import pyarrow as pa

from flink_gpu.compute.embeddings.partitioned import keyed_rows
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.compute.embeddings.partitioned.preprocessing import GraphSource, Partitions, Read, write_graph
from flink_gpu.distributed.collectives import Group


def preprocess_arrow(
    edges: pa.Table,
    path: Path,
    partitions: Partitions,
    *,
    validation: pa.Table | None = None,
    test: pa.Table | None = None,
    nodes: pa.Table | None = None,
    salt: int = 0,
) -> PartitionedGraph:
    """The graph of tables that this process holds."""

    def read(table: pa.Table | None) -> Read:
        return lambda: () if table is None else keyed_rows.in_batches([table])

    held_out = [("validation", read(validation)), ("test", read(test))]
    has_features = nodes is not None and "vector" in nodes.column_names
    source = GraphSource(read(edges), held_out, read(nodes), "weight" in edges.column_names, has_features)
    write_graph(Group(), path, source, partitions, salt)
    return PartitionedGraph(path)
