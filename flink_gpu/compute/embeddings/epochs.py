"""What every training loop does around an epoch: seeds, the loss's check, and when to stop or checkpoint."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.model import Epoch
from flink_gpu.errors import NumericalError

Emit = Callable[[dict[str, Any]], None]

REPORT_SECONDS = 0.5
VALIDATION_CANDIDATES = 100_000
_CHECKPOINT_SECONDS = 60.0


class History:
    def __init__(self, config: TrainingConfig) -> None:
        self._config = config
        self.epochs: list[Epoch] = []
        self.note_checkpoint()

    @property
    def kept_epoch(self) -> int:
        """The epoch with the best validation MRR, or without validation the last."""
        if not self.epochs or self.epochs[-1].mrr is None:
            return len(self.epochs)
        return max(self.epochs, key=lambda epoch: epoch.mrr or 0.0).epoch

    @property
    def is_done(self) -> bool:
        stale_epochs = len(self.epochs) - self.kept_epoch
        return len(self.epochs) == self._config.epochs or stale_epochs >= (self._config.patience or math.inf)

    @property
    def wants_checkpoint(self) -> bool:
        if every := self._config.checkpoint_every:
            return self.is_done or len(self.epochs) % every == 0
        return self.is_done or time.monotonic() - self._written_at >= _CHECKPOINT_SECONDS

    def note_checkpoint(self) -> None:
        self._written_at = time.monotonic()


def epoch_seed(config: TrainingConfig, epoch: int, *more: int) -> int:
    """Each epoch has its own seed, so a checkpoint needs no generator's state. Epoch 0 draws the vectors."""
    return int(np.random.SeedSequence([config.seed, epoch, *more]).generate_state(1)[0])


def checked_loss(loss: float, epoch: int, config: TrainingConfig) -> float:
    if not math.isfinite(loss):
        raise NumericalError(
            f"The loss became {'NaN' if math.isnan(loss) else 'infinite'} in epoch {epoch}. "
            f"Lower learning_rate from {config.learning_rate:g}"
            + (", or use optimizer='adagrad'." if config.optimizer == "sgd" else ".")
        )
    return loss


def trainable_copy(module: torch.nn.Module | None, device: torch.device) -> torch.nn.Module | None:
    if module is not None:
        module = copy.deepcopy(module).to(device, torch.float32).eval()
        for parameter in module.parameters():
            parameter.data = parameter.data.contiguous()
    return module


@contextmanager
def in_training(module: torch.nn.Module | None, device: torch.device, seed: int) -> Iterator[None]:
    """Switch a module's dropout on, with a seed that leaves the process's generators as they were."""
    if module is None:
        yield
        return
    gpus = [torch.cuda.current_device()] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(seed)
        module.train()
        yield
        module.eval()
