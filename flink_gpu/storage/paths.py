"""The paths that users name for models, checkpoints and output: local ones, and those behind a URI."""

from __future__ import annotations

import errno
import fnmatch
import io
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Literal, TypeVar

import pyarrow as pa
from pyarrow import fs

from flink_gpu.checks import check_path, looks_like_uri
from flink_gpu.errors import StorageError, UsageError
from flink_gpu.runtime.interrupts import uninterrupted
from flink_gpu.storage.folders import Folder, file_system

S = TypeVar("S")
T = TypeVar("T")

INCOMPLETE = "_INCOMPLETE"
"""Marks a folder of Parquet parts while they are exchanged."""
_REQUESTS_AT_ONCE = 16
_UPLOAD_BYTES = 32 << 20
_URI = re.compile(r"(?P<scheme>[^:]*)://(?:[^?]*@)?(?P<host>[^/?]*)")


@dataclass(frozen=True, order=True, repr=False)
class RemotePath:
    """A file or folder behind a URI, with those methods of `Path` that S3 can offer.

    As text it is the URI without credentials and options. A missing file is a `FileNotFoundError`. Any other
    failure is a `StorageError`, so that no caller takes a broken connection for absence or damage.
    """

    uri: str = field(compare=False)
    """What the user gave, which opens the file system."""
    path: str
    """The place within that file system."""
    _listed_as: fs.FileType | None = field(default=None, compare=False)

    def __str__(self) -> str:
        parts = _URI.match(self.uri)
        assert parts is not None
        return f"{parts['scheme']}://{parts['host'] if self.path.startswith('/') else ''}{self.path}"

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __truediv__(self, name: str) -> RemotePath:
        return RemotePath(self.uri, f"{self.path.rstrip('/')}/{name}")

    @property
    def system(self) -> fs.FileSystem:
        return file_system(self.uri)[0]

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> RemotePath:
        """A bucket is its own parent."""
        folder, slash, _ = self.path.rpartition("/")
        return RemotePath(self.uri, folder or slash or self.path)

    def exists(self) -> bool:
        return self._info().type != fs.FileType.NotFound

    def is_file(self) -> bool:
        return (self._listed_as or self._info().type) == fs.FileType.File

    def is_dir(self) -> bool:
        return (self._listed_as or self._info().type) == fs.FileType.Directory

    def is_symlink(self) -> bool:
        return False

    def stat(self) -> os.stat_result:
        """Only `st_size` and `st_mtime_ns` are known."""
        if (info := self._info()).type == fs.FileType.NotFound:
            raise self._missing()
        return os.stat_result(
            (0, 0, 0, 0, 0, 0, info.size or 0, 0, 0, 0), {"st_mtime_ns": info.mtime_ns or 0}
        )

    def iterdir(self) -> list[RemotePath]:
        """S3 has no empty folders, so a missing one counts as empty."""
        with self._explaining("listed"):
            found = self.system.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return [RemotePath(self.uri, (self / info.base_name).path, info.type) for info in found]

    def glob(self, pattern: str) -> list[RemotePath]:
        """The entries of this folder whose names match."""
        return [path for path in self.iterdir() if fnmatch.fnmatchcase(path.name, pattern)]

    def mkdir(self, parents: bool = True, exist_ok: Literal[True] = True) -> None:
        if self.is_file() or not (parents or self.parent.is_dir()):
            raise StorageError(f"{self} cannot be made a folder: it is a file, or has no parent.")
        Folder(self.system, self.path).create()

    @contextmanager
    def open(self, mode: Literal["rb"]) -> Iterator[BinaryIO]:
        with self._explaining("read"):
            file = self.system.open_input_file(self.path)
        with file, self._explaining("read"):
            yield file

    @contextmanager
    def open_native(self) -> Iterator[pa.NativeFile]:
        """Unlike `open`, this leaves what a parser says of the contents as it is."""
        with self._explaining("read"):
            file = self.system.open_input_file(self.path)
        try:
            yield file
        except OSError as failure:
            if "AWS Error" not in str(failure):
                raise
            raise StorageError(f"{self} cannot be read: {failure}") from None
        finally:
            file.close()

    def read_bytes(self) -> bytes:
        while True:
            with self.open("rb") as file:
                content = file.read()
            # PyArrow asks for the size first, and so cuts short a file that is replaced just then.
            if self.stat().st_size <= len(content):
                return content

    def write_bytes(self, content: bytes) -> None:
        self.upload(io.BytesIO(content))

    def touch(self) -> None:
        if not self.exists():
            self.write_bytes(b"")

    def upload(self, source: BinaryIO) -> None:
        """Replace the file in one step."""
        # S3 shows an object only once it is closed.
        staged = self if self.system.type_name == "s3" else self.parent / f".partial-{uuid.uuid4().hex}"
        chunk = source.read(_UPLOAD_BYTES)
        # PyArrow cannot abandon an upload: it publishes what it has, even after Ctrl-C.
        with uninterrupted(is_brief=len(chunk) < _UPLOAD_BYTES), self._explaining("written"):
            file = self.system.open_output_stream(staged.path, compression=None)
            try:
                while chunk:
                    file.write(chunk)
                    file.flush()  # Otherwise all that the network has yet to take waits in memory.
                    chunk = source.read(_UPLOAD_BYTES)
            except BaseException:
                with suppress(OSError):
                    file.close()
                    self.system.delete_file(staged.path)
                raise
            file.close()
            if staged is not self:
                self.system.move(staged.path, self.path)

    def download(self, target: Path) -> None:
        with target.open("wb") as copy:
            for chunk in self._chunks():
                copy.write(chunk)

    def unlink(self, missing_ok: bool = False) -> None:
        with suppress(*[FileNotFoundError] * missing_ok), self._explaining("deleted"):
            self.system.delete_file(self.path)

    def rmdir(self) -> None:
        if self.iterdir():
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), str(self))
        self.delete_tree()

    def delete_tree(self) -> None:
        """Remove the folder and its contents, as far as possible."""
        Folder(self.system, self.path).delete()

    def _chunks(self) -> Iterator[bytes]:
        with self.open("rb") as file:
            while chunk := file.read(_UPLOAD_BYTES):
                yield chunk

    def _info(self) -> fs.FileInfo:
        with self._explaining("read"):
            return self.system.get_file_info(self.path)

    def _missing(self) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))

    @contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise self._missing() from None
        except (OSError, pa.ArrowException) as failure:
            raise StorageError(
                f"{self} cannot be {action}: {str(failure).rstrip('. ')}. Check the URI's address, the "
                "credentials and their permissions."
            ) from None


