"""What `flink-gpu doctor` launches on a GPU, in a process of its own.

It prints a line of JSON after each check, since a broken library may take the process with it.
"""

from __future__ import annotations

import json
import mmap

import numpy as np
import torch

from flink_gpu.runtime import memory
from flink_gpu.runtime.devices import Device


def triton_kernel(device: Device) -> bool:
    from flink_gpu.kernels.selftest_triton import square

    values = torch.arange(64.0, device=device.torch)
    square[(1,)](values, COUNT=64, enable_fp_fusion=True)
    return values.tolist() == [number**2 for number in range(64)]


def cupy_kernel(device: Device) -> bool:
    """A kernel that CuPy compiles, on torch's memory, and one from cuRAND, which some torch builds lack."""
    memory.share_pool_with_cupy()
    import cupy

    square = cupy.ElementwiseKernel("float32 x", "float32 y", "y = x * x", "flink_gpu_square")
    squares = square(cupy.from_dlpack(torch.arange(64.0, device=device.torch)))
    return squares.get().tolist() == [number**2 for number in range(64)] and cupy.random.random(4).size == 4


def page_locked_copy(device: Device) -> bool:
    """Through shared memory that is locked as a session's ring is."""
    values = np.frombuffer(mmap.mmap(-1, 1 << 20), np.int32)
    values[:] = np.arange(len(values))
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(values.ctypes.data, values.nbytes, 0))
    try:
        return np.array_equal(device.put(values).cpu().numpy(), values)
    finally:
        torch.cuda.check_error(runtime.cudaHostUnregister(values.ctypes.data))


CHECKS = {"Triton": triton_kernel, "CuPy": cupy_kernel, "page-locked copy": page_locked_copy}


def main(name: str) -> None:
    device = Device.parse(name)
    device.adopt_thread()
    print(json.dumps({"cuda": torch.version.cuda}), flush=True)
    for title, check in CHECKS.items():
        try:
            problem = None if check(device) else "it gave a wrong result"
        except Exception as failure:  # Each library fails in its own way.
            problem = f"{type(failure).__name__}: {failure}".strip().splitlines()[0]
        print(json.dumps({title: problem}), flush=True)
