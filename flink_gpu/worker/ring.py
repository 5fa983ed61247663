"""The memory that a session shares with its subtask: input slots, then as many output slots."""

from __future__ import annotations

import logging
import mmap
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flink_gpu.errors import WorkerError
from flink_gpu.runtime import counters
from flink_gpu.runtime.devices import Device

_SMALLEST_BATCH = 64 << 10
still_locked: list[Ring] = []
"""Rings that CUDA would not let go of. A worker that has one is replaced."""


@dataclass(frozen=True)
class Ring:
    path: str
    slots: int
    slot_bytes: int
    memory: np.ndarray

    @staticmethod
    def map(path: str, slots: int, slot_bytes: int) -> Ring:
        with open(path, "r+b") as file:
            mapping = mmap.mmap(file.fileno(), 2 * slots * slot_bytes)
        # The mapping lasts until the last array that views it is gone.
        return Ring(path, slots, slot_bytes, np.frombuffer(mapping, np.uint8))

    @cached_property
    def address(self) -> int:
        return self.memory.ctypes.data

    @property
    def batch_bytes(self) -> int:
        """Less than a slot, since the row that fills a batch overshoots."""
        return self.slot_bytes * 4 // 5

    def input(self, slot: int) -> np.ndarray:
        return self.memory[slot * self.slot_bytes : (slot + 1) * self.slot_bytes]

    def input_range(self, slot: int) -> range:
        return range(slot * self.slot_bytes, (slot + 1) * self.slot_bytes)

    def output_start(self, slot: int) -> int:
        return (self.slots + slot) * self.slot_bytes


def _slot_bytes(batch_bytes: int) -> int:
    return -(-batch_bytes * 5 // 4 // mmap.PAGESIZE) * mmap.PAGESIZE


def _sizes(batch_bytes: int, slots: int) -> Iterator[tuple[int, int]]:
    yield slots, _slot_bytes(batch_bytes)
    while batch_bytes > _SMALLEST_BATCH:
        batch_bytes //= 2
        yield min(slots, 2), _slot_bytes(batch_bytes)


@contextmanager
def reserve_ring(folders: Sequence[str], batch_bytes: int, slots: int) -> Iterator[Ring]:
    """Reserve a ring in the first folder with room for one, shrinking it as needed.

    Its space is allocated up front, since touching a page that a full file system cannot back is
    a SIGBUS. Its file has no name, so nothing is left behind however the processes end.
    """
    for folder in folders:
        for count, slot_bytes in _sizes(batch_bytes, slots):
            with ExitStack() as stack:
                try:
                    status = os.statvfs(folder)
                    # Leave as much again for other subtasks and for NCCL.
                    if 4 * count * slot_bytes > status.f_bavail * status.f_frsize:
                        continue
                    file = stack.enter_context(tempfile.TemporaryFile(dir=folder))
                    os.posix_fallocate(file.fileno(), 0, 2 * count * slot_bytes)
                except OSError:
                    continue
                yield Ring.map(f"/proc/{os.getpid()}/fd/{file.fileno()}", count, slot_bytes)
                return
    raise WorkerError(
        f"There is no room for a session's ring in {' or '.join(folders)}. Free some space, or set "
        "gpu.ring.dir to another folder."
    )


@contextmanager
def page_locked(ring: Ring, device: Device) -> Iterator[None]:
    """Let a GPU copy to and from the ring directly. A ring that cannot be locked is only slower.

    The thread's current device must be `device`, or this would open a context on another.
    """
    if device.kind != "cuda":
        yield
        return
    import torch

    runtime = torch.cuda.cudart()
    address = ring.address
    if status := int(runtime.cudaHostRegister(address, ring.memory.nbytes, 0)):
        _clear_cuda_error(device)
        counters.count("unlockedRings")
        logging.getLogger("flink_gpu").warning(
            "flink-gpu: the ring could not be page-locked (CUDA error %d), so copies to %s are slower. "
            "Keep gpu.ring.dir on a tmpfs, such as /dev/shm, with room to spare.",
            status,
            device,
        )
        yield
        return
    try:
        yield
    finally:
        if int(runtime.cudaHostUnregister(address)):
            _clear_cuda_error(device)
            # CUDA would take whatever is mapped at this address next for the ring.
            still_locked.append(ring)


def _clear_cuda_error(device: Device) -> None:
    """CUDA reports a refused call again at the next kernel launch, so spend one on it."""
    import torch

    for _ in range(2):
        try:
            torch.zeros(1, device=device.torch).add_(1)
        except RuntimeError:
            continue
        return
