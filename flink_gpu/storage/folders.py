"""A folder on a local disk, S3 or HDFS, with atomic writes and errors that name the file."""

from __future__ import annotations

import json
import os
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
from pyarrow import fs

from flink_gpu.errors import StorageError
from flink_gpu.runtime.interrupts import uninterrupted

T = TypeVar("T")


class MissingFileError(StorageError):
    """A stored file does not exist."""


class DamagedError(StorageError):
    """A stored file does not match its checksum."""


@lru_cache(maxsize=16)
def file_system(location: str) -> tuple[fs.FileSystem, str]:
    if "://" not in location:
        return fs.LocalFileSystem(), location
    scheme, _, rest = location.partition("://")
    host, _, path = rest.partition("?")[0].partition("/")
    if scheme == "s3" and ":" in host and "@" not in host and "@" in path:
        # Arrow would take the rest of the secret for a path, and quote it.
        raise StorageError("The s3:// URI has a slash in its credentials. Write it as %2F.")
    try:
        return fs.FileSystem.from_uri(location)
    except (OSError, pa.ArrowException) as failure:
        # The URI may hold credentials, and Arrow's message may quote it.
        reason = str(failure).replace(location, "the URI")
        if "Unrecognized filesystem" in reason:
            reason = "the scheme is unknown. Use a local path, or an s3:// or hdfs:// URI."
        raise StorageError(f"The {scheme}:// folder cannot be opened: {reason}") from None


