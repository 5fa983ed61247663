"""Compiles the CUDA C++ in native/ with NVRTC, and launches it on torch's current stream."""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch

from flink_gpu.errors import DeviceError, SetupError

Argument = torch.Tensor | int | float
_BLOCK_THREADS = 256


def source_path(name: str) -> Path:
    """Find a native source: inside an installed package, or at the root of a checkout."""
    package = Path(__file__).parent.parent
    for folder in (package / "native", package.parent / "native"):
        if (folder / name).is_file():
            return folder / name
    raise SetupError(f"The source {name} is missing from {package}. Reinstall flink-gpu.")


def compile_cubin(name: str, capability: tuple[int, int]) -> bytes:
    """Compile a native source to machine code for one compute capability. Needs no GPU."""
    try:
        from cuda.bindings import nvrtc
    except ImportError as error:
        raise SetupError("NVRTC's bindings are missing. Run `pip install cuda-bindings`.") from error

    program = _checked(nvrtc.nvrtcCreateProgram(source_path(name).read_bytes(), name.encode(), 0, [], []))
    try:
        options = [b"--gpu-architecture=sm_%d%d" % capability, b"--std=c++17"]
        if int(nvrtc.nvrtcCompileProgram(program, len(options), options)[0]):
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise SetupError(f"NVRTC could not compile {name}: {log.decode(errors='replace').rstrip(chr(0))}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def c_arguments(arguments: tuple[Argument, ...]) -> list[Any]:
    """Convert a launch's arguments: a tensor is a pointer, an int a `long long`, a float a `float`."""
    converted: list[Any] = []
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            assert argument.is_contiguous()
            converted.append(ctypes.c_void_p(argument.data_ptr()))
        elif isinstance(argument, int):
            converted.append(ctypes.c_longlong(argument))
        else:
            converted.append(ctypes.c_float(argument))
    return converted


class NativeModule:
    """The kernels of one native source, loaded on one GPU. Launches can be captured in a CUDA graph."""

    def __init__(self, name: str, device: torch.device) -> None:
        cubin = compile_cubin(name, torch.cuda.get_device_capability(device))
        from cuda.bindings import driver

        self._driver = driver
        self._device = device
        self._functions: dict[str, Any] = {}
        _checked(driver.cuInit(0))
        # The primary context is the one that torch uses.
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device.index))))
        _checked(driver.cuCtxPushCurrent(self._context))
        try:
            self._module = _checked(driver.cuModuleLoadData(cubin))
        finally:
            driver.cuCtxPopCurrent()

    def launch(self, kernel: str, threads: int, *arguments: Argument) -> None:
        """Run `kernel` on at least `threads` threads, in a one-dimensional grid."""
        driver = self._driver
        values = c_arguments(arguments)
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        stream = driver.CUstream(torch.cuda.current_stream(self._device).cuda_stream)
        shape = (-(-threads // _BLOCK_THREADS), 1, 1, _BLOCK_THREADS, 1, 1)
        _checked(driver.cuCtxPushCurrent(self._context))
        try:
            if kernel not in self._functions:
                self._functions[kernel] = _checked(driver.cuModuleGetFunction(self._module, kernel.encode()))
            function = self._functions[kernel]
            _checked(driver.cuLaunchKernel(function, *shape, 0, stream, ctypes.addressof(addresses), 0))
        finally:
            driver.cuCtxPopCurrent()


@functools.cache
def load(name: str, device: torch.device) -> NativeModule:
    """Compile and load a native source, once per process and GPU. `device` must have an index."""
    return NativeModule(name, device)


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status.name.endswith("OUT_OF_MEMORY"):
        raise torch.OutOfMemoryError(f"A CUDA call failed with {status.name}.")
    if int(status):
        raise DeviceError(f"A CUDA call failed with {status.name}.")
    return values[0] if values else None
