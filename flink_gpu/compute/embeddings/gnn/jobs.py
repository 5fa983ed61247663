"""What a gang's one rank does to train or apply an encoder."""

from __future__ import annotations

from pathlib import Path

import torch

from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.gnn import applying, trainer
from flink_gpu.compute.embeddings.gnn.classes import ClassObjective
from flink_gpu.compute.embeddings.gnn.config import ClassifierConfig, EncoderConfig
from flink_gpu.compute.embeddings.gnn.links import LinkObjective
from flink_gpu.compute.embeddings.jobs import budgeted
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.distributed.gang import Gang
from flink_gpu.storage.paths import AnyPath


def train_links(
    gang: Gang,
    request: TrainingRequest,
    graph: Path,
    config: TrainingConfig,
    encoder: EncoderConfig,
    module: torch.nn.Module | None,
) -> None:
    with budgeted(gang, config) as budget:
        goal = LinkObjective(PartitionedGraph(graph), config, encoder, module)
        trainer.train(goal, gang.device, request.on(gang), budget)


def train_classes(gang: Gang, request: TrainingRequest, graph: Path, config: ClassifierConfig) -> None:
    """The inputs are "labels" and perhaps "validation"."""
    labels = {name: rows.arrow(["id", "label"]) for name, rows in gang.inputs.items()}
    with budgeted(gang, config.training()) as budget:
        goal = ClassObjective(PartitionedGraph(graph), config, **labels)
        trainer.train(goal, gang.device, request.on(gang), budget)


def apply(gang: Gang, request: TrainingRequest, graph: Path, config: TrainingConfig, source: AnyPath) -> None:
    with budgeted(gang, config) as budget:
        applying.apply(source, PartitionedGraph(graph), gang.device, request.folder, budget)