@dataclass(frozen=True)
class Folder:
    system: fs.FileSystem
    path: str

    @staticmethod
    def at(location: str) -> Folder:
        system, path = file_system(location)
        return Folder(system, path.rstrip("/"))

    def __truediv__(self, name: str) -> Folder:
        return Folder(self.system, self.file(name))

    @property
    def is_local(self) -> bool:
        return isinstance(self.system, fs.LocalFileSystem)

    def file(self, name: str) -> str:
        assert name not in ("", ".", "..") and "/" not in name
        return f"{self.path}/{name}"

    def create(self) -> None:
        if self.system.type_name != "s3":
            with self._explaining("created", self.path):
                self.system.create_dir(self.path)

    def entries(self) -> dict[str, fs.FileInfo]:
        """The files and folders here by name, without unfinished writes."""
        with self._explaining("listed", self.path):
            while True:
                # A listing fails where an entry vanishes under it.
                with suppress(FileNotFoundError):
                    found = self.system.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
                    return {info.base_name: info for info in found if not info.base_name.startswith(".")}

    def names(self) -> list[str]:
        """The names alone. Unlike `entries`, this sees a small folder as it was at one moment."""
        if not self.is_local:
            return list(self.entries())
        with self._explaining("listed", self.path), suppress(FileNotFoundError):
            return [name for name in os.listdir(self.path) if not name.startswith(".")]
        return []

    def has(self, name: str) -> bool:
        with self._explaining("read", self.file(name)):
            return self.system.get_file_info(self.file(name)).type != fs.FileType.NotFound

    def modified(self, name: str) -> float:
        """When the file was last written, in seconds since 1970."""
        with self._explaining("read", self.file(name)):
            if (nanoseconds := self.system.get_file_info(self.file(name)).mtime_ns) is None:
                raise FileNotFoundError
            return nanoseconds / 1e9

    def read(self, name: str) -> pa.Buffer:
        with self._explaining("read", self.file(name)), self.system.open_input_file(self.file(name)) as file:
            return file.read_buffer()

    def read_ranges(self, name: str, ranges: Sequence[range]) -> list[pa.Buffer]:
        """Each range in memory of its own. One that passes the file's end comes back short."""
        with self._explaining("read", self.file(name)), self.system.open_input_file(self.file(name)) as file:
            size = file.size()
            if self.is_local or len(ranges) < 3 or 2 * sum(map(len, ranges)) < size:
                return [_read_range(file, part, size) for part in ranges]
            whole = memoryview(file.read_buffer())  # A request costs more than the bytes that it spares.
            return [pa.py_buffer(bytes(whole[part.start : part.stop])) for part in ranges]

    def touch(self, name: str, *, durable: bool = False) -> None:
        """Make an empty file."""
        with self._explaining("written", self.file(name)):
            self.system.open_output_stream(self.file(name), compression=None).close()
            self._sync(self.path, durable)

    def write(self, name: str, contents: bytes | pa.Buffer, *, durable: bool = False) -> None:
        """Replace the file in one step. With `durable`, it also survives a power cut."""
        target = self.file(name)
        # An object store publishes an object whole or not at all.
        staging = target if self.system.type_name == "s3" else self.file(f".{uuid.uuid4().hex}")
        # PyArrow publishes what it has when the file closes, even after Ctrl-C.
        with uninterrupted(is_brief=True), self._explaining("written", target):
            try:
                with self.system.open_output_stream(staging, compression=None) as file:
                    file.write(contents)
                if staging != target:
                    self._sync(staging, durable)
                    self.system.move(staging, target)
                    self._sync(self.path, durable)
            except OSError:
                if staging != target:
                    with suppress(OSError):
                        self.system.delete_file(staging)
                raise

    def read_record(self, name: str, newest_format: int) -> dict[str, Any]:
        """Read what `write_record` wrote, checking its checksum and format version."""
        contents = self.read(name).to_pybytes()
        try:
            record = json.loads(contents)
            intact = record.pop("crc32") == _record_checksum(record) and isinstance(record["format"], int)
        except (ValueError, KeyError, AttributeError, TypeError, RecursionError):
            intact = False
        if not intact:
            raise self.damaged(name)
        if record["format"] > newest_format:
            raise StorageError(
                f"{self.file(name)} has format {record['format']}, and this version reads up to "
                f"{newest_format}. Upgrade flink-gpu."
            )
        return record

    def write_record(self, name: str, record: dict[str, Any], *, durable: bool = False) -> None:
        signed = {**record, "crc32": _record_checksum(record)}
        self.write(name, json.dumps(signed).encode(), durable=durable)

    def damaged(self, name: str) -> DamagedError:
        return DamagedError(
            f"{self.file(name)} is damaged: it does not match its checksum. Persist the table again."
        )

    def delete_file(self, name: str) -> None:
        with self._explaining("deleted", self.file(name)), suppress(FileNotFoundError):
            self.system.delete_file(self.file(name))

    def delete(self) -> None:
        """Remove the folder as far as possible. Another process may be removing it too."""
        with suppress(OSError):
            self.system.delete_dir(self.path)

    def sync(self) -> None:
        """Make the folder's own entries survive a power cut."""
        with self._explaining("written", self.path):
            self._sync(self.path, durable=True)

    def _sync(self, path: str, durable: bool) -> None:
        if durable and self.is_local:
            sync(Path(path))

    @contextmanager
    def _explaining(self, action: str, path: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise MissingFileError(f"{path} cannot be {action}: it, or its folder, does not exist.") from None
        except OSError as failure:
            reason = os.strerror(failure.errno) if failure.errno else str(failure)
            raise StorageError(
                f"{path} cannot be {action}: {reason}. Check its space and permissions, or choose "
                "another folder."
            ) from None


def sync(path: object) -> None:
    """Make a local file, or a folder's entries, survive a power cut."""
    if isinstance(path, Path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def patiently(action: Callable[[], T]) -> T:
    """Try a few times, where a passing storage error would cost hours of work."""
    for seconds in (0.1, 0.5, 2):
        with suppress(StorageError):
            return action()
        time.sleep(seconds)
    return action()


def _read_range(file: pa.NativeFile, part: range, size: int) -> pa.Buffer:
    file.seek(start := min(part.start, size))
    return file.read_buffer(min(part.stop, size) - start)


def _record_checksum(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())
