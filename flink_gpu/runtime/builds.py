"""Which builds of torch and CuPy this machine's driver and cards can run.

The Makefile runs this file before anything is installed, so it imports only the standard library.
"""

from __future__ import annotations

import re
import subprocess
import sys
from dataclasses import dataclass

_INDEX = "https://download.pytorch.org/whl/"


@dataclass(frozen=True)
class Build:
    cuda: int
    torch_index: str | None = None
    """Where its torch comes from, if not from PyPI."""

    def torch_command(self) -> str:
        index = f" --index-url {self.torch_index}" if self.torch_index else ""
        return f"pip uninstall --yes torch && pip install{index} 'torch>=2.11,<2.17'"


def cupy_command(cuda: int) -> str:
    curand = "nvidia-curand-cu12" if cuda == 12 else "'nvidia-curand>=10.4'"
    return f"pip uninstall --yes cupy-cuda12x cupy-cuda13x && pip install 'cupy-cuda{cuda}x>=14.1' {curand}"


def choose(driver: tuple[int, int], capabilities: list[tuple[int, int]]) -> Build | None:
    """The build for a driver's CUDA version and cards' compute capabilities. None: the driver is too old."""
    if driver < (12, 0):
        return None
    # CUDA 13 dropped the cards before Turing, and CUDA 12.6 does not know Blackwell.
    if driver >= (13, 0) and all(capability >= (7, 5) for capability in capabilities):
        return Build(13)
    is_new = any(capability >= (10, 0) for capability in capabilities)
    return Build(12, _INDEX + ("cu128" if is_new else "cu126"))


def for_this_machine() -> Build | None:
    """None where nvidia-smi finds no driver, or one that is too old."""
    try:
        summary, cards = (
            subprocess.run(["nvidia-smi", *flags], capture_output=True, text=True, timeout=60).stdout
            for flags in ([], ["--query-gpu=compute_cap", "--format=csv,noheader"])
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    version = re.search(r"CUDA [A-Za-z ]*Version: *(\d+)\.(\d+)", summary)
    capabilities = [(int(major), int(minor)) for major, minor in re.findall(r"^(\d+)\.(\d+)$", cards, re.M)]
    return None if version is None else choose((int(version[1]), int(version[2])), capabilities)


if __name__ == "__main__":
    if build := for_this_machine():
        sys.stdout.write(f"cuda{build.cuda} {build.torch_index or ''}\n")
