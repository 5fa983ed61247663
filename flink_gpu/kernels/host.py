"""Compiles the C in native/ for this machine's CPU, with its C compiler, and keeps the result."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import logging
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from flink_gpu.errors import SetupError
from flink_gpu.kernels.nvrtc import Argument, c_arguments, source_path
from flink_gpu.storage.replacing import replacing
from flink_gpu.storage.user_cache import private_cache

# Not -ffast-math: the kernels rely on infinities and on rounding, and it changes the process's float mode.
_FLAGS = ("-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-fno-trapping-math", "-shared", "-fPIC")
_COMPILE_SECONDS = 120

_log = logging.getLogger(__name__)


class HostModule:
    """The functions of one C source. Each takes the number of threads last."""

    def __init__(self, name: str) -> None:
        compiler = shlex.split(os.environ.get("CC") or "cc")
        try:
            self._library = _library(compiler, source_path(name))
        except FileNotFoundError as error:
            raise SetupError(f"there is no C compiler {compiler[0]!r}; install gcc to go faster") from error
        except (OSError, subprocess.TimeoutExpired) as error:
            raise SetupError(f"{name} cannot be built: {error}") from error

    def call(self, function: str, *arguments: Argument) -> int:
        """Call a function on as many threads as torch uses, and return its status, if it has one."""
        return getattr(self._library, function)(*c_arguments((*arguments, torch.get_num_threads())))


def typed(function: str, values: torch.Tensor) -> str:
    """The name of a C function's version for the float type of `values`."""
    return f"{function}_float{8 * values.element_size()}"


def _library(compiler: list[str], source: Path) -> ctypes.CDLL:
    cache = private_cache("kernels")
    kept = cache and cache / f"{source.stem}-{_version(compiler, source)}.so"
    if kept:
        with suppress(OSError):
            return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory(prefix="flink-gpu-kernel-") as folder:
        library = Path(folder, "kernels.so")
        command = [*compiler, *_FLAGS, str(source), "-o", str(library), "-lm"]
        built = subprocess.run(command, capture_output=True, text=True, timeout=_COMPILE_SECONDS)
        if built.returncode:
            raise SetupError(f"{compiler[0]} cannot compile {source.name}: {built.stderr.strip()[:200]}")
        if kept:
            # Where this fails, the next process builds its own.
            with suppress(OSError), replacing(kept) as partial:
                shutil.copyfile(library, partial)
        return ctypes.CDLL(str(library))


def _version(compiler: list[str], source: Path) -> str:
    """Machines with unlike processors may share a home folder."""
    processor = re.findall(
        r"^(?:model name|flags|Features|CPU part)\s*:.*", Path("/proc/cpuinfo").read_text(), re.M
    )
    program = os.stat(shutil.which(compiler[0]) or compiler[0])
    texts = [file.read_text() for file in (source, *sorted(source.parent.glob("*.h")))]
    facts = [sorted(set(processor)), compiler, program.st_size, program.st_mtime, _FLAGS, texts]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


@functools.cache
def load(name: str) -> tuple[HostModule | None, str | None]:
    """Return the compiled source, or else the reason that there is none, which is logged once."""
    try:
        return HostModule(name), None
    except SetupError as error:
        _log.warning("The kernels of %s run in torch: %s", name, error)
        return None, str(error)
