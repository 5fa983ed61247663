"""`flink-gpu embed preprocess`, and how the `embed` commands read edges without holding them."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import flink_gpu as gpu
from flink_gpu.cli import embed_nodes
from flink_gpu.cli.embed_options import ConfigFile
from flink_gpu.cli.flink_options import Cluster, FlinkOptions, environment
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.errors import UsageError

if TYPE_CHECKING:
    import pyarrow as pa
    from pyflink.table import Table, TableEnvironment

Pieces = Callable[[], Iterable["pa.Table"]]
Columns = Annotated[
    str | None,
    typer.Option(help="The files' columns, such as head,tail,relation; - skips one. Unset, detected."),
]
Split = Annotated[str | None, typer.Option(help="Hold out data by ratios, such as 0.9,0.05,0.05.")]
Features = Annotated[str | None, typer.Option(help="A file of nodes, each with a vector, for an encoder.")]
Parallelism = Annotated[int, typer.Option(min=1, help="Subtasks that read and preprocess the edges.")]


def preprocess(
    edges: Annotated[str, typer.Argument(help="A file of edges.")],
    output: Annotated[str, typer.Option(help="Folder for the graph, which `embed train` then takes.")],
    validation: Annotated[str | None, typer.Option(help="Edges to rank after each epoch.")] = None,
    test: Annotated[str | None, typer.Option(help="Edges to rank at the end.")] = None,
    split: Split = None,
    seed: Annotated[int, typer.Option(help="Seed of that split.")] = 0,
    features: Features = None,
    partitions: Annotated[int | None, typer.Option(help="Parts that the entities are cut into.")] = None,
    columns: Columns = None,
    parallelism: Parallelism = 1,
    cluster: Cluster = None,
    options: FlinkOptions = None,
    config: ConfigFile = None,
) -> None:
    """Turn edges into a partitioned graph in Flink jobs, once for any number of training runs."""
    TrainingConfig(partitions=partitions, seed=seed)
    shares = ratios(split, validation, test)
    paths = {
        name: path for name, path in (("edges", edges), ("validation", validation), ("test", test)) if path
    }
    for path in paths.values():
        scan(path, columns)
    t_env = environment(parallelism, cluster, options)
    graph = gpu.embeddings.preprocess(
        output=output,
        split=shares,
        seed=seed,
        nodes=None if features is None else embed_nodes.read_features(t_env, features),
        partitions=partitions,
        **{name: table(t_env, path, columns) for name, path in paths.items()},
    )
    typer.echo(f"Graph:  {Path(output)}")
    typer.echo(
        f"{graph.entities:,} entities in {graph.partitions} partitions, and {graph.relations:,} relations"
    )
    for name, count in graph.edges.items():
        unseen = (
            f"; {graph.unseen[name]:,} more have a name that training lacks" if graph.unseen[name] else ""
        )
        typer.echo(f"{name}: {count:,} edges{unseen}")


def is_graph(path: str) -> bool:
    return (Path(path) / "graph.json").is_file()


def scan(path: str, columns: str | None) -> Any:
    """Plan the reading of a file, which finds most faults before a JVM has started."""
    from flink_gpu.formats.edges import scan_edges

    return scan_edges(path, columns=_roles(columns))


def table(t_env: "TableEnvironment", path: str, columns: str | None) -> "Table":
    return gpu.read_edges(t_env, path, columns=_roles(columns))


def pieces(path: str, columns: str | None) -> Pieces:
    """A file's edges, for this process to read as often as it needs."""
    import pyarrow as pa

    plan = scan(path, columns)
    return lambda: (pa.Table.from_batches([batch]) for part in plan.splits for batch in plan.read(part))


def graph_pieces(path: str) -> tuple[dict[str, Pieces], int]:
    """Each split of a preprocessed graph, and how many test edges it left out."""
    from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph

    graph = PartitionedGraph(Path(path))
    return {split: partial(graph.named_edges, split) for split in graph.edge_counts}, graph.unseen["test"]


def batches(edges: "Table") -> "Iterator[pa.RecordBatch]":
    """A table's rows, a block at a time, and first its columns in a batch without rows."""
    import pyarrow as pa

    from flink_gpu.operators.persistence import blocks_of
    from flink_gpu.runtime.types import arrow_schema
    from flink_gpu.storage.table_rows import StoredRows

    with blocks_of(edges, "disk") as manifest:
        yield pa.RecordBatch.from_pylist([], arrow_schema(manifest.schema))
        yield from StoredRows(manifest).arrow()


def ratios(split: str | None, validation: str | None, test: str | None) -> list[float] | None:
    if split is not None and (validation or test):
        raise UsageError("--split holds out data itself. Leave out either it, or --validation and --test.")
    try:
        return None if split is None else [float(part) for part in split.split(",")]
    except ValueError:
        raise UsageError(f"--split takes three ratios, such as 0.9,0.05,0.05, not {split!r}.") from None


def _roles(columns: str | None) -> list[str | None] | None:
    if columns is None:
        return None
    return [None if role == "-" else role for role in columns.replace(" ", "").split(",")]
