"""Run the benchmarks one after another, and rewrite their tables and the chart in docs/performance.md."""

import argparse
import re
import subprocess
import sys

from benchmarks import chart
from benchmarks.figures import PAGE, ROOT


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="unset, all that the page has a place for")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    options = parser.parse_args()
    failed = []
    for name in options.names or re.findall(rf"<!-- (\w+) on {options.device} -->", PAGE.read_text()):
        command = [sys.executable, "-m", f"benchmarks.{name}", "--device", options.device, "--record"]
        if subprocess.run(command, cwd=ROOT).returncode:
            failed.append(name)
    chart.main()
    if failed:
        sys.exit(f"These benchmarks failed, and keep their earlier figures: {', '.join(failed)}")


if __name__ == "__main__":
    main()
