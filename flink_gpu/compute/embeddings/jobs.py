"""What a gang's rank does for `embeddings.preprocess`, `train` and `evaluate`."""

from __future__ import annotations

import dataclasses
import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import torch

from flink_gpu.compute.embeddings import model_files, trainer
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.edges import EdgeSource, Vocabulary, name_columns
from flink_gpu.compute.embeddings.epochs import Emit
from flink_gpu.compute.embeddings.evaluation import Metrics, tile_bytes
from flink_gpu.compute.embeddings.model import Embeddings, Trained
from flink_gpu.compute.embeddings.partitioned import preprocessing
from flink_gpu.compute.embeddings.partitioned import trainer as partitioned_trainer
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.compute.embeddings.partitioned.keyed_rows import in_batches
from flink_gpu.compute.embeddings.partitioned.model import StoredEmbeddings
from flink_gpu.compute.embeddings.partitioned.placement import Budget
from flink_gpu.compute.embeddings.sizes import describe_size
from flink_gpu.errors import OutOfMemoryError, StorageError
from flink_gpu.runtime import memory
from flink_gpu.runtime.pickling import load_signed
from flink_gpu.storage.block_store import BlockStore
from flink_gpu.storage.part_folders import Contents
from flink_gpu.storage.paths import AnyPath
from flink_gpu.storage.table_rows import StoredRows

T = TypeVar("T")
SHIPPED_MODEL = "model"
_NAME_COLUMNS = ("head", "relation", "tail")
# Reading edges whole takes several times their size in Arrow.
_MOST_BYTES_READ_WHOLE, _READING_OVERHEAD = 512 << 20, 4
# For each edge: its place and three keys while it is sorted, and its three numbers afterwards.
_PREPROCESSING_BYTES = 44


def write_graph(gang: Any, *, path: Path, partitions: preprocessing.Partitions) -> None:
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

    ends = "head", "relation", "tail"
    source = preprocessing.GraphSource(
        read(training, *ends, "weight"),
        [(name if name == "validation" else "test", read(rows, *ends)) for name, rows in others.items()],
        tuple if nodes is None else read(nodes, "id", "vector"),
        is_weighted="weight" in training.schema,
        has_features=nodes is not None and "vector" in nodes.schema,
    )
    preprocessing.write_graph(gang.group, path, source, partitions)


