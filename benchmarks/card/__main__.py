"""Try a GPU in under 8 minutes, with no network and no need of Flink, and write one report.

    python -m benchmarks.card

Checks come first, a few at a time, then the demo where Flink is present, then benchmarks one by one.
Data sets in FLINK_GPU_DATA add the steps that need real data.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from datetime import date
from importlib import metadata
from pathlib import Path

from benchmarks.card import page, steps
from benchmarks.card.checks import CHECKS, SPEEDS
from benchmarks.figures import DATA, ROOT
from flink_gpu.runtime.discovery import find_gpus

# Seconds from the start. The benchmarks keep their time however long the checks take.
CHECKS_END, END = 270, 465
_PACKAGES = ("torch", "triton", "cupy-cuda12x", "cupy-cuda13x", "numpy", "pyarrow", "apache-flink")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.card",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("only", nargs="*", help="parts of steps' names; unset, every step")
    parser.add_argument("--commit", help="what is being tried, in a copy without its git folder")
    parser.add_argument(
        "--report", type=Path, help="where to write it, instead of among the manual's reports"
    )
    parser.add_argument("--quick", action="store_true", help="tiny benchmarks, to check this script")
    return parser.parse_args()


def output_of(*command: str) -> str:
    try:
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=20).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return ""


def versions() -> dict[str, str]:
    driver = output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader").partition("\n")[0]
    found = {"driver": driver or "unknown", "Python": "{}.{}.{}".format(*sys.version_info)}
    for name in _PACKAGES:
        if installed := next(iter(metadata.distributions(name=name)), None):
            found[name] = installed.version
    return found


def demo_step() -> steps.Step:
    edges = next(DATA.glob("fb15k-237/train.tsv*"), None)
    name = f"The demo through Flink, on {'FB15k-237' if edges else 'the graph of the standard library'}"
    if importlib.util.find_spec("pyflink") is None:
        return steps.Absent(name, "PyFlink is not installed")
    return steps.Demo(name, edges)


def main() -> None:
    started, options = time.monotonic(), parse_arguments()
    card = find_gpus(os.environ)[0]
    if not card.usable:
        sys.exit(f"There is no GPU to try: {card.problem}.")
    commit = options.commit or output_of("git", "describe", "--always", "--dirty", "--exclude=*")
    report = {
        "card": card.description,
        "memory_bytes": card.memory_bytes,
        "commit": commit or "unknown",
        "date": date.today().isoformat(),
        "versions": versions(),
        "steps": [],
    }
    is_for_the_manual = not (options.report or options.quick or options.only)
    name = re.sub(r"\W+", "-", card.description.lower()).strip("-") + ".json"
    path = options.report or (page.REPORTS if is_for_the_manual else ROOT / "build") / name
    path.parent.mkdir(parents=True, exist_ok=True)

    def chosen(candidates: list[steps.Step]) -> list[steps.Step]:
        return [step for step in candidates if any(part in step.name for part in options.only or [""])]

    def record(result: steps.Result) -> None:
        """After every step, so that a run that is killed leaves what it found."""
        report["steps"].append(asdict(result))
        path.write_text(json.dumps(report, indent=1) + "\n")
        print(result.summary(), flush=True)

    print(f"{card.description}, at commit {report['commit']}", flush=True)
    checks = chosen([*(steps.Check(*entry) for entry in CHECKS.items()), demo_step()])
    with ThreadPoolExecutor(steps.checks_at_once(card.memory_bytes)) as pool:
        for result in pool.map(lambda step: step.run(started + CHECKS_END), checks):
            record(result)
    for step in chosen([steps.Speed(title, name, options.quick) for name, title in SPEEDS.items()]):
        record(step.run(started + END))

    if is_for_the_manual:
        page.main()
    print(f"The report is {path}." + ("" if commit else " To name its commit, pass COMMIT= to make."))
    if failed := [step["name"] for step in report["steps"] if step["outcome"] in steps.FAILURES]:
        sys.exit(f"Did not pass: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
