"""Checkpoints in a folder.

Each is a numbered folder of safetensors files, named by their SHA-256, and a manifest that says which
file holds each rank's value of each name. State that the ranks share is therefore written once. The
manifest is written last: a folder without one is not a checkpoint. The user may have numbered folders
there too, and files in a checkpoint's folder, and none of those is touched.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from flink_gpu.compute.training import state
from flink_gpu.errors import StorageError, UsageError
from flink_gpu.storage.part_folders import FolderKind, json_digest
from flink_gpu.storage.paths import AnyPath, Location, as_path
from flink_gpu.storage.replacing import PARTIAL_FILE, write_durably

_KIND = FolderKind(
    formats=("flink-gpu checkpoint",),
    version=2,
    manifest="manifest.json",
    noun="checkpoint",
    description="a checkpoint",
    writer="ctx.checkpoint",
    repair="Delete its folder to fall back on the checkpoint before it.",
)
# The name of the entry with the input position and random generators. No keyword argument can clash with it.
POSITION = "flink-gpu.position"

_KEPT = 2
_DIGEST = re.compile(r"[0-9a-f]{64}")
_EPOCH_ENDED = "epoch-ended"
_OWN_FILE = re.compile(
    rf"{_DIGEST.pattern}\.(safetensors|partial)|manifest\.partial|{PARTIAL_FILE.pattern}|{_EPOCH_ENDED}"
)


@dataclass(frozen=True)
class Checkpoint:
    folder: AnyPath
    ranks: list[dict[str, str]]

    def names(self, rank: int) -> list[str]:
        return [name for name in self.ranks[rank] if name != POSITION]

    @property
    def has_epoch_ended(self) -> bool:
        """Whether the run went on to a later epoch, from a pass that it had left early."""
        return (self.folder / _EPOCH_ENDED).exists()

    def differs(self, name: str) -> bool:
        return len({digests.get(name) for digests in self.ranks}) > 1

    def read(self, rank: int, name: str) -> Any:
        path = self.folder / f"{self.ranks[rank][name]}.safetensors"
        with _KIND.interpreting(path):
            return state.decode(_KIND.read_file(path, self.ranks[rank][name]))


def save(run: AnyPath, rank: int, values: Mapping[str, Any], gather: Callable[[Any], list[Any]]) -> AnyPath:
    """Write one checkpoint of all ranks into the run's folder. `gather` returns every rank's argument."""
    # Encoding a sharded model is a collective, so first make sure that every rank is here.
    number = gather(_next_number(run))[0]
    folder = run / "checkpoints" / f"{number:08d}"
    contents = {name: state.encode(name, value) for name, value in values.items()}
    mine = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    ranks = gather(mine)
    written = {digest for lower in ranks[:rank] for digest in lower.values()}
    for name, digest in mine.items():
        if digest not in written:
            _write(folder / f"{digest}.safetensors", contents[name])
            written.add(digest)
    gather(None)
    if rank == 0:
        _commit(run, folder, ranks)
    gather(None)
    return folder


def note_epoch_ended(folder: AnyPath) -> None:
    with suppress(OSError, StorageError):  # Without it, a resumed run goes on with that epoch.
        (folder / _EPOCH_ENDED).touch()


def latest(run: AnyPath, after: int = 0) -> Checkpoint | None:
    """The last complete checkpoint, if its number is above `after`."""
    complete = [folder for folder in _folders(run) if (folder / _KIND.manifest).exists()]
    return _open(complete[-1]) if complete and int(complete[-1].name) > after else None


def last_number(run: AnyPath) -> int:
    return max((int(folder.name) for folder in _folders(run)), default=0)


def load_checkpoint(folder: Location, rank: int = 0) -> dict[str, Any]:
    """What `rank` passed to its last `ctx.checkpoint`, by name, with objects as their state_dicts.

    `folder` is the `output` of `gpu.train`, or one checkpoint's own folder. Tensors are on the CPU.
    """
    path = as_path(folder, "folder")
    checkpoint = _open(path) if (path / _KIND.manifest).exists() else latest(path)
    if checkpoint is None:
        raise StorageError(f"There is no checkpoint in {path}. Pass the folder given to gpu.train as output.")
    if not 0 <= rank < len(checkpoint.ranks):
        raise UsageError(f"The checkpoint has ranks 0 to {len(checkpoint.ranks) - 1}, not {rank}.")
    return {name: checkpoint.read(rank, name) for name in checkpoint.names(rank)}


def _commit(run: AnyPath, folder: AnyPath, ranks: list[dict[str, str]]) -> None:
    for rank, digests in enumerate(ranks):
        if not all((folder / f"{digest}.safetensors").exists() for digest in digests.values()):
            raise StorageError(
                f"Rank 0 cannot see what rank {rank} wrote to {folder}.\n"
                "Give gpu.train an output folder that all TaskManagers share."
            )
    manifest = {
        "format": _KIND.formats[0],
        "version": _KIND.version,
        "ranks": ranks,
        "checksum": json_digest(ranks),
    }
    manifest |= {"folder": folder.name, "folder_checksum": json_digest(folder.name)}
    _write(folder / _KIND.manifest, json.dumps(manifest, indent=1).encode())
    folders = _folders(run)
    kept = [each for each in folders if (each / _KIND.manifest).exists()][-_KEPT:]
    for old in set(folders) - set(kept):
        with suppress(OSError, StorageError):
            for path in (old / _KIND.manifest, *_own_files(old)):
                path.unlink(missing_ok=True)
            old.rmdir()


def _open(folder: AnyPath) -> Checkpoint:
    manifest, path = _KIND.parse_manifest(folder), folder / _KIND.manifest
    with _KIND.interpreting(path):
        ranks = manifest["ranks"]
        if manifest["checksum"] != json_digest(ranks) or not isinstance(ranks, list):
            raise _KIND.damaged(path, "its checksum does not match")
        if not all(_DIGEST.fullmatch(digest) for digests in ranks for digest in digests.values()):
            raise _KIND.damaged(path)
    return Checkpoint(folder, ranks)


def _next_number(run: AnyPath) -> int:
    numbers = itertools.count(last_number(run) + 1)
    taken = {path.name for path in (run / "checkpoints").glob("*")}
    return next(number for number in numbers if f"{number:08d}" not in taken)


def _folders(run: AnyPath) -> list[AnyPath]:
    """The folders that `save` made, finished or not."""
    return sorted(filter(_is_own, (run / "checkpoints").glob("[0-9]" * 8)))


def _is_own(folder: AnyPath) -> bool:
    if folder.is_symlink():
        return False
    try:
        manifest = json.loads((folder / _KIND.manifest).read_bytes())
        # A copy under another name is the user's.
        if manifest["folder_checksum"] == json_digest(manifest["folder"]):
            return manifest["folder"] == folder.name
    except (AttributeError, LookupError, OSError, RecursionError, TypeError, ValueError):
        pass
    return bool(_own_files(folder))


def _own_files(folder: AnyPath) -> list[AnyPath]:
    return [path for path in folder.glob("*") if _OWN_FILE.fullmatch(path.name)]


def _write(path: AnyPath, content: bytes) -> None:
    with _KIND.writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_durably(path, content)
