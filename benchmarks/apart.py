"""Running a baseline as its own program, since Spark and Ray need a newer PyArrow than PyFlink allows."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

# Ray listens on the machine's own address and asks cloud services about it, so it gets only a loopback.
_WITHOUT_NETWORK = ("unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-")


def figures_of(library: str, program: str, *arguments: object) -> list[float]:
    """The numbers that `benchmarks.<program>` prints last. There are none where `library` is missing."""
    if (found := importlib.util.find_spec(library)) is None:
        print(f"  {library}: skipped, it is not installed. `make bench` installs it.")
        return []
    newer_arrow = Path(str(found.origin)).parents[1] / "newer-arrow"
    variables = {
        "PYTHONPATH": f"{newer_arrow}:{os.environ.get('PYTHONPATH', '')}",
        "PYSPARK_PYTHON": sys.executable,
    }
    command = [sys.executable, "-m", f"benchmarks.{program}", *map(str, arguments)]
    output = subprocess.check_output(
        [*_WITHOUT_NETWORK * (library == "ray"), *command], env=os.environ | variables, timeout=600
    )
    return [float(figure) for figure in output.splitlines()[-1].split()]
