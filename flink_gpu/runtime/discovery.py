"""Finding GPUs, and why one cannot be used. The search runs in a process of its own, so that the
asking process never holds a CUDA context."""

from __future__ import annotations

import ctypes
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import psutil

from flink_gpu.runtime import builds
from flink_gpu.runtime.error_text import first_line

PROBE_SECONDS = 120
_DRIVER = "libcuda.so.1"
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
    repair: str | None = None
    """What mends either problem, where a driver is present."""
    may_recover: bool = False
    """Whether another look may find it usable, with nothing installed meanwhile."""
    uuid: str = ""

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


def free_host_memory() -> int:
    """What the machine has available, up to the container's limit."""
    return min(int(psutil.virtual_memory().available), host_memory())


def has_driver() -> bool:
    """Loading the driver's library opens no context."""
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return False
    return True


def find_gpus(environment: Mapping[str, str]) -> list[DeviceInfo]:
    """The GPUs that a process with these environment variables sees."""
    try:
        probe = run_module(__name__, environment)
    except subprocess.TimeoutExpired:
        return _driver_failed(f"the NVIDIA driver did not answer within {PROBE_SECONDS} s")
    if probe.returncode:
        return _driver_failed(f"looking for GPUs failed ({last_words(probe)})")
    return [DeviceInfo(**found) for found in json.loads(probe.stdout.splitlines()[-1])]


def run_module(
    name: str, environment: Mapping[str, str], *arguments: str
) -> subprocess.CompletedProcess[str]:
    """Call a module's `main` in a process of its own, which finds this package where this one did."""
    package_path = str(Path(__file__).parents[2])
    program = f"import sys; sys.path.append({package_path!r}); import {name} as it; it.main(*sys.argv[1:])"
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PROBE_SECONDS)


def last_words(process: subprocess.CompletedProcess[str]) -> str:
    return (process.stderr.strip().splitlines() or [f"exit code {process.returncode}"])[-1]


def simulated_gpus(count: int) -> list[DeviceInfo]:
    machine = os.uname().nodename
    return [DeviceInfo(f"simulated:{at}", "simulated GPU", uuid=f"{machine}/{at}") for at in range(count)]


def no_gpu(problem: str, repair: str | None = None, *, may_recover: bool = False) -> list[DeviceInfo]:
    problem = f"{problem}; {repair}" if repair else problem
    return [DeviceInfo("cuda", "no GPU", problem=problem, repair=repair, may_recover=may_recover)]


def _driver_failed(problem: str) -> list[DeviceInfo]:
    return no_gpu(
        problem, "run `nvidia-smi`, and reboot or reinstall the driver if it fails", may_recover=True
    )


def main() -> None:
    print(json.dumps([asdict(found) for found in _probe()]))


def _probe() -> list[DeviceInfo]:
    if not has_driver():
        return no_gpu(f"no NVIDIA driver is installed ({_DRIVER} was not found)")
    driver = ctypes.CDLL(_DRIVER)
    if status := driver.cuInit(0):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if status != _NO_DEVICE:
            return _driver_failed(f"the NVIDIA driver failed to start (CUDA error {status})")
        if visible is None:
            return _driver_failed("the NVIDIA driver sees no GPU")
        return no_gpu(f"the NVIDIA driver sees no GPU with CUDA_VISIBLE_DEVICES={visible!r}")
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))

    import torch

    if torch.version.cuda is None:
        return no_gpu(f"torch {torch.__version__} has no CUDA support", _torch_repair())
    if not torch.cuda.is_available():
        supported = f"{version.value // 1000}.{version.value % 1000 // 10}"
        problem = f"torch is built for CUDA {torch.version.cuda}, and the driver supports CUDA {supported}"
        return no_gpu(problem, _torch_repair())
    return [_probe_gpu(index) for index in range(torch.cuda.device_count())]


def _torch_repair() -> str:
    build = builds.for_this_machine()
    return (
        "install an NVIDIA driver for CUDA 12 or later" if build is None else f"run `{build.torch_command()}`"
    )


def cupy_repair(torchs_cuda: str) -> str:
    return f"run `{builds.cupy_command(int(torchs_cuda.partition('.')[0]))}`"


def _probe_gpu(index: int) -> DeviceInfo:
    import torch

    from flink_gpu.runtime.memory import is_out_of_memory

    card = torch.cuda.get_device_properties(index)
    found = DeviceInfo(f"cuda:{index}", card.name, card.total_memory, uuid=str(card.uuid))
    try:
        torch.ones(1, device=f"cuda:{index}").add(1).item()
    except RuntimeError as failure:
        is_wrong_build = "no kernel image" in str(failure)
        repair = _torch_repair() if is_wrong_build else "run `nvidia-smi` to see what holds the card"
        problem = f"torch cannot run on it ({first_line(failure)}); {repair}"
        return replace(found, problem=problem, repair=repair, may_recover=not is_wrong_build)
    try:
        import cupy

        with cupy.cuda.Device(index):
            (cupy.ones(1) + 1).get()
    except Exception as failure:
        repair = cupy_repair(str(torch.version.cuda))
        problem = f"CuPy cannot run on it ({first_line(failure)}); {repair}"
        return replace(found, cupy_problem=problem, repair=repair, may_recover=is_out_of_memory(failure))
    return found
