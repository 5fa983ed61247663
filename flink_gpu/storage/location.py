"""Where the persisted tables are. The Java side is `sql/cache/TableFolder.java`."""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
from pathlib import Path

from flink_gpu.errors import StorageError
from flink_gpu.storage.block_store import BlockStore

_TABLES = Path("flink-gpu", "tables")


def open_store(setting: str | None, identity: str | None = None) -> BlockStore:
    """The store that `gpu.persist.dir` names. `identity` is a file that a job's client sees in it."""
    root = str(_default_folder()) if setting is None else setting
    store = BlockStore(root if "://" in root else os.path.abspath(os.path.expanduser(root)))
    if identity is not None and not store.top.has(identity):
        raise StorageError(
            f"{store.top.path} is another folder on {os.uname().nodename} than on the job's client: the "
            "folder is not shared. Set gpu.persist.dir to a folder that the client and every TaskManager "
            "share, or to an s3:// or hdfs:// URI."
        )
    return store


def _default_folder() -> Path:
    data = Path(os.environ.get("XDG_DATA_HOME", ""))
    folder = (data if data.is_absolute() else Path.home() / ".local" / "share") / _TABLES
    former = Path.home() / ".cache" / _TABLES
    if former.exists() and not folder.exists():
        try:
            _move(former, folder)
        except OSError as failure:
            raise StorageError(
                f"The persisted tables cannot be moved from {former} to {folder}: {failure}. Move them "
                "yourself, or set gpu.persist.dir."
            ) from None
    return folder


def _move(former: Path, folder: Path) -> None:
    """Leave a link behind, since running jobs know the former path."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / ".moving").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if folder.exists():
            return
        if former.is_symlink():
            folder.symlink_to(former.resolve())
            return
        try:
            former.rename(folder)
        except OSError as failure:
            if failure.errno != errno.EXDEV:
                raise
            copy = folder.with_name(".tables-partial")
            shutil.rmtree(copy, ignore_errors=True)
            shutil.copytree(former, copy, symlinks=True)
            os.sync()
            copy.rename(folder)
            shutil.rmtree(former)
        former.symlink_to(folder)
