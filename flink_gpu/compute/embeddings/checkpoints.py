"""Checkpoints: all that a run needs to go on as if it had never stopped."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from flink_gpu.compute.embeddings import model_files
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.model import Embeddings
from flink_gpu.errors import DataError, UsageError
from flink_gpu.storage import part_folders
from flink_gpu.storage.paths import AnyPath

# These change how long or how fast a run goes, but not what it learns.
_FREE_SETTINGS: tuple[str, ...] = ("epochs", "patience", "checkpoint_every", "gpu_precision", "fused")
# These change the order of an epoch's edges at most.
_FREE_SETTINGS += ("memory_budget", "device_budget", "placement", "buffer_partitions", "swap_dir")


@dataclass(frozen=True)
class TrainingState:
    model: Embeddings
    optimizer: dict[str, Tensor]
    best: dict[str, Tensor]
    """The weights of the best validation epoch, if that is not the last one."""


class Checkpoints:
    """The checkpoint of one output folder. `fingerprint` identifies the training and validation edges."""

    def __init__(self, output: AnyPath, fingerprint: str, partitions: int | None = None) -> None:
        self.path = output / "checkpoint"
        self._fingerprint, self._partitions = fingerprint, partitions

    def exists(self) -> bool:
        return (self.path / part_folders.MANIFEST).exists()

    def refuse_to_replace_unfinished(self) -> None:
        if not self.exists():
            return
        contents = part_folders.Contents(self.path)
        with contents.interpreting():
            is_finished, epochs = (
                contents.manifest["checkpoint"]["finished"],
                len(contents.manifest["history"]),
            )
        if not is_finished:
            raise UsageError(
                f"{self.path} holds an unfinished run, at epoch {epochs}. "
                "Resume it (resume=True, --resume), delete that folder, or choose another output."
            )

    def description(self, *, finished: bool) -> dict[str, Any]:
        return {"checkpoint": {"fingerprint": self._fingerprint, "finished": finished}}

    def write(self, checkpoint: TrainingState, *, finished: bool) -> None:
        parts = {"optimizer": checkpoint.optimizer, "best": checkpoint.best}
        parts = {name: part for name, part in parts.items() if part}
        model_files.save(checkpoint.model, self.path, self.description(finished=finished), parts)

    def read(self, start: Embeddings) -> TrainingState:
        """Load the checkpoint, provided that it belongs to the run which would begin at `start`."""
        self.check(start.config)
        manifest, parts = part_folders.read(self.path)
        model = model_files.assemble(manifest, parts, start.module)
        return TrainingState(model, parts.get("optimizer", {}), parts.get("best", {}))

    def check(self, config: TrainingConfig) -> None:
        """Refuse a checkpoint of other edges or settings."""
        contents = part_folders.Contents(self.path)
        manifest = contents.manifest
        with contents.interpreting():
            stored, epochs = TrainingConfig.create(**manifest["config"]), len(manifest["history"])
            fingerprint = manifest["checkpoint"]["fingerprint"]
        afresh = f"train into a new folder with warm_start={str(self.path)!r}, which matches vectors by name"
        if "encoder" in manifest:
            raise UsageError(f"{self.path} was trained with an encoder. Pass the same encoder to resume it.")
        if stored.partitions != self._partitions:
            raise UsageError(
                f"{self.path} was trained with {stored.partitions or 'no'} partitions, and this run has "
                f"{self._partitions or 'none'}. Resume with the first run's settings, or {afresh}."
            )
        if fingerprint != self._fingerprint:
            raise DataError(
                f"The training, validation or known edges have changed since {self.path} was written. "
                f"Resume on the same edges, or {afresh}."
            )
        if changes := _changes(stored, config):
            raise UsageError(f"Cannot resume {self.path} with other settings: {changes}. Set them back.")
        if epochs > (config.epochs or 0):
            raise UsageError(
                f"{self.path} is at epoch {epochs}, beyond epochs={config.epochs}. Raise epochs."
            )


def checkpoint_partitions(output: AnyPath) -> int | None:
    """How many partitions a run must have to resume from `output`, if it has a partitioned checkpoint."""
    if not (output / "checkpoint" / part_folders.MANIFEST).exists():
        return None
    contents = part_folders.Contents(output / "checkpoint")
    with contents.interpreting():
        return TrainingConfig(partitions=contents.manifest["config"].get("partitions")).partitions


def _changes(stored: TrainingConfig, given: TrainingConfig) -> str:
    before, after = dataclasses.asdict(stored), dataclasses.asdict(given)
    return ", ".join(
        f"{name} was {value!r} and is now {after[name]!r}"
        for name, value in before.items()
        if name not in _FREE_SETTINGS and value != after[name]
    )
