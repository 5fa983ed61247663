"""Finding a process's supervisor without a JVM, as `session/WorkerPool.java` does."""

from __future__ import annotations

import hashlib
import os
import stat
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import flink_gpu
from flink_gpu import __version__
from flink_gpu.errors import SetupError, WorkerError
from flink_gpu.runtime import processes
from flink_gpu.worker.protocol import Channel


def pool_folder(owner: int) -> Path:
    interpreter = Path(sys.executable)
    key = f"{interpreter.parent.resolve()}\n{interpreter.resolve()}\n{__version__}"
    name = f"flink-gpu-{owner}-{processes.start_time(owner)}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    return Path(os.environ.get("FLINK_GPU_RUNTIME_DIR", "/tmp"), name)


def connect(owner: int, timeout: float) -> Channel:
    """Connect to the supervisor of the process `owner`, starting one where there is none."""
    folder = pool_folder(owner)
    deadline = time.monotonic() + timeout
    starting = None
    while True:
        _ensure_private(folder)
        with suppress(OSError):
            return Channel.connect(str(folder / "pool.sock"))
        if starting is None:
            starting = _start(folder, owner)
        elif starting.poll() or time.monotonic() > deadline:
            starting.kill()
            raise WorkerError(f"The workers' supervisor did not start in {folder}. Run `flink-gpu doctor`.")
        time.sleep(0.01)


def _ensure_private(folder: Path) -> None:
    with suppress(FileExistsError):
        folder.mkdir(0o700)
    status = folder.lstat()
    if status.st_uid != os.getuid() or stat.S_IMODE(status.st_mode) != 0o700:
        raise SetupError(f"{folder} is not private to this user. Remove it.")


def _start(folder: Path, owner: int) -> subprocess.Popen[bytes]:
    paths = ":".join(filter(None, [str(Path(flink_gpu.__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, "-m", "flink_gpu.worker.supervisor", str(folder), str(owner)],
        env={**os.environ, "PYTHONSAFEPATH": "1", "PYTHONPATH": paths},
        stdin=subprocess.DEVNULL,
    )
