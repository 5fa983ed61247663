"""A folder of safetensors files under one manifest, replaced atomically.

Files are named by their checksum and never change. Writing adds the new files, swaps the manifest, and
only then removes the old ones, so a kill at any moment leaves the old contents or the new.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from flink_gpu.errors import StorageError
from flink_gpu.storage.paths import AnyPath, RemotePath
from flink_gpu.storage.replacing import (
    copy_file,
    file_digest,
    is_named_by_digest,
    locked,
    on_this_machine,
    partial_for,
    put,
    read_while_replaced,
    sync,
)


@dataclass(frozen=True)
class Kind:
    """What a folder holds, and the words for it in errors."""

    manifest: str
    format: str
    version: int
    noun: str
    description: str
    verb: str
    """The function of `gpu.embeddings` that writes it."""


MODEL = Kind("model.json", "flink-gpu-embeddings", 1, "model", "an embedding model", "train")
GRAPH = Kind("graph.json", "flink-gpu-graph", 1, "graph", "a preprocessed graph", "preprocess")
MANIFEST, FORMAT, VERSION = MODEL.manifest, MODEL.format, MODEL.version

T = TypeVar("T")
Parts = dict[str, dict[str, Tensor]]
Entry = dict[str, Any]
"""A part's file: its `name`, `bytes` and `sha256`."""

_PART_FILE = re.compile(r"[a-z0-9-]+-[0-9a-f]{16}\.safetensors")
_PARTIAL_FILE = re.compile(r"\.partial-[0-9a-f]{32}")


def prepare(folder: AnyPath, kind: Kind = MODEL) -> None:
    """Make sure that `folder` can be written, and that doing so destroys nothing foreign."""
    manifest = folder / kind.manifest
    with writing(folder, kind):
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder, fcntl.LOCK_EX):
            (trial := folder / f".partial-{uuid.uuid4().hex}").touch()
            trial.unlink(missing_ok=True)
        is_foreign = manifest.exists() and kind.format.encode() not in manifest.read_bytes()
    if is_foreign:
        raise StorageError(f"{manifest} is not {kind.description}. Move it, or choose another folder.")
    other = GRAPH if kind is MODEL else MODEL
    if (folder / other.manifest).exists():
        raise StorageError(f"{folder} holds {other.description}. Give the {kind.noun} a folder of its own.")


def write(folder: AnyPath, description: Mapping[str, Any], parts: Parts) -> None:
    prepare(folder)
    with writer(folder):
        commit(folder, description, {name: write_part(folder, name, part) for name, part in parts.items()})


@contextlib.contextmanager
def writer(folder: AnyPath, kind: Kind = MODEL) -> Iterator[None]:
    """Keep other writers, and readers that are opening the folder, waiting."""
    with writing(folder, kind), locked(folder, fcntl.LOCK_EX):
        yield


def write_part(folder: AnyPath, name: str, tensors: Mapping[str, Tensor], kind: Kind = MODEL) -> Entry:
    """Add a file, which counts once a manifest lists it. Several processes may do this at once."""
    with writing(folder, kind), partial_for(folder) as partial:
        safetensors.torch.save_file(
            {key: value.detach().cpu().contiguous() for key, value in tensors.items()}, partial
        )
        # safetensors creates private files; a model is as readable as its folder.
        partial.chmod(partial.parent.stat().st_mode & 0o666)
        digest, size = file_digest(partial), partial.stat().st_size
        path = folder / f"{name}-{digest[:16]}.safetensors"
        _publish(partial, path)
        return {"name": path.name, "bytes": size, "sha256": digest}


def link_part(source: AnyPath, folder: AnyPath, entry: Entry) -> None:
    """Give `folder` a file of `source`, without a copy where the file system allows."""
    with writing(folder, MODEL):
        if isinstance(folder, RemotePath):
            return copy_file(source / entry["name"], folder / entry["name"])
        with partial_for(folder) as partial:
            copy_file(source / entry["name"], partial)
            _publish(partial, folder / entry["name"])


def commit(
    folder: AnyPath, description: Mapping[str, Any], files: Mapping[str, Entry], kind: Kind = MODEL
) -> None:
    """Make `files` the folder's contents."""
    with writing(folder, kind):
        for entry in files.values():
            if not (folder / entry["name"]).is_file():
                raise StorageError(
                    f"{folder / entry['name']} was written, but is not there. Every worker must see the same "
                    "folder, and no other run may write to it."
                )
        manifest = {"format": kind.format, "version": kind.version, **description, "files": dict(files)}
        replaced = _listed(folder, kind)
        with partial_for(folder) as partial:
            partial.write_text(json.dumps(manifest | {"sha256": _digest_of(manifest)}, indent=1) + "\n")
            sync(folder)
            _publish(partial, folder / kind.manifest)
        sync(folder)
        sweep(folder, files.values(), replaced)


def sweep(folder: AnyPath, keep: Iterable[Entry], replaced: Collection[str] = ()) -> None:
    """Remove the `replaced` parts that are not kept, and what killed writers have left."""
    kept = {entry["name"] for entry in keep}
    for path in folder.iterdir():
        is_spare = _PART_FILE.fullmatch(path.name) and path.name not in kept
        if _PARTIAL_FILE.fullmatch(path.name) or (
            is_spare and (path.name in replaced or is_named_by_digest(path))
        ):
            path.unlink(missing_ok=True)


