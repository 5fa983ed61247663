"""Publishing Parquet parts behind a URI, where a folder cannot be renamed or locked.

The new parts are copied in beside the old, under names of their own, and then the old are deleted.
Meanwhile the folder holds a marker that lists both. Readers refuse such a folder, and the next writer
completes or undoes an exchange whose writer was killed.
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from flink_gpu.errors import StorageError, UsageError
from flink_gpu.operators.parquet_folder import (
    is_data_set_name,
    parts_to_replace,
    staging_name,
    staging_pattern,
)
from flink_gpu.storage.paths import INCOMPLETE, RemotePath, for_each
from flink_gpu.storage.replacing import copy_file

_AT_ONCE = 8  # requests
# Among the old files, this is the target itself, where that is a Parquet file.
_ITSELF = ""


@contextmanager
def staging_for(target: RemotePath) -> Iterator[RemotePath]:
    """A hidden folder beside `target`."""
    _settle_abandoned(target)
    staging = target.parent / staging_name(target)
    try:
        staging.mkdir()
        (staging / ".open").touch()  # S3 has no empty folders, and workers look for this one.
        yield staging
    finally:
        staging.delete_tree()
    # Nothing tells a killed writer's folder from a running one's, so only a writer that has won removes them.
    with suppress(StorageError):
        for other in target.parent.glob(staging_pattern(target)):
            other.delete_tree()


def publish(parts: Sequence[RemotePath], target: RemotePath, overwrite: bool) -> None:
    """Make copies of `parts` the data set at `target`."""
    _settle_abandoned(target)
    old = [name for path in parts_to_replace(target, overwrite) for name in _files_in(path, target)]
    write = uuid.uuid4()
    new = [f"part-{number:05}-{write}.parquet" for number in range(len(parts))]
    if _ITSELF not in old:
        target.mkdir()
    (target / INCOMPLETE).write_bytes(json.dumps({"old": old, "new": new}).encode())
    try:
        for_each(zip(parts, new, strict=True), lambda pair: copy_file(pair[0], target / pair[1]), _AT_ONCE)
    except FileNotFoundError:
        pass  # Another writer has removed the staging folder.
    finally:
        is_complete = _settle(target, old, new)
    if not is_complete:
        raise StorageError(f"Another write to {target} has displaced this one. Run them one after another.")


def _settle(target: RemotePath, old: list[str], new: list[str]) -> bool:
    """Complete an exchange whose new parts have all arrived, undo any other, and return which it was."""
    if not (present := {path.name for path in target.iterdir()}):
        return False  # On HDFS, a listing that fails looks empty.
    is_complete = present >= set(new)
    spare = old if is_complete else new
    for_each(
        spare, lambda name: (target if name == _ITSELF else target / name).unlink(missing_ok=True), _AT_ONCE
    )
    folders = {name[:at] for name in spare for at, letter in enumerate(name) if letter == "/"}
    for name in sorted(folders, reverse=True):
        with suppress(OSError):
            (target / name).rmdir()
    (target / INCOMPLETE).unlink(missing_ok=True)
    return is_complete


def _settle_abandoned(target: RemotePath) -> None:
    try:
        listed = json.loads((target / INCOMPLETE).read_bytes())
        old, new = list(listed["old"]), list(listed["new"])
        if not new or not all(map(is_data_set_name, [*new, *(name for name in old if name != _ITSELF)])):
            raise ValueError
    except FileNotFoundError:
        return
    except (AttributeError, LookupError, TypeError, ValueError):
        raise UsageError(
            f"{target / INCOMPLETE} is not from write_parquet, so nothing is replaced. Move it, or choose "
            "another path."
        ) from None
    _settle(target, old, new)


def _files_in(path: RemotePath, target: RemotePath) -> list[str]:
    """Their names from `target` on."""
    if path.is_dir():
        return [name for entry in path.iterdir() for name in _files_in(entry, target)]
    return [path.path.removeprefix(target.path).lstrip("/")]
