"""Where partitions wait while they are not in the buffer: in memory, or in a swap file."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from flink_gpu.checks import describe_size
from flink_gpu.errors import StorageError

Tables = Mapping[str, Tensor]
"""Contiguous tensors by name, each with a row for every entity of one partition."""

_STAGING_BYTES = 16 << 20
_PAGE = 4096


class PartitionStore(Protocol):
    def __contains__(self, partition: int) -> bool: ...

    def read(self, partition: int, into: Tables) -> None: ...

    def write(self, partition: int, rows: Tables) -> None: ...

    def expect(self, partition: int) -> None:
        """Say that a partition will be read soon."""

    def close(self) -> None: ...


class MemoryStore:
    """Partitions on `device`. Host memory that feeds a GPU is page-locked, so copies overlap with kernels."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._held: dict[int, dict[str, Tensor]] = {}
        self._locked: list[int] = []

    def __contains__(self, partition: int) -> bool:
        return partition in self._held

    def read(self, partition: int, into: Tables) -> None:
        for name, target in into.items():
            target.copy_(self._held[partition][name], non_blocking=True)

    def write(self, partition: int, rows: Tables) -> None:
        if partition not in self._held:
            self._held[partition] = {name: self._allocate(source) for name, source in rows.items()}
        for name, source in rows.items():
            self._held[partition][name].copy_(source, non_blocking=True)

    def expect(self, partition: int) -> None:
        pass

    def close(self) -> None:
        while self._locked:
            torch.cuda.cudart().cudaHostUnregister(self._locked.pop())
        self._held.clear()

    def _allocate(self, like: Tensor) -> Tensor:
        if not (like.is_cuda and self._device.type == "cpu" and like.nbytes):
            return torch.empty_like(like, device=self._device)
        # torch's page-locked allocator rounds up to a power of two, which could double the host's share.
        padded = torch.empty(like.nbytes + 2 * _PAGE, dtype=torch.uint8)
        own = padded[-padded.data_ptr() % _PAGE :][: like.nbytes]
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(own.data_ptr(), own.nbytes, 0))
        self._locked.append(own.data_ptr())
        return own.view(like.dtype).view(like.shape)


class DiskStore:
    """Partitions in one file without a name, so that no kill can leave it behind.

    Its space is taken at once: a disk that is too small is an error now, and cannot fill up later.
    With `uncached`, the operating system keeps none of it in memory, and a write waits for the disk.
    """

    def __init__(self, folder: Path, partition_bytes: Mapping[int, int], *, uncached: bool = True) -> None:
        self._folder, self._uncached = folder, uncached
        self._extents: dict[int, tuple[int, int]] = {}
        self._written: set[int] = set()
        self._staging: Tensor | None = None
        self._size = 0
        for partition, size in partition_bytes.items():
            self._extents[partition] = self._size, max(size + -size % _PAGE, _PAGE)
            self._size += self._extents[partition][1]
        with self._explaining():
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
            try:
                os.posix_fallocate(self._file.fileno(), 0, max(self._size, 1))
            except OSError:
                self._file.close()
                raise

    def __contains__(self, partition: int) -> bool:
        return partition in self._written

    def read(self, partition: int, into: Tables) -> None:
        with self._explaining():
            self._file.seek(self._extents[partition][0])
            for piece, staged in self._pieces(into):
                rest = staged.numpy().data
                while len(rest):
                    if not (count := self._file.readinto(rest)):
                        raise OSError("the file ends early")
                    rest = rest[count:]
                if staged is not piece:
                    piece.copy_(staged)
            self._forget(partition)

    def write(self, partition: int, rows: Tables) -> None:
        with self._explaining():
            self._file.seek(self._extents[partition][0])
            for piece, staged in self._pieces(rows):
                rest = (staged if staged is piece else staged.copy_(piece)).numpy().data
                while len(rest):
                    rest = rest[self._file.write(rest) :]
            if self._uncached:
                os.fdatasync(self._file.fileno())
            self._forget(partition)
        self._written.add(partition)

    def expect(self, partition: int) -> None:
        if partition in self._written:
            os.posix_fadvise(self._file.fileno(), *self._extents[partition], os.POSIX_FADV_WILLNEED)

    def close(self) -> None:
        self._file.close()

    def _forget(self, partition: int) -> None:
        if self._uncached:
            os.posix_fadvise(self._file.fileno(), *self._extents[partition], os.POSIX_FADV_DONTNEED)

    def _pieces(self, rows: Tables) -> Iterator[tuple[Tensor, Tensor]]:
        """The rows' bytes in pieces, each with the host memory through which it passes."""
        for name in sorted(rows):
            if not rows[name].numel():
                continue
            for piece in rows[name].view(-1).view(torch.uint8).split(_STAGING_BYTES):
                if piece.is_cpu:
                    yield piece, piece
                    continue
                if self._staging is None:
                    self._staging = torch.empty(_STAGING_BYTES, dtype=torch.uint8, pin_memory=True)
                yield piece, self._staging[: len(piece)]

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"Cannot keep {describe_size(self._size)} of partitions in {self._folder}: "
                f"{error.strerror or error}. Free some space there, set swap_dir to a larger disk, or raise "
                "memory_budget."
            ) from error
