"""Replacing a file among the user's own: in one step, through its link, and with its permissions.

A file for a URI is written on this machine first, and uploaded whole.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from flink_gpu.errors import StorageError
from flink_gpu.storage.folders import sync
from flink_gpu.storage.paths import AnyPath, RemotePath

T = TypeVar("T")

PARTIAL_FILE = re.compile(r"\.partial-[0-9a-f]{32}")
_TRANSFER_PREFIX = "flink-gpu-transfer-"
_READ_BYTES = 8 << 20


@contextmanager
def replacing(path: AnyPath) -> Iterator[Path]:
    """Yield a local path to write to. What it holds at the end takes the place of `path`."""
    path = Path(os.path.realpath(path)) if isinstance(path, Path) else path
    with partial_for(path.parent) as partial:
        yield partial
        put(partial, path)


@contextmanager
def partial_for(folder: AnyPath) -> Iterator[Path]:
    """A local path for a file that `put` will move into `folder`."""
    if isinstance(folder, RemotePath):
        with transfer_folder() as local:
            yield local / "partial"
        return
    path = folder / partial_name()
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def partial_name() -> str:
    return f".partial-{uuid.uuid4().hex}"


def put(partial: Path, path: AnyPath, *, durable: bool = False) -> None:
    if isinstance(path, RemotePath):
        with partial.open("rb") as file:
            return path.upload(file)
    if durable:
        sync(partial)
    keep_permissions(partial, path)
    partial.replace(path)


def write_durably(path: AnyPath, content: bytes) -> None:
    """Replace the file in one step, which a power cut does not undo."""
    if isinstance(path, RemotePath):
        return path.write_bytes(content)
    with partial_for(path.parent) as partial:
        partial.write_bytes(content)
        put(partial, path, durable=True)
    sync(path.parent)


def copy_file(source: AnyPath, target: AnyPath) -> None:
    """The `target` appears whole or not at all. A local one shares a local source's bytes if it can."""
    if isinstance(source, RemotePath) and isinstance(target, RemotePath):
        with suppress(OSError):  # The server copies by itself, but at most 5 GB.
            if source.system.type_name == "s3" and source.system == target.system:
                return source.system.copy_file(source.path, target.path)
    if isinstance(target, RemotePath):
        with on_this_machine(source) as local:
            return put(local, target)
    with partial_for(target.parent) as partial:
        if isinstance(source, RemotePath):
            source.download(partial)
        else:
            try:
                os.link(source, partial)
            except OSError:
                shutil.copyfile(source, partial)
        put(partial, target, durable=True)


@contextmanager
def on_this_machine(path: AnyPath) -> Iterator[Path]:
    """The file or folder itself, or a copy that lasts for the block. A mapping of a file outlasts it."""
    if isinstance(path, Path):
        yield path
        return
    with transfer_folder() as folder:
        _download(path, folder / "copy")
        yield folder / "copy"


@contextmanager
def transfer_folder() -> Iterator[Path]:
    """A temporary local folder. Those of killed processes, whose locks are free, are removed first."""
    for other in Path(tempfile.gettempdir()).glob(f"{_TRANSFER_PREFIX}*"):
        with suppress(OSError), locked(other, fcntl.LOCK_EX | fcntl.LOCK_NB):
            if time.time() - other.stat().st_mtime > 60:  # A new one is not locked yet.
                shutil.rmtree(other)
    with tempfile.TemporaryDirectory(prefix=_TRANSFER_PREFIX) as name, locked(Path(name), fcntl.LOCK_EX):
        yield Path(name)


@contextmanager
def locked(folder: AnyPath, mode: int) -> Iterator[None]:
    """Hold an `flock`, where there are any. One writer is safe without it."""
    if isinstance(folder, RemotePath):
        yield
        return
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, mode)
        except OSError as refusal:
            if isinstance(refusal, BlockingIOError):  # Otherwise the file system has no locks.
                raise
        yield
    finally:
        os.close(descriptor)


def read_while_replaced(manifest: AnyPath, read: Callable[[], T]) -> T:
    """`read()`, again if it fails while `manifest` changes. No lock keeps a remote folder's writer away."""
    if isinstance(manifest, Path):
        return read()

    def version() -> bytes | None:
        with suppress(FileNotFoundError):
            return manifest.read_bytes()
        return None

    while True:
        before = version()
        try:
            return read()
        except StorageError:
            if version() == before:
                raise


def keep_permissions(new: Path, old: Path) -> None:
    """Give `new` the mode of `old`, if there is one, and its owner as far as this user may."""
    if not old.exists():
        return
    status = old.stat()
    for owner in (-1, status.st_uid):
        with suppress(OSError):
            os.chown(new, owner, status.st_gid)
    shutil.copymode(old, new)


def file_digest(path: AnyPath) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        # Each read of a remote file is a request.
        while chunk := file.read(_READ_BYTES if isinstance(path, RemotePath) else 1 << 18):
            digest.update(chunk)
    return digest.hexdigest()


def is_named_by_digest(path: AnyPath) -> bool:
    """Whether a file's name ends in the start of its SHA-256, as the parts of a stored model do."""
    with suppress(OSError, StorageError):
        return not path.is_symlink() and Path(path.name).stem.endswith(f"-{file_digest(path)[:16]}")
    return False


def _download(path: RemotePath, target: Path) -> None:
    if not path.is_dir():
        return path.download(target)
    target.mkdir()
    for entry in path.iterdir():
        if entry.name not in ("", ".", ".."):  # S3 allows any key.
            _download(entry, target / entry.name)
