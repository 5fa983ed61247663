"""Draw every speed ratio in docs/performance.md as docs/performance.svg."""

from __future__ import annotations

import re
from typing import NamedTuple

from benchmarks.figures import PAGE

MET, MISSED, NO_TARGET = "#2a7ab0", "#d9822b", "#9aa5ad"


class Bar(NamedTuple):
    label: str
    ratio: float
    colour: str


def bars(page: str) -> list[Bar]:
    found = []
    for device, table in re.findall(r"<!-- \w+ on (\w+) -->(.*?)<!-- end -->", page, re.DOTALL):
        for line in re.findall(r"^\| (.*) \|$", table, re.MULTILINE)[2:]:
            name, _, baseline, ratio, target = (cell.strip() for cell in line.split("|"))
            if ratio:
                rival = re.sub(r"^([\d.,]+( \S+)?, )+", "", baseline)
                label = f"{name}{' (GPU)' * (device == 'cuda')}  vs  {rival}"
                colour = MISSED if "missed" in target else MET if target else NO_TARGET
                found.append(Bar(label, float(ratio), colour))
    return found


def main() -> None:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    labels, ratios, colours = zip(*bars(PAGE.read_text()), strict=True)
    figure = Figure(figsize=(10, 1 + 0.24 * len(labels)), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(range(len(labels)), [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(drawn, [f"{ratio:g}" for ratio in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="times as fast as the baseline", ylim=(len(labels) - 0.4, -0.6))
    axes.set_xlim(min(1, *ratios) / 1.8, max(ratios) * 1.8)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(labels)), labels)
    axes.spines[["top", "right", "left"]].set_visible(False)
    kinds = {"target met": MET, "target missed": MISSED, "no target": NO_TARGET}
    figure.legend(
        [Patch(color=colour) for colour in kinds.values()], kinds, loc="outside upper right", ncols=3
    )
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "flink-gpu"}):
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})


if __name__ == "__main__":
    main()
