"""Checkpoints: all that a run needs to go on as if it had never stopped."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from flink_gpu.compute.embeddings import folder, storage
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.model import Embeddings
from flink_gpu.errors import DataError, UsageError

# These change how long or how fast a run goes, but not what it learns.
_FREE_SETTINGS: tuple[str, ...] = ("epochs", "patience", "checkpoint_every", "gpu_precision", "fused")
# These change the order of an epoch's edges at most.
_FREE_SETTINGS += ("memory_budget", "device_budget", "placement", "buffer_partitions", "swap_dir")


@dataclass(frozen=True)
class Checkpoint:
    model: Embeddings
    optimizer: dict[str, Tensor]
    best: dict[str, Tensor]
    """The weights of the best validation epoch, if that is not the last one."""


class Checkpoints:
    """The checkpoint of one output folder. `fingerprint` identifies the training and validation edges."""

    def __init__(self, output: Path, fingerprint: str) -> None:
        self._path = output / "checkpoint"
        self._fingerprint = fingerprint

    def exists(self) -> bool:
        return (self._path / folder.MANIFEST).exists()

    def refuse_to_replace_unfinished(self) -> None:
        if not self.exists():
            return
        manifest = folder.read_manifest(self._path)
        if not manifest["checkpoint"]["finished"]:
            raise UsageError(
                f"{self._path} holds an unfinished run, at epoch {len(manifest['history'])}. "
                "Resume it (resume=True, --resume), delete that folder, or choose another output."
            )

    def write(self, checkpoint: Checkpoint, *, finished: bool) -> None:
        description = {"checkpoint": {"fingerprint": self._fingerprint, "finished": finished}}
        parts = {"optimizer": checkpoint.optimizer, "best": checkpoint.best}
        storage.save(
            checkpoint.model, self._path, description, {name: part for name, part in parts.items() if part}
        )

    def read(self, start: Embeddings) -> Checkpoint:
        """Load the checkpoint, provided that it belongs to the run which would begin at `start`."""
        manifest, parts = folder.read(self._path)
        if manifest["checkpoint"]["fingerprint"] != self._fingerprint:
            raise DataError(
                f"The training, validation or known edges have changed since {self._path} was written. "
                f"Resume on the same edges, or train into a new folder with warm_start={str(self._path)!r}, "
                "which matches vectors by name."
            )
        changes = _changes(TrainingConfig.create(**manifest["config"]), start.config)
        if changes:
            raise UsageError(f"Cannot resume {self._path} with other settings: {changes}. Set them back.")
        if len(manifest["history"]) > (start.config.epochs or 0):
            raise UsageError(
                f"{self._path} is at epoch {len(manifest['history'])}, beyond epochs={start.config.epochs}. "
                "Raise epochs."
            )
        model = storage.assemble(manifest, parts, start.module)
        return Checkpoint(model, parts.get("optimizer", {}), parts.get("best", {}))


def _changes(stored: TrainingConfig, given: TrainingConfig) -> str:
    before, after = dataclasses.asdict(stored), dataclasses.asdict(given)
    return ", ".join(
        f"{name} was {value!r} and is now {after[name]!r}"
        for name, value in before.items()
        if name not in _FREE_SETTINGS and value != after[name]
    )
