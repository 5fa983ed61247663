"""Rewrites the table of options in configuration.md from their declarations."""

import re
from pathlib import Path

from flink_gpu.runtime.options import DECLARED


def reference_table() -> str:
    """The options as the Markdown table of docs/configuration.md."""
    lines = ["| option | default | meaning |", "|---|---|---|"]
    for key, declared in DECLARED.items():
        default = "" if declared["default"] is None else f"`{declared['default']}`"
        bounds = " From {} to {}.".format(*declared["range"]) if "range" in declared else ""
        lines.append(f"| `{key}` | {default} | {declared['description']}{bounds} |")
    return "\n".join(lines)


if __name__ == "__main__":
    page = Path(__file__).with_name("configuration.md")
    page.write_text(
        re.sub(r"(?m)^\| option \|.*\n(\|.*\n)*", lambda _: reference_table() + "\n", page.read_text())
    )
