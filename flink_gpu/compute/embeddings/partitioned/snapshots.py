"""A partitioned run's files: its checkpoint, its best epoch and its model, each rank writing its own part."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from flink_gpu.compute.embeddings.checkpoints import Checkpoints
from flink_gpu.compute.embeddings.sizes import describe_size
from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import StorageError
from flink_gpu.storage import part_folders
from flink_gpu.storage.paths import AnyPath

Files = dict[str, part_folders.Entry]
_BEST = "best-"


class Snapshots:
    """Parts are written beside the checkpoint, and linked from there into `output` at the end.

    Swapping never touches these files, so a kill at any moment leaves the last checkpoint whole.
    """

    def __init__(self, output: AnyPath, checkpoints: Checkpoints | None, group: Group) -> None:
        self._output, self._checkpoints, self._group = output, checkpoints, group
        self._path = output if checkpoints is None else checkpoints.path
        self._committed: Files = {}
        self._written: set[str] = set()
        """The names of this run's parts, which `tidy` need not read to know them from the user's files."""
        self.best: Files = {}
        """The parts of the model that the run would keep if it ended now."""
        part_folders.prepare(output)
        part_folders.prepare(self._path)
        if (self._path / part_folders.MANIFEST).exists():
            self._committed = part_folders.Contents(self._path).files
        group.barrier()
        self.tidy()

    def resume(self) -> part_folders.Contents:
        contents = part_folders.Contents(self._path)
        contents.check_sizes()
        files = contents.files
        older = {name.removeprefix(_BEST): entry for name, entry in files.items() if name.startswith(_BEST)}
        self.best = older or {
            name: entry for name, entry in files.items() if not name.startswith("optimizer")
        }
        return contents

    def require_space(self, needed: int) -> None:
        """Refuse now what would fail after an epoch. The present checkpoint's space will come free."""
        if not isinstance(self._path, Path):
            return
        free = shutil.disk_usage(self._path).free
        if free + sum(entry["bytes"] for entry in self._committed.values()) < needed:
            raise StorageError(
                f"The model and its checkpoints need {describe_size(needed)} in {self._output}, which has "
                f"{describe_size(free)} free. Free some space, or choose an output on a larger disk."
            )

    def write(self, parts: Iterable[tuple[str, Mapping[str, Tensor]]]) -> Files:
        """Write this rank's parts, and return those of all ranks."""
        own = {name: part_folders.write_part(self._path, name, tensors) for name, tensors in parts}
        written = dict(
            sorted(item for files in self._group.all_gather_objects(own) for item in files.items())
        )
        self._written |= {entry["name"] for entry in written.values()}
        return written

    def keep_as_best(self, files: Files) -> None:
        self.best = {name: entry for name, entry in files.items() if not name.startswith("optimizer")}

    def checkpoint(self, description: Mapping[str, Any], files: Files, *, finished: bool) -> None:
        assert self._checkpoints is not None
        is_best = all(files.get(name) == entry for name, entry in self.best.items())
        self._committed = files | (
            {} if is_best else {_BEST + name: entry for name, entry in self.best.items()}
        )
        if self._group.rank == 0:
            with part_folders.writer(self._path):
                marks = self._checkpoints.description(finished=finished)
                part_folders.commit(self._path, {**description, **marks}, self._committed)
        self._group.barrier()

    def publish(self, description: Mapping[str, Any]) -> None:
        if self._group.rank == 0:
            with part_folders.writer(self._output):
                for entry in self.best.values() if self._path != self._output else ():
                    part_folders.link_part(self._path, self._output, entry)
                part_folders.commit(self._output, description, self.best)
        self._group.barrier()

    def tidy(self) -> None:
        """Remove the parts of superseded epochs, and of killed runs."""
        if self._group.rank == 0:
            with part_folders.writer(self._path):
                part_folders.sweep(
                    self._path, [*self._committed.values(), *self.best.values()], self._written
                )
        self._written &= {entry["name"] for entry in (*self._committed.values(), *self.best.values())}
        self._group.barrier()
