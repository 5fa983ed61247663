"""Compiles the C in native/ for this machine's CPU, once per process, with its C compiler."""

from __future__ import annotations

import ctypes
import functools
import logging
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch

from flink_gpu.errors import SetupError
from flink_gpu.kernels.nvrtc import Argument, c_arguments, source_path

# Not -ffast-math: the kernels rely on infinities and on rounding, and it changes the process's float mode.
_FLAGS = ("-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-fno-trapping-math", "-shared", "-fPIC")
_COMPILE_SECONDS = 120

_log = logging.getLogger(__name__)


class HostModule:
    """The functions of one C source. Each takes the number of threads last."""

    def __init__(self, name: str) -> None:
        compiler = shlex.split(os.environ.get("CC") or "cc")
        try:
            with tempfile.TemporaryDirectory(prefix="flink-gpu-kernel-") as folder:
                library = str(Path(folder) / "kernels.so")
                command = [*compiler, *_FLAGS, str(source_path(name)), "-o", library, "-lm"]
                built = subprocess.run(command, capture_output=True, text=True, timeout=_COMPILE_SECONDS)
                if built.returncode:
                    raise SetupError(f"{compiler[0]} cannot compile {name}: {built.stderr.strip()[:200]}")
                self._library = ctypes.CDLL(library)
        except FileNotFoundError as error:
            raise SetupError(f"there is no C compiler {compiler[0]!r}; install gcc to go faster") from error
        except (OSError, subprocess.TimeoutExpired) as error:
            raise SetupError(f"{name} cannot be built: {error}") from error

    def call(self, function: str, *arguments: Argument) -> int:
        """Call a function on as many threads as torch uses, and return its status, if it has one."""
        return getattr(self._library, function)(*c_arguments((*arguments, torch.get_num_threads())))


@functools.cache
def load(name: str) -> tuple[HostModule | None, str | None]:
    """Return the compiled source, or else the reason that there is none, which is logged once."""
    try:
        return HostModule(name), None
    except SetupError as error:
        _log.warning("The kernels of %s run in torch: %s", name, error)
        return None, str(error)