AnyPath = Path | RemotePath
Location = str | os.PathLike[str] | RemotePath
"""What a user may give as a path."""


def as_path(location: Location, argument: str = "The path") -> AnyPath:
    """A local path as it is, or what a URI names. A URI's bucket must exist."""
    if isinstance(location, RemotePath):
        return location
    if not looks_like_uri(text := check_path(location, argument)):
        return Path(text)
    if "://" not in text:
        raise UsageError(
            f"{argument} is a URI that has lost a slash, as in a Path. Pass the URI as a string."
        )
    folder = Folder.at(text)
    if folder.is_local:
        return Path(folder.path or "/")
    path = RemotePath(text, folder.path or "/")
    if folder.system.type_name == "s3":
        _require_bucket(RemotePath(text, folder.path.partition("/")[0]))
    return path


def locate(location: Location, argument: str = "The path") -> AnyPath:
    """`as_path`, as it reads from any working directory."""
    path = as_path(location, argument)
    return path.expanduser().absolute() if isinstance(path, Path) else path


def open_native(path: AnyPath) -> AbstractContextManager[pa.NativeFile]:
    """The file as one of Arrow's, which its readers use without the interpreter."""
    return pa.OSFile(os.fsencode(path)) if isinstance(path, Path) else path.open_native()


def real_name(path: AnyPath) -> str:
    """The same for all paths that lead to one file."""
    return os.path.realpath(path) if isinstance(path, Path) else str(path)


def for_each(items: Iterable[S], look: Callable[[S], T], at_once: int = _REQUESTS_AT_ONCE) -> list[T]:
    """What `look` finds for each item. A store is slow to answer, so it is asked for many at once."""
    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(look, items))


def _require_bucket(bucket: RemotePath) -> None:
    try:
        exists = bool(bucket.path) and bucket.exists()
    except StorageError as failure:
        if "ACCESS_DENIED" in str(failure):
            return  # Permissions may cover no more than a prefix.
        raise
    if not exists:
        raise StorageError(f"There is no bucket {bucket}. Create it, or correct the URI.")
