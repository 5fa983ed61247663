"""Rewrites the table of options in configuration.md from their declarations."""

import re
from pathlib import Path

from flink_gpu.runtime.options import reference_table

page = Path(__file__).with_name("configuration.md")
page.write_text(
    re.sub(r"(?m)^\| option \|.*\n(\|.*\n)*", lambda _: reference_table() + "\n", page.read_text())
)
