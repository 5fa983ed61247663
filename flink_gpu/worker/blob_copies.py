"""A worker's copies of the large blobs that clients have put in the persist folder.

A blob is a pickle, and others may write to that folder. So a worker only maps a private copy, which it has
compared with the checksum in the job.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypedDict

from flink_gpu.errors import StorageError
from flink_gpu.storage.block_store import BlockStore
from flink_gpu.storage.folders import patiently

BLOB_FILE = "blob"
_PIECE_BYTES = 32 << 20


class SharedBlob(TypedDict):
    root: str
    generation: str
    bytes: int
    sha256: str


class BlobCopies:
    """They lie in the worker's `folder`. Other workers link to them, so a TaskManager reads each once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sources: dict[Path, SharedBlob] = {}

    def open(self, blob: SharedBlob) -> int:
        """A descriptor of the copy."""
        copy = self._folder / f"blob-{blob['generation']}"
        with suppress(FileNotFoundError):
            return os.open(copy, os.O_RDONLY)
        with open(self._folder.parent / "blobs.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for neighbours in self._folder.parent.glob(f"*/{copy.name}"):
                with suppress(FileExistsError, FileNotFoundError):
                    os.link(neighbours, copy)
            if not copy.exists():
                self._fetch(blob, copy)
            descriptor = os.open(copy, os.O_RDONLY)
        self._sources[copy] = blob
        return descriptor

    def forget_what_is_gone(self) -> None:
        for copy, blob in list(self._sources.items()):
            with suppress(StorageError):
                if not BlockStore(blob["root"]).folder(blob["generation"]).has(BLOB_FILE):
                    del self._sources[copy]
                    copy.unlink(missing_ok=True)

    def _fetch(self, blob: SharedBlob, copy: Path) -> None:
        store, checksum = BlockStore(blob["root"]), hashlib.sha256()
        unchecked = self._folder / "unchecked-blob"
        store.require_open(blob["generation"])
        source = store.folder(blob["generation"])
        try:
            with unchecked.open("wb") as file:
                for start in range(0, blob["bytes"], _PIECE_BYTES):
                    [piece] = patiently(
                        partial(source.read_ranges, BLOB_FILE, [range(start, start + _PIECE_BYTES)])
                    )
                    checksum.update(piece)
                    file.write(piece)
            if checksum.hexdigest() != blob["sha256"]:
                raise StorageError(
                    f"{source.file(BLOB_FILE)}, which holds a function's constants, has been changed since "
                    "this program wrote it. Delete it, and make the call again."
                )
            unchecked.rename(copy)
        except OSError as failure:
            raise StorageError(
                f"A function's {blob['bytes']:,} bytes of constants cannot be written to {self._folder}: "
                f"{failure.strerror}. Free some space there."
            ) from None
        finally:
            unchecked.unlink(missing_ok=True)
