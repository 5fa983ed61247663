"""How a benchmark reports: a line a figure, and with `--record` a table in docs/performance.md."""

from __future__ import annotations

import argparse
import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "performance.md"
DATA = Path(os.environ.get("FLINK_GPU_DATA", ROOT.parent / "shared" / "data"))
COLUMNS = ("Figure", "flink-gpu", "Baseline", "Times better", "Target")


def parser(description: str | None, device: str = "cpu") -> argparse.ArgumentParser:
    """The arguments that every benchmark takes."""
    arguments = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    arguments.add_argument("--device", default=device, choices=["cpu", "cuda"])
    run = arguments.add_mutually_exclusive_group()
    run.add_argument("--quick", action="store_true", help="a smoke run at a small size")
    run.add_argument("--record", action="store_true", help="write the figures to docs/performance.md")
    return arguments


def data_folder(name: str) -> Path:
    """A public data set's folder under `FLINK_GPU_DATA`."""
    folder = DATA / name
    if not folder.is_dir():
        raise SystemExit(f"{folder} is missing. Set FLINK_GPU_DATA to the folder that holds {name}.")
    return folder


@dataclass(frozen=True)
class Figure:
    name: str
    ours: str
    baseline: str
    times_better: float | None
    target: str
    met: bool | None

    def cells(self) -> tuple[str, ...]:
        ratio = "" if self.times_better is None else f"{self.times_better:.{1 + (self.times_better < 10)}f}"
        verdict = {None: "", True: ": met", False: ": **missed**"}[self.met]
        return self.name, self.ours, self.baseline, ratio, self.target + verdict


class Report:
    """Collects the figures of `python -m benchmarks.<name>`. A run that fails records nothing."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self._name, self._options = name, options
        self.figures: list[Figure] = []

    def __enter__(self) -> Report:
        print(f"{self._name}, on {hardware(self._options.device)}", flush=True)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None and self._options.record:
            self._record()

    def add(
        self,
        name: str,
        ours: str,
        baseline: str = "",
        *,
        times_better: float | None = None,
        target: str = "",
        met: bool | None = None,
    ) -> None:
        """Report a figure.

        Args:
            ours: The value with its unit, such as "1.20 s".
            baseline: Its value, then its name: "2.40 s, SciPy".
            times_better: For speeds only: ours over the baseline's, so that above 1 is faster.
            met: Whether the figure reaches `target`.
        """
        met = None if self._options.quick or met is None else bool(met)
        self.figures.append(Figure(name, ours, baseline, times_better, target, met))
        print("{:<58}{:>24}  {:<40}{:>7}  {}".format(*self.figures[-1].cells()), flush=True)

    def rate(
        self, name: str, ours: float, unit: str, rival: str, theirs: float, least: float | None = None
    ) -> None:
        """Report a rate beside a rival's, with the target of being `least` times it."""
        self._versus(name, f"{ours:,.0f} {unit}", f"{theirs:,.0f}, {rival}", ours / theirs, least)

    def seconds(self, name: str, ours: float, rival: str, theirs: float, least: float | None = None) -> None:
        """Report a time beside a rival's, with the target of being `least` times as fast."""
        self._versus(name, f"{ours:.3g} s", f"{theirs:.3g} s, {rival}", theirs / ours, least)

    def _versus(self, name: str, ours: str, baseline: str, ratio: float, least: float | None) -> None:
        target, met = "", None
        if least is not None:
            target, met = "as fast" if least == 1 else f"{least:.3g} times", ratio >= least
        self.add(name, ours, baseline, times_better=ratio, target=target, met=met)

    def _record(self) -> None:
        device = self._options.device
        flags = [flag for flag in sys.argv[1:] if flag != "--record"]
        command = shlex.join(["python", "-m", f"benchmarks.{self._name}", *flags])
        table = figure_table(figure.cells() for figure in self.figures)
        write_block(f"{self._name} on {device}", f"`{command}`, on {hardware(device)}.\n\n{table}")


def markdown_table(rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def figure_table(rows: Iterable[Sequence[str]]) -> str:
    return markdown_table([COLUMNS, ("---", "--:", "---", "--:", "---"), *rows])


def write_block(place: str, text: str) -> None:
    """Replace what docs/performance.md has at a marked place."""
    start, end = f"<!-- {place} -->", "<!-- end -->"
    block = f"{start}\n{text}\n\n{end}"
    page, found = re.subn(f"{start}.*?{end}", lambda _: block, PAGE.read_text(), count=1, flags=re.DOTALL)
    if not found:
        raise SystemExit(f"{PAGE} has no place for these figures. Add the lines {start} and {end}.")
    PAGE.write_text(page)


def hardware(device: str) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else os.uname().machine}"
    if device == "cpu":
        return processor
    from flink_gpu.runtime.discovery import find_gpus

    return f"{find_gpus(os.environ)[0].description} and {processor}"