def train(
    gang: Any,
    *,
    config: TrainingConfig,
    module: torch.nn.Module | None,
    output: AnyPath | None,
    resume: bool,
    warm_start: AnyPath | None,
    may_use_cpu: bool,
) -> Embeddings | None:
    """Train the whole graph in memory, or return None where it must be partitioned."""
    budget = budget_of(gang, config)
    size = sum(rows.manifest.bytes for rows in gang.inputs.values())
    if size > min(_MOST_BYTES_READ_WHOLE, budget.host // _READING_OVERHEAD):
        return None
    edges = _edges(gang.inputs["edges"], "weight")
    if edges.num_rows and not _fits(edges, config, budget):
        return None
    validation = _edges(gang.inputs["validation"]) if "validation" in gang.inputs else None
    known = [_edges(rows) for name, rows in gang.inputs.items() if name.startswith("known")]
    events: set[str] = set()

    def attempt(device: torch.device, reason: str) -> Embeddings:
        return trainer.train(
            edges,
            config,
            device,
            validation=validation,
            known=known,
            module=module,
            output=output,
            resume=resume,
            warm_start=warm_start,
            emit=_emitter(gang, reason, events),
        )

    # After an epoch there may be a checkpoint, which only the user should decide to replace.
    return _within_memory(gang, attempt, may_use_cpu, can_retry=lambda: "epoch" not in events)


def train_partitioned(
    gang: Any, *, graph: Path, config: TrainingConfig, output: AnyPath, may_use_cpu: bool, **keywords: Any
) -> None:
    budget, events = budget_of(gang, config), set[str]()

    def attempt(device: torch.device, reason: str) -> None:
        is_fallback = reason != gang.device_reason
        partitioned_trainer.train(
            PartitionedGraph(graph),
            config,
            device,
            output,
            group=gang.group,
            budget=Budget(budget.host) if is_fallback else budget,
            emit=_emitter(gang, reason, events),
            **keywords,
        )

    # One rank cannot leave the others, and a budget or placement that was asked for is not set aside.
    is_free = gang.size == 1 and not (config.device_budget or config.placement)
    _within_memory(gang, attempt, may_use_cpu, can_retry=lambda: is_free and "epoch" not in events)


def evaluate(
    gang: Any,
    *,
    root: str,
    generation: str,
    key: str,
    contents: Contents | None,
    graph: Path | None,
    candidates: int | None,
    seed: int,
    may_use_cpu: bool,
) -> Metrics:
    """Rank the input "test", or `graph`'s test edges, with the model that the client left in the store.

    A model that stays in its folder was left without its `contents`.
    """
    model: Trained = load_signed(BlockStore(root).folder(generation).read(SHIPPED_MODEL), key, SHIPPED_MODEL)
    if isinstance(model, StoredEmbeddings) and contents is not None:
        model = dataclasses.replace(model, contents=contents)
    return evaluate_model(gang, model, graph, candidates=candidates, seed=seed, may_use_cpu=may_use_cpu)


def evaluate_model(
    gang: Any, model: Trained, graph: Path | None, *, candidates: int | None, seed: int, may_use_cpu: bool
) -> Metrics:
    sources: dict[str, EdgeSource] = {name: partial(read_pieces, rows) for name, rows in gang.inputs.items()}
    if graph is not None:
        stored = PartitionedGraph(graph)
        sources |= {split: partial(stored.named_edges, split) for split in stored.edge_counts}
    test = sources.pop("test")

    def attempt(device: torch.device, reason: str) -> Metrics:
        return model.to(device).evaluate(test, sources.values(), candidates=candidates, seed=seed)

    return _within_memory(gang, attempt, may_use_cpu)


def budget_of(gang: Any, config: TrainingConfig) -> Budget:
    """This rank's share of its machine and its device. Every rank must call this."""
    own = os.uname().nodename, str(gang.placement)
    places = gang.group.all_gather_objects(own)
    limit = None
    if gang.placement.is_accelerator:
        limit = memory.apply_limit(gang.placement, gang.options["gpu.memory.limit"])
    return Budget.of(
        config, gang.device, sum(machine == own[0] for machine, _ in places), limit, places.count(own)
    )


def read_pieces(rows: StoredRows) -> Iterator[pa.Table]:
    """A persisted table's edges, a block at a time."""
    for batch in rows.arrow([column for column in _NAME_COLUMNS if column in rows.schema]):
        yield pa.Table.from_batches([batch])


def _edges(rows: StoredRows, *more_columns: str) -> pa.Table:
    return rows.to_arrow([column for column in (*_NAME_COLUMNS, *more_columns) if column in rows.schema])


def _fits(edges: pa.Table, config: TrainingConfig, budget: Budget) -> bool:
    """Whether the graph can train whole, and its model is small enough to travel to the client."""

    def fits(entities: int) -> bool:
        needed = trainer.bytes_needed(config.for_graph(entities, len(edges)), entities, len(edges))
        needed += tile_bytes(budget.device)
        return (
            needed <= (budget.device or budget.host)
            and 4 * config.dim * entities <= model_files.LARGEST_IN_MEMORY
        )

    return fits(2 * len(edges)) or fits(len(Vocabulary.of(*name_columns(edges)[::2])))


def _emitter(gang: Any, reason: str, events: set[str]) -> Emit:
    def emit(event: dict[str, Any]) -> None:
        events.add(event["event"])
        gang.emit(event | {"reason": reason} if event["event"] == "start" else event)

    return emit


def _within_memory(
    gang: Any,
    attempt: Callable[[torch.device, str], T],
    may_use_cpu: bool,
    can_retry: Callable[[], bool] = lambda: True,
) -> T:
    """Where the GPU is too small, though the gang has cleared it, try the CPU."""
    try:
        return attempt(gang.device, gang.device_reason)
    except Exception as failure:
        is_full = isinstance(failure, OutOfMemoryError) or memory.is_out_of_memory(failure)
        if not (is_full and gang.placement.is_accelerator and may_use_cpu and can_retry()):
            raise
    reason = f"the embeddings do not fit on {gang.placement}"
    gang.note_fallback(reason)
    return attempt(torch.device("cpu"), reason)
