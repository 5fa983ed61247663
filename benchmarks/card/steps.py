"""Running one step of `make test-card` in a process of its own, within its time."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.figures import ROOT

FAILURES = ("failed", "out of time")
SELECTION = "gpu and not flink and not pretend_gpu"
_LOG_CHARACTERS = 4000
# A check's processes each open a context, and compile on a core or two.
_CORES_A_CHECK, _BYTES_A_CHECK = 2, 3 << 30


def checks_at_once(card_bytes: int) -> int:
    return max(1, min(len(os.sched_getaffinity(0)) // _CORES_A_CHECK, card_bytes // _BYTES_A_CHECK))


@dataclass
class Result:
    name: str
    outcome: str
    """passed, measured, not run, or one of FAILURES."""
    detail: str = ""
    seconds: float = 0.0
    figures: list[Sequence[str]] = field(default_factory=list)
    log: str = ""
    """How a failed step's output ended."""

    def summary(self) -> str:
        head = f"{self.outcome:<12}{self.seconds:5.0f} s  {self.name}" + (self.detail and f": {self.detail}")
        figures = [" " * 21 + " | ".join(filter(None, cells)) for cells in self.figures]
        return "\n".join(filter(None, [head, *figures, self.log]))


@dataclass
class Step:
    name: str
    most_seconds = 150

    def arguments(self, folder: Path) -> list[str]:
        """What to pass to Python. The step may leave files in `folder`."""
        raise NotImplementedError

    def judge(self, folder: Path, output: str) -> Result:
        """The result of a process that exited with 0."""
        raise NotImplementedError

    def run(self, deadline: float) -> Result:
        started = time.monotonic()
        if started >= deadline:
            return Result(self.name, "out of time", "earlier steps took it all")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
            folder = Path(name)
            status = _run(self.arguments(folder), folder / "log", min(self.most_seconds, deadline - started))
            output = (folder / "log").read_text(errors="replace").replace(f"{ROOT}/", "").strip()
            if status is None:
                result = Result(self.name, "out of time")
            elif status:
                result = Result(self.name, "failed", f"exit code {status}")
            else:
                result = self.judge(folder, output)
        result.seconds = round(time.monotonic() - started, 1)
        result.log = output[-_LOG_CHARACTERS:] if result.outcome in FAILURES else ""
        return result


def _run(arguments: list[str], log: Path, seconds: float) -> int | None:
    """The exit code, or None after `seconds`. A pipe would stay open as long as any child of the step."""
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=ROOT,
            # Workers import the package and the tests from here, where nothing is installed.
            env=os.environ
            | {"PYTHONPATH": os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(ROOT)]))},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@dataclass
class Absent(Step):
    reason: str

    def run(self, deadline: float) -> Result:
        return Result(self.name, "not run", self.reason)


@dataclass
class Check(Step):
    """The GPU cases of some tests."""

    tests: Sequence[str]

    def arguments(self, folder: Path) -> list[str]:
        flags = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={folder / 'tests.xml'}"]
        flags += ["-m", SELECTION, f"--basetemp={folder / 'tests'}"]
        return ["-m", "pytest", *flags, *self.tests]

    def judge(self, folder: Path, output: str) -> Result:
        cases = list(ElementTree.parse(folder / "tests.xml").iter("testcase"))
        reasons = [skip.get("message", "") for case in cases for skip in case.iter("skipped")]
        if len(reasons) == len(cases):
            return Result(self.name, "not run", reasons[0])
        detail = f"{len(cases) - len(reasons)} of {len(cases)} tests"
        return Result(self.name, "passed", detail + (", and the rest were skipped" if reasons else ""))


@dataclass
class Demo(Step):
    edges: Path | None

    def arguments(self, folder: Path) -> list[str]:
        file = ["--edges", str(self.edges)] if self.edges else []
        return ["-c", "from flink_gpu.cli.main import main; main()", "demo", "--device", "cuda", *file]

    def judge(self, folder: Path, output: str) -> Result:
        mrr = re.search(r"\nMRR ([\d.]+)", output)
        # Chance is below 0.01 on either graph.
        if not ("Device: cuda" in output and mrr and float(mrr[1]) > 0.1):
            return Result(self.name, "failed", "it did not learn on the GPU")
        if "Training with fused kernels in a CUDA graph on" not in " ".join(output.split()):
            return Result(self.name, "failed", "it trained on a slower path")
        return Result(self.name, "passed", f"MRR {mrr[1]}")


@dataclass
class Speed(Step):
    """One function of speeds.py. A missed target is a figure, not a failure."""

    function: str
    quick: bool
    most_seconds = 90

    def arguments(self, folder: Path) -> list[str]:
        return ["-m", "benchmarks.card.speeds", self.function, str(folder), *["--quick"] * self.quick]

    def judge(self, folder: Path, output: str) -> Result:
        return Result(self.name, "measured", figures=json.loads((folder / "figures.json").read_text()))
