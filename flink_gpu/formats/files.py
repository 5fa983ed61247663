"""Finding the files that a path names, and opening them."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa

from flink_gpu.errors import DataError, StorageError, UsageError

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".lz4": "lz4"}
_HIDDEN = (".", "_")


@dataclass(frozen=True)
class File:
    path: str
    size: int

    @property
    def compression(self) -> str | None:
        return _CODECS.get(os.path.splitext(self.path)[1].lower())

    @property
    def suffix(self) -> str:
        """The format's extension in lower case: `.tsv` for `train.TSV.gz`."""
        name = os.path.splitext(self.path)[0] if self.compression else self.path
        return os.path.splitext(name)[1].lower()

    def open(self) -> pa.NativeFile:
        """The file's bytes, decompressed."""
        return pa.input_stream(self.path, compression=self.compression)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Checks that this is still the file that was planned, and names it in any failure."""
        try:
            if (size := os.path.getsize(self.path)) != self.size:
                raise StorageError(
                    f"{self.path} changed after its table was defined: it had {self.size:,} bytes and "
                    f"now has {size:,}. Read it again."
                )
            yield
        except FileNotFoundError:
            raise StorageError(
                f"{self.path} is missing on {os.uname().nodename}. On a cluster, every TaskManager must "
                "see the file at this path."
            ) from None
        except PermissionError:
            raise StorageError(f"{self.path} cannot be read: permission denied.") from None
        except (OSError, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise DataError(f"{self.path} is damaged or in another format: {error}") from None


def find_files(path: Paths) -> list[File]:
    """The files under each file, folder or glob, with numbers in names sorted by value."""
    entries = [path] if isinstance(path, str | os.PathLike) else path
    if not isinstance(entries, Sequence) or not all(isinstance(e, str | os.PathLike) for e in entries):
        raise UsageError(f"Expected a path or a list of paths, not {type(path).__name__}.")
    if not entries or not all(map(os.fspath, entries)):
        raise UsageError("The path is empty. Name a file, a folder or a glob.")
    names = dict.fromkeys(name for entry in entries for name in _expand(os.fspath(entry)))
    return [File(name, os.path.getsize(name)) for name in names]


def _expand(entry: str) -> list[str]:
    entry = os.path.expanduser(entry.removeprefix("file://"))
    if re.match(r"\w+://", entry):
        raise UsageError(f"{entry} is a URL. The readers take local or mounted files: copy or mount it.")
    if os.path.exists(entry):
        matches = [entry]
    elif re.search(r"[*?\[]", entry):
        asks_for_hidden = os.path.basename(entry).startswith(_HIDDEN)
        matches = glob.glob(entry, recursive=True)
        matches = [m for m in matches if asks_for_hidden or not os.path.basename(m).startswith(_HIDDEN)]
    else:
        raise UsageError(f"{os.path.abspath(entry)} does not exist.")
    names = {name for match in matches for name in _walk(os.path.abspath(match))}
    if not names:
        raise UsageError(
            f"{os.path.abspath(entry)} matches no files (names that start with . or _ are skipped)."
        )
    return sorted(names, key=_natural_order)


def _walk(path: str) -> Iterator[str]:
    if os.path.isfile(path):
        yield path
    elif os.path.isdir(path):
        try:
            names = os.listdir(path)
        except OSError as error:
            raise StorageError(f"{path} cannot be listed: {error.strerror}.") from None
        for name in names:
            if not name.startswith(_HIDDEN):
                yield from _walk(os.path.join(path, name))
    else:
        raise UsageError(f"{path} is a pipe, a device or a broken link. Save its data to a file.")


def _natural_order(name: str) -> tuple[list[str | int], str]:
    """Puts part-2 before part-10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))], name
