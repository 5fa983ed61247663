"""What a gang's rank does for `embeddings.preprocess`, `train` and `evaluate`."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from flink_gpu.checks import describe_size
from flink_gpu.compute.embeddings import judging, model_files, trainer
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.edges import NAME_COLUMNS, EdgeSource, Vocabulary, name_columns
from flink_gpu.compute.embeddings.evaluation import tile_bytes
from flink_gpu.compute.embeddings.metrics import Metrics
from flink_gpu.compute.embeddings.model import Embeddings, Trained
from flink_gpu.compute.embeddings.partitioned import preprocessing
from flink_gpu.compute.embeddings.partitioned import trainer as partitioned_trainer
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.compute.embeddings.partitioned.keyed_rows import in_batches
from flink_gpu.compute.embeddings.partitioned.placement import Budget
from flink_gpu.compute.fitting.fallback import falling_back
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.distributed.gang import Gang
from flink_gpu.errors import StorageError
from flink_gpu.runtime import memory
from flink_gpu.storage.table_rows import StoredRows

# Reading edges whole takes several times their size in Arrow.
_MOST_BYTES_READ_WHOLE, _READING_OVERHEAD = 512 << 20, 4
# For each edge: its place and three keys while it is sorted, and its three numbers afterwards.
_PREPROCESSING_BYTES = 44


def write_graph(gang: Gang, *, path: Path, partitions: preprocessing.Partitions) -> None:
    """Write the graph of the inputs "edges", "nodes" and "validation". Any other holds test edges."""
    others: dict[str, StoredRows] = dict(gang.inputs)
    training, nodes = others.pop("edges"), others.pop("nodes", None)
    if not path.is_dir():
        raise StorageError(f"A TaskManager cannot see {path}. On a cluster, use a folder that all share.")
    needed = _PREPROCESSING_BYTES * sum(rows.total_rows for rows in (training, *others.values()))
    if gang.rank == 0 and needed > (free := shutil.disk_usage(path).free):
        raise StorageError(
            f"The graph needs {describe_size(needed)} in {path}, which has {describe_size(free)} free. "
            "Free some space, or choose a folder on a larger disk."
        )

    def read(rows: StoredRows, *columns: str) -> preprocessing.Read:
        return lambda: in_batches(rows.arrow([column for column in columns if column in rows.schema]))

    source = preprocessing.GraphSource(
        read(training, *NAME_COLUMNS, "weight"),
        [
            (name if name == "validation" else "test", read(rows, *NAME_COLUMNS))
            for name, rows in others.items()
        ],
        tuple if nodes is None else read(nodes, "id", "vector"),
        is_weighted="weight" in training.schema,
        has_features=nodes is not None and "vector" in nodes.schema,
    )
    preprocessing.write_graph(gang.group, path, source, partitions)


def train_whole(
    gang: Gang, request: TrainingRequest, config: TrainingConfig, module: torch.nn.Module | None
) -> Embeddings | None:
    """Train the whole graph in memory, or return None where it must be partitioned."""
    with budgeted(gang, config) as budget:
        size = sum(rows.manifest.bytes for rows in gang.inputs.values())
        if size > min(_MOST_BYTES_READ_WHOLE, budget.host // _READING_OVERHEAD):
            return None
        edges = _edges(gang.inputs["edges"], "weight")
        if edges.num_rows and not _fits(edges, config, budget):
            return None
        validation = _edges(gang.inputs["validation"]) if "validation" in gang.inputs else None
        known = [_edges(rows) for name, rows in gang.inputs.items() if name.startswith("known")]
        return trainer.train(
            edges, config, gang.device, request.on(gang), validation=validation, known=known, module=module
        )


def train_partitioned(
    gang: Gang, request: TrainingRequest, graph: Path, config: TrainingConfig, module: torch.nn.Module | None
) -> None:
    with budgeted(gang, config) as budget:
        stored, here = PartitionedGraph(graph), request.on(gang)
        partitioned_trainer.train(
            stored, config, gang.device, here, group=gang.group, budget=budget, module=module
        )


def evaluate(gang: Gang, model: Trained, graph: Path | None, **options: Any) -> Metrics:
    """Rank the input "test", or `graph`'s test edges. All other inputs and splits are known edges."""
    sources: dict[str, EdgeSource] = {name: partial(read_pieces, rows) for name, rows in gang.inputs.items()}
    if graph is not None:
        stored = PartitionedGraph(graph)
        sources |= {split: partial(stored.named_edges, split) for split in stored.edge_counts}
    test = sources.pop("test")
    with falling_back(gang, "the embeddings"):
        return judging.evaluate(model.to(gang.device), test, sources.values(), **options)


@contextmanager
def budgeted(gang: Gang, config: TrainingConfig) -> Iterator[Budget]:
    """This rank's share of its machine and its device, for a block that may fall back. All ranks call it."""
    own = os.uname().nodename, str(gang.placement)
    places = gang.group.all_gather_objects(own)
    limit = None
    if gang.placement.is_accelerator:
        limit = memory.apply_limit(gang.placement, gang.options["gpu.memory.limit"])
    neighbours = sum(machine == own[0] for machine, _ in places)
    # A budget or placement that was asked for is not set aside.
    with falling_back(gang, "the embeddings", is_pinned=bool(config.device_budget or config.placement)):
        yield Budget.of(config, gang.device, neighbours, limit, places.count(own))


def read_pieces(rows: StoredRows) -> Iterator[pa.Table]:
    """A persisted table's edges, a block at a time."""
    for batch in rows.arrow([column for column in NAME_COLUMNS if column in rows.schema]):
        yield pa.Table.from_batches([batch])


def _edges(rows: StoredRows, *more_columns: str) -> pa.Table:
    return rows.to_arrow([column for column in (*NAME_COLUMNS, *more_columns) if column in rows.schema])


def _fits(edges: pa.Table, config: TrainingConfig, budget: Budget) -> bool:
    """Whether the graph can train whole, and its model is small enough to travel to the client."""

    def fits(entities: int) -> bool:
        needed = trainer.bytes_needed(config.for_graph(entities, len(edges)), entities, len(edges))
        needed += tile_bytes(budget.device)
        can_travel = 4 * config.dim * entities <= model_files.LARGEST_IN_MEMORY
        return can_travel and needed <= (budget.device or budget.host)

    return fits(2 * len(edges)) or fits(len(Vocabulary.of(*name_columns(edges)[::2])))
