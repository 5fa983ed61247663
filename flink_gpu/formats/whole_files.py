"""Files such as images or documents, each as one row of its path and its bytes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import pyarrow as pa

from flink_gpu.checks import check_count
from flink_gpu.errors import DataError
from flink_gpu.formats.files import File
from flink_gpu.formats.listing import Paths, find_files
from flink_gpu.formats.scan import BATCH_BYTES, Columns, Scan, Split, runs
from flink_gpu.storage.paths import for_each

MAX_FILE_BYTES = 1 << 30
_BYTES_PER_FILE = 4 << 10  # what opening a file costs, so that tiny ones are spread over subtasks too


class WholeFileScan(Scan):
    """Splits are runs of `files`."""

    schema = pa.schema([("path", pa.string()), ("content", pa.binary())])

    def __init__(self, files: list[File], split_bytes: int) -> None:
        self.files = files
        self.splits = [Split(files[run[0]], *run) for run in _runs(files, split_bytes)]

    def _read(self, split: Split, columns: list[str]) -> Iterator[Columns]:
        files = self.files[split.start : split.stop]
        for start, stop, _ in _runs(files, BATCH_BYTES):
            found = {"path": pa.array([file.path for file in files[start:stop]], pa.string())}
            if "content" in columns:
                found["content"] = pa.array(for_each(files[start:stop], _content), pa.binary())
            yield found


def scan_files(path: Paths, *, split_bytes: int = BATCH_BYTES) -> WholeFileScan:
    """Plans the reading of files as they are stored. Nothing is decompressed."""
    split_bytes = check_count(split_bytes, "split_bytes")
    files = find_files(path, checksums=False)
    if (largest := max(files, key=lambda file: file.size)).size > MAX_FILE_BYTES:
        raise DataError(
            f"{largest.path} has {largest.size:,} bytes; the limit for a row is {MAX_FILE_BYTES:,}. "
            "Leave it out with a glob."
        )
    for file in files:
        if re.search(r"[\udc80-\udcff]", file.path):
            raise DataError(f"The name {file.path!r} is not UTF-8, so no STRING holds it. Rename the file.")
    return WholeFileScan(files, split_bytes)


def _content(file: File) -> bytes:
    with file.open(as_stored=True) as stream:
        content = stream.read()
    file.check_unchanged()
    return content


def _runs(files: Sequence[File], enough: int) -> Iterator[tuple[int, int, int]]:
    return runs([file.size + _BYTES_PER_FILE for file in files], enough)
