"""Running a baseline as its own program, where it needs another version of a library than we use."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

_OWN_VERSIONS = {"pyspark": "newer-arrow", "ray": "newer-arrow", "torchrec": "older-torch"}
# Ray listens on the machine's own address and asks cloud services about it, so it gets only a loopback.
_WITHOUT_NETWORK = ("unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-")


def figures_of(library: str, program: str, *arguments: object) -> list[float]:
    """The numbers that `benchmarks.<program>` prints last. There are none where `library` is missing."""
    if (found := importlib.util.find_spec(library)) is None:
        print(f"  {library}: skipped, it is not installed. `make bench` installs it.")
        return []
    own_versions = Path(str(found.origin)).parents[1] / _OWN_VERSIONS[library]
    variables = {
        "PYTHONPATH": f"{own_versions}:{os.environ.get('PYTHONPATH', '')}",
        "PYSPARK_PYTHON": sys.executable,
    }
    command = [sys.executable, "-m", f"benchmarks.{program}", *map(str, arguments)]
    output = subprocess.check_output(
        [*_WITHOUT_NETWORK * (library == "ray"), *command], env=os.environ | variables, timeout=600
    )
    return [float(figure) for figure in output.splitlines()[-1].split()]
