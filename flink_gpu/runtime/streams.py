"""The order of work on a GPU.

All computing goes on the default stream, as in a plain torch program. torch, CuPy, Numba and raw kernels all
use that stream unless told otherwise, so their work and every session's is in one order. Only copies to and
from the host have streams of their own, and the thread that starts a copy waits for it.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Literal

import torch

Direction = Literal["up", "down"]

_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def compute_on(device: torch.device) -> None:
    """Make `device` this thread's. A new thread has GPU 0, and would open a second context there."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.default_stream(device))


def copy_for(device: torch.device, direction: Direction | None = None) -> None:
    """Prepare a thread that moves data while another computes. With `direction`, it works on that stream."""
    if device.type == "cuda":
        compute_on(device)
        if direction is not None:
            torch.cuda.set_stream(copy_stream(device, direction))
        # Otherwise its allocations and waits would break a CUDA graph that the other thread is recording.
        mode = ctypes.c_int(_RELAXED_CAPTURE)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


@cache
def copy_stream(device: torch.device, direction: Direction) -> torch.cuda.Stream:
    """One for the process, since torch's pool keeps memory apart for each stream."""
    return torch.cuda.Stream(device)


def upload(parts: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """Host tensors, end to end in a new one on the GPU. It is complete, so any stream may read it."""
    first, stream = parts[0], copy_stream(device, "up")
    shape = first.shape if len(parts) == 1 else (sum(map(len, parts)), *first.shape[1:])
    with torch.cuda.stream(stream):
        whole = torch.empty(shape, dtype=first.dtype, device=device)
        places = [whole] if len(parts) == 1 else whole.split([len(part) for part in parts])
        for place, part in zip(places, parts, strict=True):
            place.copy_(part, non_blocking=True)
    stream.synchronize()
    return in_use(whole)


def in_use(tensor: torch.Tensor) -> torch.Tensor:
    """Keep the pool from handing out the tensor's memory while this thread's stream may still read it."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return tensor
