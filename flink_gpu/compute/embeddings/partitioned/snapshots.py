"""Trainers whose checkpoint, best epoch and model are files, of which each rank writes its own part."""

from __future__ import annotations

import shutil
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from flink_gpu.checks import describe_size
from flink_gpu.compute.embeddings.checkpoints import Checkpoints
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.epochs import E, GraphTrainer
from flink_gpu.compute.embeddings.history import GraphEpoch
from flink_gpu.compute.embeddings.model_files import MODEL, describe_run
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.errors import StorageError
from flink_gpu.storage.part_folders import Entry, PartFolder

NamedPart = tuple[str, Mapping[str, Tensor]]
_BEST = "best-"


class SnapshotTrainer(GraphTrainer[E]):
    """Parts are written beside the checkpoint, and linked from there into the output at the end.

    Swapping never touches these files, so a kill at any moment leaves the last checkpoint whole.
    """

    @abstractmethod
    def _parts(self, *, with_optimizer: bool) -> Iterator[NamedPart]:
        """This rank's parts of the present weights."""

    @abstractmethod
    def _description(self, facts: Mapping[str, Any]) -> dict[str, Any]: ...

    def fit(
        self,
        checkpoints: Checkpoints,
        history: tuple[E, ...],
        sizes: tuple[int, int],
        validates: bool,
        **notes: str,
    ) -> None:
        """Train on from `history`, and publish the model. `sizes` are its bytes and its optimizer's."""
        output = MODEL.at(self._request.folder)
        self._checkpoints = checkpoints
        self._folder = folder = checkpoints.folder if self._request.keeps_checkpoints else output
        output.prepare()
        folder.prepare()
        self._committed: dict[str, Entry] = folder.open().files if folder.exists() else {}
        # The parts of the model that the run would keep if it ended now.
        self._best = _of_the_model(self._committed) if history else {}
        # This run's parts, which need not be read to know them from the user's files.
        self._written: set[str] = set()
        self._tidy()
        self._require_space((self._config.epochs or 0) - len(history), *sizes, validates)
        with self.looping(history, **notes) as loop:
            loop.run(self)
        files = self._finished(self._best, folder, output)
        if self._group.rank == 0:
            unchanged = [entry for name, entry in self._best.items() if files[name] == entry]
            with output.locked():
                output.link(folder.path, unchanged if folder != output else ())
                output.commit(self._description(self.facts | {"kept_epoch": loop.kept_epoch}), files)
        self._group.barrier()

    def _finished(self, files: dict[str, Entry], source: PartFolder, output: PartFolder) -> dict[str, Entry]:
        """The model's parts, given the best epoch's in `source`. Those that differ are added to `output`."""
        return files

    def store(self, *, is_best: bool, is_checkpoint: bool) -> None:
        own = {name: self._folder.add(name, part) for name, part in self._parts(with_optimizer=is_checkpoint)}
        files = dict(sorted(item for each in self._group.all_gather_objects(own) for item in each.items()))
        self._written |= {entry["name"] for entry in files.values()}
        if is_best:
            self._best = _of_the_model(files)
        if is_checkpoint:
            self._committed = files | ({} if is_best else {_BEST + name: e for name, e in self._best.items()})
        if is_checkpoint and self._group.rank == 0:
            description = self._description(self.facts | {"kept_epoch": len(self.loop.history)})
            description |= self._checkpoints.description(finished=self.loop.is_done)
            with self._folder.locked():
                self._folder.commit(description, self._committed)
        self._tidy()

    def _tidy(self) -> None:
        """Remove the parts of superseded epochs, and of killed runs."""
        kept = {entry["name"] for entry in (*self._committed.values(), *self._best.values())}
        self._group.barrier()
        if self._group.rank == 0:
            with self._folder.locked():
                self._folder.sweep(kept, self._written)
        self._written &= kept
        self._group.barrier()

    def _require_space(self, epochs: int, model_bytes: int, optimizer_bytes: int, validates: bool) -> None:
        """Refuse now what would fail after an epoch. New files are written before the old ones go."""
        if not isinstance(self._folder.path, Path):
            return
        checkpoints, free = self._request.keeps_checkpoints, shutil.disk_usage(self._folder.path).free
        models = 1 + (epochs > 1 and checkpoints) + (epochs > 1 + checkpoints and validates)
        needed = min(epochs, 1) * models * model_bytes + checkpoints * min(epochs, 2) * optimizer_bytes
        if free + sum(entry["bytes"] for entry in self._committed.values()) < needed:
            raise StorageError(
                f"The model and its checkpoints need {describe_size(needed)} in {self._request.folder}, "
                f"which has {describe_size(free)} free. Free some space, or choose a larger disk."
            )


def _of_the_model(files: Mapping[str, Entry]) -> dict[str, Entry]:
    """The best epoch's among a checkpoint's files."""
    older = {name.removeprefix(_BEST): entry for name, entry in files.items() if name.startswith(_BEST)}
    return older or {name: entry for name, entry in files.items() if not name.startswith("optimizer")}


def describe_shards(
    config: TrainingConfig, graph: PartitionedGraph, run: Mapping[str, Any], history: Sequence[GraphEpoch]
) -> dict[str, Any]:
    """The description of a model whose parts `entities-00000` and so on come from `entity_shard`."""
    return describe_run(config, run, history) | {
        "entities": graph.entities,
        "relations": len(graph.relations),
        "entity_shards": [f"entities-{partition:05}" for partition in range(graph.partitions)],
        "entity_keys": {"salt": graph.salt, "sizes": graph.sizes},
    }


def entity_shard(graph: PartitionedGraph, partition: int, vectors: Tensor) -> dict[str, Tensor]:
    part = graph.entity_part(partition)
    return {name: part[name] for name in ("keys", "name_offsets", "name_bytes")} | {"vectors": vectors}
