"""A file that a table reads, on a disk or behind a URI, as it was when the table was defined."""

from __future__ import annotations

import os
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import pyarrow as pa

from flink_gpu.errors import DataError, StorageError
from flink_gpu.storage.paths import AnyPath, open_native

_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".lz4": "lz4"}
_CHECKED_BYTES = 16 << 10  # at each end


@dataclass(frozen=True)
class File:
    source: AnyPath
    size: int
    modified: int  # nanoseconds since 1970
    keys: Mapping[str, str | None] = field(compare=False)  # of the `key=value` folders that it lies in
    checksum: int | None = None
    found_at: float = field(default_factory=time.time, compare=False)

    @property
    def path(self) -> str:
        return str(self.source)

    @property
    def compression(self) -> str | None:
        return _CODECS.get(os.path.splitext(self.path)[1].lower())

    @property
    def suffix(self) -> str:
        """The format's extension in lower case: `.tsv` for `train.TSV.gz`."""
        name = os.path.splitext(self.path)[0] if self.compression else self.path
        return os.path.splitext(name)[1].lower()

    @contextmanager
    def open(self, *, as_stored: bool = False) -> Iterator[pa.NativeFile]:
        """The file's bytes, decompressed unless `as_stored`. Any failure to read them names the file."""
        try:
            with open_native(self.source) as stored:
                yield stored if as_stored else pa.input_stream(stored, self.compression)
        except FileNotFoundError:
            raise StorageError(
                f"{self.path} is missing on {os.uname().nodename}. On a cluster, every TaskManager must "
                "see the file at this path."
            ) from None
        except PermissionError:
            raise StorageError(f"{self.path} cannot be read: permission denied.") from None
        except (OSError, UnicodeDecodeError, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise DataError(f"{self.path} is damaged or in another format: {error}") from None

    def checksum_of_ends(self) -> int:
        with self.open(as_stored=True) as stream:
            start = stream.read(_CHECKED_BYTES)
            stream.seek(max(len(start), stream.size() - _CHECKED_BYTES))
            return zlib.crc32(start + stream.read())

    def check_unchanged(self) -> None:
        with self.open(as_stored=True):
            now = self.source.stat()
        # A TaskManager may hold an earlier copy, whose time is that of the copying. Clocks are coarse.
        is_rewritten = now.st_mtime_ns != self.modified and now.st_mtime_ns / 1e9 > self.found_at - 2
        if self.checksum is not None and (self.size <= 2 * _CHECKED_BYTES or not is_rewritten):
            is_rewritten = self.checksum != self.checksum_of_ends()
        if is_rewritten or now.st_size != self.size:
            raise StorageError(f"{self.path} changed after its table was defined. Read it again.")
