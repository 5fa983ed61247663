"""Measuring a process and its descendants, while idle workers among them may end at any moment."""

from contextlib import suppress

import psutil


def measure_family(root, measure):
    """`measure(process)` by process id, for the root and each descendant that lasts until its turn."""
    figures = {root.pid: measure(root)}
    for process in root.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            figures[process.pid] = measure(process)
    return figures
