"""What a gang's one rank does to train or apply an encoder."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.gnn import applying, trainer
from flink_gpu.compute.embeddings.gnn.classes import ClassObjective
from flink_gpu.compute.embeddings.gnn.config import ClassifierConfig, EncoderConfig
from flink_gpu.compute.embeddings.gnn.links import LinkObjective
from flink_gpu.compute.embeddings.gnn.objective import Objective
from flink_gpu.compute.embeddings.jobs import budget_of
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.storage.paths import AnyPath


def train_links(
    gang: Any,
    *,
    graph: Path,
    config: TrainingConfig,
    encoder: EncoderConfig,
    module: torch.nn.Module | None,
    **keywords: Any,
) -> None:
    _train(gang, LinkObjective(PartitionedGraph(graph), config, encoder, module), **keywords)


def train_classes(gang: Any, *, graph: Path, config: ClassifierConfig, **keywords: Any) -> None:
    """The inputs are "labels" and perhaps "validation"."""
    labels = {name: rows.arrow(["id", "label"]) for name, rows in gang.inputs.items()}
    _train(gang, ClassObjective(PartitionedGraph(graph), config, **labels), **keywords)


def apply(gang: Any, *, source: Path, graph: Path, output: AnyPath, config: TrainingConfig) -> None:
    applying.apply(source, PartitionedGraph(graph), gang.device, output, budget_of(gang, config))


def _train(gang: Any, task: Objective, *, output: AnyPath, **keywords: Any) -> None:
    def emit(event: dict[str, Any]) -> None:
        gang.emit(event | {"reason": gang.device_reason} if event["event"] == "start" else event)

    trainer.train(task, gang.device, output, budget=budget_of(gang, task.config), emit=emit, **keywords)