def tidy(folder: AnyPath, kind: Kind) -> None:
    """Remove what a writer has left that was killed."""
    with contextlib.suppress(OSError), locked(folder, fcntl.LOCK_EX):
        try:
            kept = list(read_manifest(folder, kind)["files"].values())
        except StorageError:
            # Parts stay beside a manifest that cannot be read, since they may be its own.
            has_manifest = (folder / kind.manifest).exists()
            kept = [{"name": path.name} for path in folder.iterdir() if has_manifest]
        sweep(folder, kept)


def _listed(folder: AnyPath, kind: Kind) -> set[str]:
    with contextlib.suppress(StorageError):
        return {entry["name"] for entry in read_manifest(folder, kind)["files"].values()}
    return set()


class Contents:
    """A folder whose parts are read when they are asked for, each after a first check of its checksum.

    A remote part is downloaded once. Its copy has no name, and is gone with the last tensor that maps it.
    """

    def __init__(self, folder: AnyPath, kind: Kind = MODEL) -> None:
        self.folder, self.kind = folder, kind
        self.manifest = read_manifest(folder, kind)
        self.files: dict[str, Entry] = self.manifest["files"]
        self._checked: set[str] = set()
        self._downloaded: Parts = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_downloaded": {}}

    def part(self, name: str) -> dict[str, Tensor]:
        """Tensors that are mapped from the file, and take memory only where they are read."""
        if name not in self.files:
            raise self.damaged()
        if name in self._downloaded:
            return dict(self._downloaded[name])
        try:
            with on_this_machine(self.folder / self.files[name]["name"]) as path:
                if name not in self._checked and file_digest(path) != self.files[name]["sha256"]:
                    raise self.damaged(name)
                tensors = map_file(path)
        except (FileNotFoundError, IsADirectoryError, SafetensorError) as error:
            raise self.damaged(name) from error
        except OSError as error:
            if isinstance(self.folder, RemotePath):
                raise StorageError(
                    f"Cannot download {self.folder} to this machine: {error.strerror}. Free some space in "
                    "the temporary folder, or set TMPDIR to a larger one."
                ) from error
            raise _unreadable(error, self.kind) from error
        if isinstance(self.folder, RemotePath):
            self._downloaded[name] = dict(tensors)
        else:
            self._checked.add(name)
        return tensors

    def check_sizes(self) -> None:
        """Find missing and truncated files without reading any."""
        for name, entry in self.files.items():
            path = self.folder / entry["name"]
            if not path.is_file() or path.stat().st_size != entry["bytes"]:
                raise self.damaged(name)

    def damaged(self, part: str | None = None) -> StorageError:
        """The error for a part, or for the manifest."""
        return _damaged(self.folder / (self.files[part]["name"] if part else self.kind.manifest), self.kind)

    @contextlib.contextmanager
    def interpreting(self) -> Iterator[None]:
        """Blame the manifest for fields that are missing, or of the wrong type."""
        try:
            yield
        except (KeyError, TypeError, ValueError, IndexError, AttributeError, OverflowError) as error:
            raise self.damaged() from error


def map_file(path: Path) -> dict[str, Tensor]:
    return safetensors.torch.load_file(path)


def read(folder: AnyPath) -> tuple[dict[str, Any], Parts]:
    """Return the manifest and every part, after checking all checksums."""
    return reading(folder, lambda found: (found.manifest, {name: found.part(name) for name in found.files}))


def reading(folder: AnyPath, read: Callable[[Contents], T]) -> T:
    """`read` of one version of a model's folder, whatever a writer does meanwhile."""
    try:
        with locked(folder, fcntl.LOCK_SH):
            return read_while_replaced(folder / MANIFEST, lambda: read(Contents(folder)))
    except OSError as error:
        raise _unreadable(error, MODEL) from error


def read_manifest(folder: AnyPath, kind: Kind = MODEL) -> dict[str, Any]:
    path = folder / kind.manifest
    try:
        manifest = json.loads(path.read_bytes())
    except OSError as error:
        raise StorageError(
            f"There is no {kind.noun} in {folder} ({kind.manifest}: {error.strerror}). "
            "Pass the output folder of a finished run."
        ) from error
    except (ValueError, RecursionError) as error:
        raise _damaged(path, kind) from error
    if not isinstance(manifest, dict) or manifest.get("format") != kind.format:
        raise StorageError(
            f"{path} is not {kind.description}. Pass a folder that embeddings.{kind.verb} wrote."
        )
    if manifest.get("version") != kind.version:
        raise StorageError(
            f"{path} has format version {manifest.get('version')}, and this release reads {kind.version}. "
            "Upgrade flink-gpu."
        )
    files = manifest.get("files")
    if manifest.pop("sha256", None) != _digest_of(manifest) or not isinstance(files, dict):
        raise _damaged(path, kind)
    for entry in files.values():
        is_entry = isinstance(entry, dict) and entry.keys() >= {"name", "bytes", "sha256"}
        if not (is_entry and isinstance(entry["bytes"], int) and _PART_FILE.fullmatch(str(entry["name"]))):
            raise _damaged(path, kind)
    return manifest


def _publish(partial: Path, path: AnyPath) -> None:
    if isinstance(path, Path):
        sync(partial)
    put(partial, path)


@contextlib.contextmanager
def writing(folder: AnyPath, kind: Kind) -> Iterator[None]:
    """Explain a failure to write."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise StorageError(
            f"Cannot write the {kind.noun} to {folder}: {cause}. Choose a writable folder with free space."
        ) from error


def _digest_of(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _damaged(path: AnyPath, kind: Kind) -> StorageError:
    return StorageError(f"{path} is missing or damaged. Restore it from a copy, or {kind.verb} again.")


def _unreadable(error: OSError, kind: Kind) -> StorageError:
    return StorageError(f"Cannot read {error.filename}: {error.strerror}. Check the {kind.noun}'s path.")
