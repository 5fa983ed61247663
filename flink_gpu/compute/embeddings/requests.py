"""What a request to train or evaluate embeddings is checked and settled by, in whichever language."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from flink_gpu.checks import check_columns
from flink_gpu.compute.embeddings.config import OPEN_MODEL, TrainingConfig
from flink_gpu.compute.embeddings.edges import EDGE_COLUMNS
from flink_gpu.compute.embeddings.model_files import MODEL
from flink_gpu.compute.embeddings.module_decoders import make_decoder
from flink_gpu.compute.embeddings.partitioned.graph import MOST_PARTITIONS
from flink_gpu.compute.embeddings.partitioned.placement import partitions_for
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.compute.fitting.settings import CUSTOM_MODEL
from flink_gpu.errors import UsageError
from flink_gpu.runtime.types import Schema


def check_edge_columns(schema: Schema, argument: str) -> None:
    check_columns(schema, argument, EDGE_COLUMNS, optional=("relation", "weight"))


def configuration(
    model: str | torch.nn.Module | None, preset: str | None, settings: Mapping[str, Any], *, validates: bool
) -> tuple[TrainingConfig, torch.nn.Module | None]:
    """The settings, and the decoder if it is the user's own."""
    module = model if isinstance(model, torch.nn.Module) else None
    if model == CUSTOM_MODEL:
        raise UsageError("For a decoder of your own, pass its torch module: model=MyDecoder().")
    config = TrainingConfig.create(preset, model=model if module is None else CUSTOM_MODEL, **settings)
    if config.model != OPEN_MODEL:
        make_decoder(config.model, module)
    if config.validation_edges != TrainingConfig.validation_edges and not validates:
        raise UsageError("validation_edges limits the ranking of validation edges. Pass validation too.")
    return config, module


def check_request(
    config: TrainingConfig,
    request: TrainingRequest,
    inputs: Collection[str],
    device: str | None,
    *,
    validates: bool,
) -> None:
    """`inputs` are the names of the tables. This also makes sure that the output can be written."""
    request.check_settings(config.patience, config.checkpoint_every, validates=validates)
    if config.device_budget and device == "cpu":
        raise UsageError(
            "device_budget limits a GPU, so it has no effect on device='cpu'. Use memory_budget."
        )
    if "known[0]" in inputs and not validates:
        raise UsageError("known only filters the ranking of validation edges. Pass validation too.")
    if request.output is not None:
        MODEL.at(request.output).prepare()


def wants_partitions(config: TrainingConfig) -> bool:
    return bool(config.partitions or config.buffer_partitions or config.placement in ("host", "disk"))


def choose_partitions(
    config: TrainingConfig, row_bytes: int, workers: int = 1, device_limit: int | None = None
) -> Callable[[int], int]:
    """How many partitions to cut a number of entities into."""
    if config.partitions and workers > 1 and config.partitions < 2 * workers:
        raise UsageError(f"{workers} workers need at least {2 * workers} partitions. Raise partitions.")
    budget = min(filter(None, (config.memory_budget, config.device_budget, device_limit)), default=None)
    least = min(2 * (config.buffer_partitions or 0) * workers, MOST_PARTITIONS)
    return lambda entities: (
        config.partitions or max(partitions_for(entities, row_bytes, budget, workers), least)
    )
