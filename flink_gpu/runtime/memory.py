"""Device memory: one pool and one limit for torch and CuPy, and running out of it."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any

import wrapt

from flink_gpu.errors import OutOfMemoryError
from flink_gpu.runtime.devices import Device
from flink_gpu.runtime.options import Options

if TYPE_CHECKING:
    import torch

SIMULATED_MEMORY = 1 << 30
# cuBLAS, cuSOLVER, cuSPARSE and cuFFT say the first, and cuDNN and cuRAND the second.
_EXHAUSTED = ("ALLOC_FAILED", "ALLOCATION_FAILED", "out of memory", "OUT_OF_MEMORY", "can't allocate memory")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether NumPy, Arrow, CuPy, torch or a CUDA library failed to allocate."""
    torchs = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    return isinstance(error, (MemoryError, torchs)) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in _EXHAUSTED)
    )


@contextmanager
def on_device(device: torch.device, explained: Callable[[], OutOfMemoryError]) -> Iterator[None]:
    """Make a GPU current for the block, and raise `explained()` if any library runs out of memory in it."""
    import torch

    try:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            yield
    except RuntimeError as error:
        if device.type == "cuda" and is_out_of_memory(error):
            raise explained() from error
        raise


def total_bytes(device: Device) -> int:
    if device.kind != "cuda":
        return SIMULATED_MEMORY
    import torch

    return torch.cuda.get_device_properties(device.index).total_memory


def apply_limit(device: Device, limit: int | None) -> int:
    """Cap this process's use of the device, and return how much it may use."""
    total = total_bytes(device)
    if device.kind != "cuda":
        return limit or total
    import torch

    allowed = min(limit or total, total)
    torch.cuda.set_per_process_memory_fraction(allowed / total, device.index)
    share_pool_with_cupy()
    return allowed


def reserved_bytes(device: Device) -> int:
    if device.kind != "cuda":
        return 0
    import torch

    return torch.cuda.memory_reserved(device.index)


def room(device: Device) -> int:
    """How much more this process's pool may take of the device."""
    if device.kind != "cuda":
        return SIMULATED_MEMORY
    return capacity(device.torch) - reserved_bytes(device)


def allowed_bytes(gpu: torch.device) -> int:
    """This process's limit."""
    import torch

    total = torch.cuda.get_device_properties(gpu).total_memory
    return int(total * torch.cuda.get_per_process_memory_fraction(gpu))


def capacity(gpu: torch.device) -> int:
    """The most that this process's tensors can take together, beside other processes and within its limit."""
    import torch

    return min(allowed_bytes(gpu), torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu))


@cache
def share_pool_with_cupy() -> None:
    """Have CuPy draw on torch's pool, as soon as anything imports it."""
    wrapt.register_post_import_hook(_use_torchs_pool, "cupy")


def _use_torchs_pool(cupy: Any) -> None:
    import torch

    def allocate(size: int, index: int) -> int:
        # The pool gives freed memory only to the stream that it was taken for.
        return torch.cuda.caching_allocator_alloc(size, index, cupy.cuda.get_current_stream(index).ptr)

    def free(address: int, _index: int) -> None:
        torch.cuda.caching_allocator_delete(address)

    cupy.cuda.set_allocator(cupy.cuda.PythonFunctionAllocator(allocate, free).malloc)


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
