"""Putting exported files into a folder that may hold the user's own."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from flink_gpu.errors import StorageError
from flink_gpu.storage.paths import AnyPath
from flink_gpu.storage.replacing import file_digest, replacing, transfer_folder

DESCRIPTION = "export.json"


def export_files(
    folder: AnyPath, description: Mapping[str, Any], write: Callable[[Path], None]
) -> list[AnyPath]:
    """Have `write` fill a scratch folder, move its files into `folder`, and return their paths.

    So a failure leaves no half-written file. Only the files of earlier exports are replaced: the
    description lists them as `written`.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _scratch_for(folder) as place:
            write(scratch := Path(place))
            names = {DESCRIPTION, *(path.name for path in scratch.iterdir())}
            earlier = _earlier_files(folder, description, names)
            written = {**description, "written": sorted(names | earlier)}
            (scratch / DESCRIPTION).write_text(json.dumps(written, indent=1) + "\n")
            for taken in (folder / name for name in sorted(names - earlier)):
                if taken.exists() and not _is_alike(taken, scratch / taken.name):
                    raise StorageError(f"{taken} is not from an export. Move it, or choose another folder.")
            # The description goes first, so that it lists whatever an interrupted export leaves.
            for name in sorted(names, key=DESCRIPTION.__ne__):
                with replacing(folder / name) as partial:
                    shutil.move(scratch / name, partial)
    except OSError as error:
        raise StorageError(
            f"Cannot export to {folder}: {error.strerror or error}. Choose a writable folder with free space."
        ) from error
    return [folder / name for name in sorted(names)]


def _scratch_for(folder: AnyPath) -> AbstractContextManager[str | Path]:
    if isinstance(folder, Path):
        return tempfile.TemporaryDirectory(prefix=".export-", dir=folder)
    return transfer_folder()


def _is_alike(path: AnyPath, new: Path) -> bool:
    return (
        path.is_file() and path.stat().st_size == new.stat().st_size and file_digest(path) == file_digest(new)
    )


def _earlier_files(folder: AnyPath, description: Mapping[str, Any], names: set[str]) -> set[str]:
    with suppress(FileNotFoundError, AttributeError, LookupError, TypeError, ValueError):
        earlier = json.loads((folder / DESCRIPTION).read_bytes())
        if earlier["format"].startswith("flink-gpu-"):
            # A description without the list vouches for the files of its own kind.
            is_alike = all(earlier[key] == description[key] for key in ("format", "files"))
            return set(earlier.get("written", names if is_alike else [DESCRIPTION]))
    return set()
