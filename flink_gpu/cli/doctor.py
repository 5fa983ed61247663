"""`flink-gpu doctor`: checks an installation, and says how to mend what is wrong."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from importlib import metadata

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.text import Text

import flink_gpu as gpu
from flink_gpu.errors import FlinkGpuError, SetupError
from flink_gpu.operators.java import check_java, jar_path
from flink_gpu.runtime import discovery
from flink_gpu.runtime.discovery import DeviceInfo

_LIBRARIES = ("numpy", "pyarrow", "scipy", "torch")
_FLINKS = ("2.2", "2.3")
_STYLES = {"ok": "green", "note": "yellow", "error": "red"}


def doctor() -> None:
    """Check Java, Flink, the libraries, the GPUs and a device worker."""
    checks: dict[str, Callable[[], str]] = {
        "Python": lambda: "{}.{}.{} at {}".format(*sys.version_info[:3], sys.executable),
        "Java": lambda: "{1} at {0}".format(*check_java()),
        "Flink": _flink,
        "jar": lambda: str(jar_path()),
        "libraries": lambda: ", ".join(f"{name} {_version(name)}" for name in _LIBRARIES),
        "/dev/shm": _shared_memory,
        "worker": _worker,
    }
    findings: list[tuple[str, str, str]] = []
    for name, check in checks.items():
        if name == "worker" and any(verdict == "error" for _, verdict, _ in findings):
            findings.append((name, "note", "is tried once the errors above are mended"))
            continue
        try:
            findings.append((name, "ok", check()))
        except FlinkGpuError as failure:
            findings.append((name, "error", str(failure)))
    for device in discovery.devices():
        findings += _device_findings(device)

    console, width = Console(), max(len(name) for name, _, _ in findings)
    for name, verdict, detail in findings:
        # Not wrapped, so that a command can be copied.
        line = Text.assemble(f"{name:<{width}}  ", (f"{verdict:<5}", _STYLES[verdict]), f"  {detail}")
        console.print(line, soft_wrap=True)
    raise typer.Exit(any(verdict == "error" for _, verdict, _ in findings))


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        raise SetupError(f"{package} is missing. Run: pip install {package}") from None


def _flink() -> str:
    version = _version("apache-flink")
    if any(metadata.distributions(name="pyflink")):
        raise SetupError(
            "The package pyflink is not Apache's, and hides apache-flink. Run: pip uninstall pyflink && "
            f"pip install --force-reinstall --no-deps apache-flink=={version}"
        )
    if ".".join(version.split(".")[:2]) not in _FLINKS:
        raise SetupError(
            f"apache-flink is {version}, and {' or '.join(_FLINKS)} is needed, the same as on your cluster. "
            f"Run: pip install 'apache-flink=={_FLINKS[-1]}.*'"
        )
    return f"apache-flink {version}"


def _shared_memory() -> str:
    try:
        return f"{decimal(shutil.disk_usage('/dev/shm').free)} free"
    except OSError:
        return "missing, so rings are mapped files"


def _worker() -> str:
    """Send two rows through embedded Flink to a worker, on the device that `auto` takes."""
    rows = gpu.environment(1).sql_query("SELECT * FROM (VALUES (2E0), (3E0)) AS numbers (x)")
    outputs = {"x": "DOUBLE", "device": "STRING"}
    squared = gpu.map_batches(
        rows, lambda x: (x.square(), [str(x.device)] * len(x)), inputs=["x"], outputs=outputs, library="torch"
    )
    squares, (device, _) = gpu.to_arrow(squared).sort_by("x").to_pydict().values()
    if squares != [4.0, 9.0]:
        raise SetupError(f"2 and 3 squared gave {squares} on {device}. Reinstall torch.")
    return f"ran torch on {device}"


def _device_findings(device: DeviceInfo) -> Iterator[tuple[str, str, str]]:
    """Having no GPU is a note. A driver that cannot be used is an error."""
    summary = (
        f"{device.description}, {decimal(device.memory_bytes)}" if device.memory_bytes else device.description
    )
    if device.problem:
        yield device.name, "error" if device.repair else "note", f"{summary}: {device.problem}"
        return
    yield device.name, "ok", summary
    if device.name == "cpu":
        return
    try:
        trial = discovery.run_module("flink_gpu.kernels.selftest", os.environ, device.name)
    except subprocess.TimeoutExpired:
        yield device.name, "error", "Its kernels did not end. Run `nvidia-smi` to see what holds the card."
        return
    reported = [json.loads(line) for line in trial.stdout.splitlines() if line.startswith('{"')]
    problems = {title: problem for line in reported for title, problem in line.items()}
    repairs = {
        "Triton": "it compiles with gcc, so run `apt-get install gcc libc6-dev python3-dev`",
        "CuPy": discovery.cupy_repair(problems.get("cuda", "13")),
        "page-locked copy": "run `ulimit -l unlimited`, or start the container with `--ulimit memlock=-1`",
    }
    for title, repair in repairs.items():
        problem = problems.get(title, f"its process ended: {discovery.last_words(trial)}")
        name = f"{device.name} {title}"
        yield (name, "error", f"{problem}; {repair}") if problem else (name, "ok", "ran")
