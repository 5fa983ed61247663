"""Device memory: one pool and one limit for torch and CuPy, and running out of it."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from flink_gpu.runtime.devices import Device
from flink_gpu.runtime.options import Options

SIMULATED_MEMORY = 1 << 30
_EXHAUSTED = ("out of memory", "can't allocate memory", "_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether NumPy, Arrow, CuPy, torch or a CUDA library failed to allocate."""
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in _EXHAUSTED)
    )


def apply_limit(device: Device, limit: int | None) -> int:
    """Cap this process's use of the device, and return how much it may use."""
    if device.kind != "cuda":
        return limit or SIMULATED_MEMORY
    import torch

    total = torch.cuda.get_device_properties(device.index).total_memory
    allowed = min(limit or total, total)
    torch.cuda.set_per_process_memory_fraction(allowed / total, device.index)
    return allowed


def allocated_bytes(device: Device) -> int:
    if device.kind != "cuda":
        return 0
    import torch

    return torch.cuda.memory_reserved(device.index)


def release_unused(device: Device) -> None:
    """Return the pool's free memory to the driver, for the device's other workers."""
    if device.kind == "cuda":
        import torch

        torch.cuda.empty_cache()


@cache
def _cupy() -> Any:
    """CuPy, drawing on torch's pool."""
    import cupy
    import torch

    def allocate(size: int) -> Any:
        index = cupy.cuda.get_device_id()
        owner = torch.empty(max(size, 1), dtype=torch.uint8, device=f"cuda:{index}")
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(owner.data_ptr(), size, owner, index), 0)

    cupy.cuda.set_allocator(allocate)
    return cupy


@contextmanager
def cupy_on_torch_stream(device: Device) -> Iterator[None]:
    """Order CuPy's kernels with this thread's torch work."""
    import torch

    cuda = _cupy().cuda
    stream = torch.cuda.current_stream(device.index).cuda_stream
    with cuda.Device(device.index), cuda.ExternalStream(stream, device.index):
        yield


class MemoryFaults:
    """Out-of-memory errors for tests: seeded ones, and the limit of a simulated GPU."""

    def __init__(self, options: Options, subtask: int) -> None:
        self._probability = options["gpu.testing.oom-probability"]
        self._limit = options["gpu.memory.limit"] or SIMULATED_MEMORY
        self._random = random.Random(f"{options['gpu.testing.oom-seed']}/{subtask}")

    def applies_to(self, device: Device) -> bool:
        return device.kind == "simulated" or (device.is_accelerator and self._probability > 0)

    def allocate(self, device: Device, total_bytes: int) -> None:
        if device.kind == "simulated" and total_bytes > self._limit:
            raise MemoryError(f"{total_bytes} bytes exceed the limit of {self._limit}")
        if self._random.random() < self._probability:
            raise MemoryError("injected by gpu.testing.oom-probability")
