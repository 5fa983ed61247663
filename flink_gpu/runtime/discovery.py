"""Finding GPUs, and why one cannot be used. The search runs in a process of its own, so that the
asking process never holds a CUDA context."""

from __future__ import annotations

import ctypes
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

PROBE_SECONDS = 120
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE


@dataclass(frozen=True)
class DeviceInfo:
    """A device that was looked for. `problem` says why it cannot be used."""

    name: str
    description: str
    memory_bytes: int = 0
    problem: str | None = None
    cupy_problem: str | None = None
    """Why functions with `library="array"` cannot run here, though torch can."""

    @property
    def usable(self) -> bool:
        return self.problem is None


def devices() -> list[DeviceInfo]:
    """This machine's CPU and GPUs. Where there is no GPU, an entry named `cuda` says why."""
    cores = len(os.sched_getaffinity(0))
    return [DeviceInfo("cpu", f"{cores} cores", host_memory()), *find_gpus(os.environ)]


def host_memory() -> int:
    """The machine's memory, or the container's limit where that is lower."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for limit in map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if limit.exists() and (text := limit.read_text().strip()).isdecimal():
            total = min(total, int(text))
    return total


def find_gpus(environment: Mapping[str, str]) -> list[DeviceInfo]:
    """The GPUs that a process with these environment variables sees."""
    package_path = str(Path(__file__).parents[2])
    program = f"import sys; sys.path.append({package_path!r}); import {__name__} as found; found._report()"
    try:
        probe = subprocess.run(
            [sys.executable, "-c", program],
            env=environment,
            capture_output=True,
            text=True,
            timeout=PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return _none(f"the NVIDIA driver did not answer within {PROBE_SECONDS} s; check nvidia-smi")
    if probe.returncode:
        last_words = probe.stderr.strip().splitlines()[-1:] or [f"exit code {probe.returncode}"]
        return _none(f"looking for GPUs failed ({last_words[0]})")
    return [DeviceInfo(**found) for found in json.loads(probe.stdout.splitlines()[-1])]


def simulated_gpus(count: int) -> list[DeviceInfo]:
    return [DeviceInfo(f"simulated:{index}", "simulated GPU") for index in range(count)]


def _none(problem: str) -> list[DeviceInfo]:
    return [DeviceInfo("cuda", "no GPU", problem=problem)]


def _report() -> None:
    print(json.dumps([asdict(found) for found in _probe()]))


def _probe() -> list[DeviceInfo]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return _none("no NVIDIA driver is installed (libcuda.so.1 was not found)")
    if status := driver.cuInit(0):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if status != _NO_DEVICE:
            return _none(f"the NVIDIA driver failed to start (CUDA error {status}); check nvidia-smi")
        return _none(
            "the NVIDIA driver sees no GPU"
            + ("" if visible is None else f" with CUDA_VISIBLE_DEVICES={visible!r}")
        )
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    driver_major = version.value // 1000

    import torch

    if torch.version.cuda is None:
        return _none(f"torch {torch.__version__} has no CUDA support; install a CUDA build of torch")
    if not torch.cuda.is_available():
        return _none(
            f"torch is built for CUDA {torch.version.cuda}, and the driver supports CUDA {driver_major}; "
            f"update the driver, or install a torch built for CUDA {driver_major}"
        )
    extra = f"cuda{torch.version.cuda.split('.')[0]}"
    return [_probe_gpu(index, extra) for index in range(torch.cuda.device_count())]


def _probe_gpu(index: int, extra: str) -> DeviceInfo:
    import torch

    card = torch.cuda.get_device_properties(index)
    problem = cupy_problem = None
    try:
        torch.ones(1, device=f"cuda:{index}").add(1).item()
    except RuntimeError as failure:
        problem = f"torch cannot run on it ({str(failure).strip().splitlines()[0]})"
    try:
        import cupy

        with cupy.cuda.Device(index):
            (cupy.ones(1) + 1).get()
    except Exception as failure:
        reason = (str(failure).strip() or repr(failure)).splitlines()[0]
        cupy_problem = f"CuPy cannot run on it ({reason}); install flink-gpu's extra {extra!r}"
    return DeviceInfo(f"cuda:{index}", card.name, card.total_memory, problem, cupy_problem)
