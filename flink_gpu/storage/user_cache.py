"""The user's cache folder, for files that can be fetched or made again."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "flink-gpu" / name


def private_cache(name: str) -> Path | None:
    """A folder for code that this user's processes run. None where it cannot be made, or others may write."""
    folder = cache_folder(name)
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    is_private = status.st_uid == os.getuid() and not status.st_mode & 0o022
    return folder if is_private and os.access(folder, os.W_OK) else None
