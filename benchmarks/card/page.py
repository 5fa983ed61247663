"""Rewrites, from the cards' reports, the part of docs/performance.md that says what has run on a GPU."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from benchmarks.card.checks import CHECKS, SPEEDS
from benchmarks.figures import figure_table, markdown_table, write_block

REPORTS = Path(__file__).with_name("reports")
PLACE = "cards"


def section(folder: Path = REPORTS) -> str:
    reports = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    reports = [report for report in reports if report["card"] != "pretend GPU"]
    if not reports:
        paths = [*CHECKS, "The demo through Flink", *SPEEDS.values()]
        rows = [("Path", "Result"), ("---", "---"), *((path, "not run") for path in paths)]
        return f"**No path has run on a GPU:** there is no card's report.\n\n{markdown_table(rows)}"
    return "\n\n".join(map(_card, reports))


def _card(report: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    results = [
        (step["name"], ": ".join(filter(None, (step["outcome"], step["detail"])))) for step in report["steps"]
    ]
    figures = [cells for step in report["steps"] for cells in step["figures"]]
    parts = [
        f"### {report['card']}",
        f"At commit {report['commit']}, on {report['date']}, with {versions}.",
        markdown_table([("Path", "Result"), ("---", "---"), *results]),
    ]
    return "\n\n".join([*parts, figure_table(figures)] if figures else parts)


def main() -> None:
    write_block(PLACE, section())


if __name__ == "__main__":
    main()
