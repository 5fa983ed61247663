"""`flink-gpu doctor`: checks an installation, and says how to mend what is wrong."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Callable
from importlib import metadata

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from flink_gpu.errors import FlinkGpuError, SetupError
from flink_gpu.operators.java import check_java, jar_path
from flink_gpu.runtime.discovery import DeviceInfo, devices

_LIBRARIES = ("numpy", "pyarrow", "scipy", "torch")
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
    findings = []
    for name, check in checks.items():
        try:
            findings.append((name, "ok", check()))
        except FlinkGpuError as failure:
            findings.append((name, "error", str(failure)))
    findings += map(_device_finding, devices())

    report = Table(box=None, show_header=False)
    for name, verdict, detail in findings:
        report.add_row(name, Text(verdict, _STYLES[verdict]), Text(detail, overflow="fold"))
    Console().print(report)
    raise typer.Exit(any(verdict == "error" for _, verdict, _ in findings))


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        raise SetupError(f"{package} is missing. Run: pip install {package}") from None


def _flink() -> str:
    if any(metadata.distributions(name="pyflink")):
        raise SetupError(
            "The package pyflink is not Apache's, and hides apache-flink. Run: pip uninstall pyflink && "
            "pip install --force-reinstall --no-deps apache-flink==2.3.0"
        )
    if not (version := _version("apache-flink")).startswith("2.3."):
        raise SetupError(
            f"apache-flink is {version}, and 2.3 is needed. Run: pip install apache-flink==2.3.0"
        )
    return f"apache-flink {version}"


def _shared_memory() -> str:
    try:
        return f"{decimal(shutil.disk_usage('/dev/shm').free)} free"
    except OSError:
        return "missing, so rings are mapped files"


def _worker() -> str:
    """Send two rows through a real worker, on the device that `auto` takes."""
    import pyarrow as pa

    from flink_gpu.runtime.types import parse_type
    from flink_gpu.worker import plan
    from flink_gpu.worker.client import ClientSession

    schema = {"x": parse_type("DOUBLE")}
    stage = plan.Stage(name="square", inputs=["x"], outputs=schema, library="torch", function="torch:square")
    session = {"source": plan.ring(schema), "stages": [stage.to_json([])], "sink": plan.ring(schema)}
    with ClientSession(session) as worker:
        squares = worker.call(pa.record_batch({"x": [2.0, 3.0]}))["x"].to_pylist()
    if squares != [4.0, 9.0]:
        raise SetupError(f"2 and 3 squared gave {squares} on {worker.grant['device']}. Reinstall torch.")
    return f"ran torch on {worker.grant['device']}"


def _device_finding(device: DeviceInfo) -> tuple[str, str, str]:
    summary = (
        f"{device.description}, {decimal(device.memory_bytes)}" if device.memory_bytes else device.description
    )
    problem = device.problem or device.cupy_problem
    return (device.name, "note", f"{summary}: {problem}") if problem else (device.name, "ok", summary)
