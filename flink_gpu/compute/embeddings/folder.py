"""A folder of safetensors files under one manifest, replaced atomically.

Files are named by their checksum and never change. Writing adds the new files, swaps the manifest, and
only then removes the old ones, so a kill at any moment leaves the old contents or the new.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from flink_gpu.errors import StorageError

MANIFEST = "model.json"
FORMAT = "flink-gpu-embeddings"
VERSION = 1

Parts = dict[str, dict[str, Tensor]]
_PART_FILE = re.compile(r"[a-z0-9-]+-[0-9a-f]{16}\.safetensors")
_PARTIAL = ".partial"


def prepare(folder: Path) -> None:
    """Make sure that `folder` can be written, and that doing so destroys nothing foreign."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder, fcntl.LOCK_EX):
            (folder / _PARTIAL).touch()
            (folder / _PARTIAL).unlink()
        is_foreign = (folder / MANIFEST).exists() and FORMAT.encode() not in (folder / MANIFEST).read_bytes()
    except OSError as error:
        raise _unwritable(folder, error) from error
    if is_foreign:
        raise StorageError(
            f"{folder / MANIFEST} is not an embedding model. Move it, or choose another folder."
        )


def write(folder: Path, description: Mapping[str, Any], parts: Parts) -> None:
    prepare(folder)
    partial = folder / _PARTIAL
    try:
        with _locked(folder, fcntl.LOCK_EX) as directory:
            try:
                files = {name: _write_part(folder, name, tensors) for name, tensors in parts.items()}
                manifest = {"format": FORMAT, "version": VERSION, **description, "files": files}
                partial.write_text(json.dumps(manifest | {"sha256": _digest_of(manifest)}, indent=1) + "\n")
                os.fsync(directory)
                _commit(partial, folder / MANIFEST)
                os.fsync(directory)
            finally:
                partial.unlink(missing_ok=True)
            _remove_parts(folder, keep={entry["name"] for entry in files.values()})
    except (OSError, SafetensorError) as error:
        raise _unwritable(folder, error) from error


def read(folder: Path) -> tuple[dict[str, Any], Parts]:
    """Return the manifest and every part, after checking all checksums."""
    try:
        with _locked(folder, fcntl.LOCK_SH):
            manifest = read_manifest(folder)
            return manifest, {name: _read_part(folder, entry) for name, entry in manifest["files"].items()}
    except OSError as error:
        raise StorageError(
            f"Cannot read {error.filename}: {error.strerror}. Check the model's path."
        ) from error


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except OSError as error:
        raise StorageError(
            f"There is no model in {folder} ({MANIFEST}: {error.strerror}). "
            "Pass the output folder of a finished run."
        ) from error
    except ValueError as error:
        raise _damaged(path) from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise StorageError(f"{path} is not an embedding model. Pass a folder that embeddings.train wrote.")
    if manifest.get("version") != VERSION:
        raise StorageError(
            f"{path} has format version {manifest.get('version')}, and this release reads {VERSION}. "
            "Upgrade flink-gpu."
        )
    if manifest.pop("sha256", None) != _digest_of(manifest):
        raise _damaged(path)
    return manifest


def _write_part(folder: Path, name: str, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    partial = folder / _PARTIAL
    safetensors.torch.save_file(
        {key: value.detach().cpu().contiguous() for key, value in tensors.items()}, partial
    )
    # safetensors creates private files; a model is as readable as its folder.
    partial.chmod(folder.stat().st_mode & 0o666)
    digest = _file_digest(partial)
    path = folder / f"{name}-{digest[:16]}.safetensors"
    _commit(partial, path)
    return {"name": path.name, "bytes": path.stat().st_size, "sha256": digest}


def _read_part(folder: Path, entry: Mapping[str, Any]) -> dict[str, Tensor]:
    if not _PART_FILE.fullmatch(entry["name"]):
        raise _damaged(folder / MANIFEST)
    path = folder / entry["name"]
    if not path.is_file() or _file_digest(path) != entry["sha256"]:
        raise _damaged(path)
    return safetensors.torch.load_file(path)


def _remove_parts(folder: Path, keep: set[str]) -> None:
    for path in folder.iterdir():
        if _PART_FILE.fullmatch(path.name) and path.name not in keep:
            path.unlink()


def _commit(partial: Path, path: Path) -> None:
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    partial.replace(path)


@contextlib.contextmanager
def _locked(folder: Path, mode: int) -> Iterator[int]:
    directory = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        # Some network file systems cannot lock a folder. One writer is safe without the lock.
        with contextlib.suppress(OSError):
            fcntl.flock(directory, mode)
        yield directory
    finally:
        os.close(directory)


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest_of(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _damaged(path: Path) -> StorageError:
    return StorageError(f"{path} is missing or damaged. Restore it from a copy, or train again.")


def _unwritable(folder: Path, error: Exception) -> StorageError:
    cause = getattr(error, "strerror", None) or error
    return StorageError(
        f"Cannot write the model to {folder}: {cause}. Choose a writable folder with free space."
    )
