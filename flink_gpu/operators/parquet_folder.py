"""Publishing a folder of Parquet parts, in the place of a data set's but of nothing else.

An existing folder stays the same folder, with its permissions, links and whoever works in it. It moves into
the staging folder while its parts are exchanged, so a reader finds the old parts, no folder, or the new.
"""

from __future__ import annotations

import fcntl
import fnmatch
import glob
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from flink_gpu.errors import StorageError, UsageError
from flink_gpu.storage.paths import RemotePath
from flink_gpu.storage.replacing import keep_permissions, locked

P = TypeVar("P", Path, RemotePath)

# As this package, Spark, Databricks, Dask and PyArrow name them.
_PART = re.compile(
    r"(part[-.]\d+(-(tid-)?[-0-9a-f]{36,})?([-._]c\d+)?|[0-9a-f]{32}-\d+)"
    r"(\.(snappy|gz|zstd|lz4\w*|br|brotli|lzo))?\.parquet"
)
_BOOKKEEPING = re.compile(r"_SUCCESS|_(common_)?metadata|_(started|committed)_\w+")
_REPLACED, _OLD_PARTS, _NEW_PARTS = "replaced", "old", "new"


def parts_to_replace(target: P, overwrite: bool) -> list[P]:
    """What must go from `target`. Other hidden files stay, since readers skip them."""
    if target.is_dir():
        found = [path for path in target.iterdir() if _is_of_a_data_set(path) or not _is_hidden_file(path)]
        if target.parent == target:  # A bucket holds its own staging folders.
            found = [path for path in found if not fnmatch.fnmatchcase(path.name, staging_pattern(target))]
        foreign = [path for path in found if not _is_of_a_data_set(path)]
    else:
        found = [target] * target.exists()
        foreign = [path for path in found if not _is_parquet(path)]
    if found and not overwrite:
        raise UsageError(f"{target} exists. Pass overwrite=True to replace it.")
    if foreign:
        raise UsageError(
            f"{min(foreign)} is not a part of a Parquet data set, so nothing is replaced. Move it, or choose "
            "another path."
        )
    return found


def is_data_set_name(name: str) -> bool:
    """Whether a file's name, with any folders between it and the data set's, is one of a data set."""
    *folders, file = name.split("/")
    file = re.sub(r"^\.(.*)\.crc$", r"\1", file)
    return all("=" in folder for folder in folders) and bool(
        _PART.fullmatch(file) or _BOOKKEEPING.fullmatch(file)
    )


def staging_name(target: P) -> str:
    return f".{target.name}.{uuid.uuid4().hex[:12]}"


def staging_pattern(target: P) -> str:
    return f".{glob.escape(target.name)}.{'[0-9a-f]' * 12}"


@contextmanager
def staging_for(target: Path) -> Iterator[Path]:
    """A folder beside `target`, and no more open than it."""
    staging = target.with_name(staging_name(target))
    try:
        _settle_abandoned(target)
        staging.mkdir(parents=True)
        with locked(staging, fcntl.LOCK_EX | fcntl.LOCK_NB):
            try:
                if target.is_dir():
                    keep_permissions(staging, target)
                yield staging
            finally:
                _settle(staging, target)
    except OSError as failure:
        raise StorageError(f"{target} cannot be written: {failure.strerror or failure}.") from None


def publish(finished: Path, target: Path, overwrite: bool) -> None:
    """Put the parts in `finished`, a folder in the staging folder, at `target` by the end of the staging."""
    staging, old_parts = finished.parent, parts_to_replace(target, overwrite)
    if model := next((path for path in old_parts if path.suffix == ".parquet" and path.is_file()), None):
        for part in finished.iterdir():
            keep_permissions(part, model)
    if target.is_dir():
        (staging / _OLD_PARTS).mkdir()
        target.rename(staging / _REPLACED)
        for part in old_parts:
            (staging / _REPLACED / part.name).rename(staging / _OLD_PARTS / part.name)
        finished.rename(staging / _NEW_PARTS)
        return
    if old_parts:
        target.rename(staging / _REPLACED)
    finished.rename(target)


def _settle(staging: Path, target: Path) -> None:
    """Complete an exchange that has reached its new parts, undo any other, and remove the staging folder."""
    replaced = staging / _REPLACED
    if replaced.is_dir():
        parts = staging / (_NEW_PARTS if (staging / _NEW_PARTS).exists() else _OLD_PARTS)
        for part in list(parts.glob("*")):
            part.rename(replaced / part.name)
    if replaced.is_dir() or (replaced.exists() and not target.exists()):
        replaced.rename(target)
    shutil.rmtree(staging, ignore_errors=True)


def _settle_abandoned(target: Path) -> None:
    """Clean up after clients that were killed while they wrote to the same place."""
    for staging in target.parent.glob(staging_pattern(target)):
        with suppress(OSError), locked(staging, fcntl.LOCK_EX | fcntl.LOCK_NB):
            _settle(staging, target)


def _is_of_a_data_set(path: P) -> bool:
    if path.is_dir():
        return "=" in path.name and not path.is_symlink() and all(map(_is_of_a_data_set, path.iterdir()))
    return is_data_set_name(path.name)


def _is_hidden_file(path: P) -> bool:
    return path.name.startswith((".", "_")) and not path.is_dir()


def _is_parquet(path: P) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"
