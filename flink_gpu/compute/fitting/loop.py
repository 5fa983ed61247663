"""The epoch loop of every built-in trainer: which epoch is best, when to stop, and when to checkpoint."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from flink_gpu.compute.fitting.reports import Reporter
from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import NumericalError

_CHECKPOINT_SECONDS = 60.0


class EpochRecord(Protocol):
    @property
    def loss(self) -> float: ...

    @property
    def merit(self) -> tuple[float, ...] | None:
        """Greater is better. None where the epoch was not validated."""


E = TypeVar("E", bound=EpochRecord)


class Trainer(Protocol[E]):
    def train_epoch(self, number: int) -> E:
        """Train and validate an epoch. The first is number 1."""

    def store(self, *, is_best: bool, is_checkpoint: bool) -> None:
        """Keep the present weights: as the model that the run would end with, as a checkpoint, or both."""

    def figures(self, epoch: E) -> tuple[Mapping[str, float], str]:
        """What to log beside the epoch's loss, and what to print after it."""


@dataclass(kw_only=True)
class EpochLoop(Generic[E]):
    epochs: int
    patience: int | None
    keeps_checkpoints: bool
    checkpoint_every: int | None
    """In epochs. Unset, at most one checkpoint a minute."""
    reporter: Reporter
    group: Group
    history: list[E] = field(default_factory=list)
    """A resumed run fills this before `run`."""

    @property
    def kept_epoch(self) -> int:
        """The first epoch of the greatest merit, or without validation the last."""
        merits = [epoch.merit or () for epoch in self.history]
        return merits.index(max(merits)) + 1 if merits and merits[-1] else len(merits)

    @property
    def is_done(self) -> bool:
        stale_epochs = len(self.history) - self.kept_epoch
        return len(self.history) >= self.epochs or stale_epochs >= (self.patience or math.inf)

    def run(self, trainer: Trainer[E]) -> None:
        """Train the remaining epochs. Every rank must call this."""
        if self.history:
            self.reporter.note(f"Resuming after epoch {len(self.history)}")
        written_at = time.monotonic()
        while not self.is_done:
            number = len(self.history) + 1
            self.history.append(epoch := trainer.train_epoch(number))
            is_best, is_checkpoint = self.kept_epoch == number, self._wants_checkpoint(written_at)
            if is_checkpoint or (is_best and (epoch.merit is not None or self.is_done)):
                trainer.store(is_best=is_best, is_checkpoint=is_checkpoint)
            if is_checkpoint:
                written_at = time.monotonic()
            figures, text = trainer.figures(epoch)
            self.reporter.log({"epoch": number, "epoch_loss": epoch.loss, **figures})
            self.reporter.note(f"epoch {number}/{self.epochs}  loss {epoch.loss:.3f}{text}", epoch=number)

    def _wants_checkpoint(self, written_at: float) -> bool:
        if not self.keeps_checkpoints or self.is_done:
            return self.keeps_checkpoints
        if self.checkpoint_every:
            return len(self.history) % self.checkpoint_every == 0
        # Clocks differ, so rank 0 decides.
        return self.group.all_gather_objects(time.monotonic() - written_at >= _CHECKPOINT_SECONDS)[0]


def checked_loss(loss: float, epoch: int, advice: str) -> float:
    if not math.isfinite(loss):
        kind = "NaN" if math.isnan(loss) else "infinite"
        raise NumericalError(f"The loss became {kind} in epoch {epoch}. {advice}")
    return loss
