"""What a gang's rank does for `embeddings.train` and `evaluate`."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import torch

from flink_gpu.compute.embeddings import trainer
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.evaluation import Metrics
from flink_gpu.compute.embeddings.model import Embeddings
from flink_gpu.errors import OutOfMemoryError
from flink_gpu.runtime.store import Store

T = TypeVar("T")
SHIPPED_MODEL = "model"


def train(
    gang: Any,
    *,
    config: TrainingConfig,
    module: torch.nn.Module | None,
    output: Path | None,
    resume: bool,
    warm_start: Path | None,
    may_use_cpu: bool,
) -> Embeddings:
    edges = _edges(gang, "edges", "weight")
    validation = _edges(gang, "validation") if "validation" in gang.inputs else None
    known = _known(gang)
    events: set[str] = set()

    def attempt(device: torch.device, reason: str) -> Embeddings:
        def emit(event: dict[str, Any]) -> None:
            events.add(event["event"])
            gang.emit(event | {"reason": reason} if event["event"] == "start" else event)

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
            emit=emit,
        )

    # After an epoch there may be a checkpoint, which only the user should decide to replace.
    return _within_memory(gang, attempt, may_use_cpu, can_retry=lambda: "epoch" not in events)


def evaluate(
    gang: Any, *, root: str, generation: str, candidates: int | None, seed: int, may_use_cpu: bool
) -> Metrics:
    """Rank the input "test", with the model that the client left in the store."""
    model: Embeddings = pickle.loads(Store(root).folder(generation).read(SHIPPED_MODEL))
    test, known = _edges(gang, "test"), _known(gang)

    def attempt(device: torch.device, reason: str) -> Metrics:
        return model.to(device).evaluate(test, known, candidates=candidates, seed=seed)

    return _within_memory(gang, attempt, may_use_cpu)


def _known(gang: Any) -> list[pa.Table]:
    return [_edges(gang, name) for name in gang.inputs if name.startswith("known")]


def _edges(gang: Any, name: str, *more_columns: str) -> pa.Table:
    rows = gang.inputs[name]
    return rows.to_arrow(
        [column for column in ("head", "relation", "tail", *more_columns) if column in rows.schema]
    )


def _within_memory(
    gang: Any,
    attempt: Callable[[torch.device, str], T],
    may_use_cpu: bool,
    can_retry: Callable[[], bool] = lambda: True,
) -> T:
    """Where the GPU is too small, evict cached blocks and try again, and then try the CPU."""
    has_evicted = False
    while True:
        try:
            return attempt(gang.device, gang.device_reason)
        except (OutOfMemoryError, torch.OutOfMemoryError):
            if not gang.placement.is_accelerator or not can_retry():
                raise
            if has_evicted or not gang.evict():
                if not may_use_cpu:
                    raise
                break
            has_evicted = True
    reason = f"the embeddings do not fit on {gang.placement}"
    gang.note_fallback(reason)
    return attempt(torch.device("cpu"), reason)
