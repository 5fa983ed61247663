"""What a request to train or evaluate embeddings is checked and settled by, in whichever language."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa
import torch

from flink_gpu.compute.embeddings.config import CUSTOM_MODEL, TrainingConfig
from flink_gpu.compute.embeddings.decoders import make_decoder
from flink_gpu.compute.embeddings.partitioned.graph import MOST_PARTITIONS
from flink_gpu.compute.embeddings.partitioned.placement import partitions_for
from flink_gpu.errors import UsageError
from flink_gpu.runtime.types import Schema


def check_edge_columns(schema: Schema, argument: str) -> None:
    if "head" not in schema or "tail" not in schema:
        raise UsageError(
            f"{argument} needs the columns head and tail, and may have relation and weight, but it has "
            f"{', '.join(schema)}. Rename them in a SELECT."
        )
    for name in schema.keys() & {"head", "relation", "tail"}:
        if not (pa.types.is_string(schema[name].arrow) or pa.types.is_integer(schema[name].arrow)):
            raise UsageError(f"Column {name!r} of {argument} is {schema[name].text}. CAST it to STRING.")
    if "weight" in schema:
        kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
        if not any(is_kind(schema["weight"].arrow) for is_kind in kinds):
            raise UsageError(f"Column 'weight' of {argument} is {schema['weight'].text}. CAST it to DOUBLE.")


def configuration(
    model: str | torch.nn.Module | None, preset: str | None, device: str | None, settings: Mapping[str, Any]
) -> tuple[TrainingConfig, torch.nn.Module | None]:
    """The settings, and the decoder if it is the user's own."""
    module = model if isinstance(model, torch.nn.Module) else None
    if model == CUSTOM_MODEL:
        raise UsageError("For a decoder of your own, pass its torch module: model=MyDecoder().")
    config = TrainingConfig.create(preset, model=model if module is None else CUSTOM_MODEL, **settings)
    make_decoder(config.model, module)
    if config.device_budget and device == "cpu":
        raise UsageError(
            "device_budget limits a GPU, so it has no effect on device='cpu'. Use memory_budget."
        )
    return config, module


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
