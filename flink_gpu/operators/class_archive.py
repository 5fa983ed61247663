"""Class-data sharing for PyFlink's JVM, which otherwise spends seconds on loading Flink's classes."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from flink_gpu.storage.user_cache import private_cache

# Each has about 110 MB.
_KEPT = 3
# The JVM would print a line for each class that it leaves out, and for an archive that it cannot use.
_QUIET = "-Xlog:cds*=off"


def flags_for(files: Iterable[Path], other_flags: str) -> str:
    """Flags that use the archive of these jars and this Java, or have `embedded/ClassArchive` write it."""
    folder = private_cache("classes")
    # PyFlink splits the flags at spaces.
    if folder is None or len(str(folder).split()) > 1:
        return ""
    versions = [(str(file), file.stat().st_size, file.stat().st_mtime) for file in files]
    archive = folder / f"{hashlib.sha256(repr([versions, other_flags]).encode()).hexdigest()[:16]}.jsa"
    with suppress(OSError):
        os.utime(archive)
        return f"-XX:SharedArchiveFile={archive} {_QUIET}"
    _remove_least_used(folder)
    return f"-XX:+RecordDynamicDumpInfo -Dflink-gpu.class-archive={archive} {_QUIET}"


def _remove_least_used(folder: Path) -> None:
    with suppress(OSError):  # Another program does the same.
        newest_first = sorted(folder.iterdir(), key=lambda file: -file.stat().st_mtime)
        kept = list(dict.fromkeys(file.name.partition(".")[0] for file in newest_first))[: _KEPT - 1]
        for file in newest_first:
            if file.name.partition(".")[0] not in kept:
                file.unlink()
