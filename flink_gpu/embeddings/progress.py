"""Shows a training run on the client: a live bar in a terminal, and a line for each epoch elsewhere."""

from __future__ import annotations

import logging
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

_log = logging.getLogger("flink_gpu")


class TrainingDisplay:
    """`is_shown` is True, False, or None to show progress only in a terminal or notebook."""

    def __init__(self, is_shown: bool | None) -> None:
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
        is_interactive = self._console.is_terminal or self._console.is_jupyter
        self._is_shown = is_interactive if is_shown is None else is_shown
        self._is_live = self._is_shown and is_interactive
        columns = (
            TextColumn("{task.description}"),
            BarColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
        )
        # A refresh thread could collect py4j objects, and so call the JVM while this thread does.
        self._bar = Progress(*columns, console=self._console, auto_refresh=False)
        self._task = self._bar.add_task("Starting the worker", total=None)
        self._edges = 0
        self._validation = ""

    def __enter__(self) -> TrainingDisplay:
        if self._is_live:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_live:
            self._bar.stop()

    def note(self, text: str) -> None:
        _log.info("%s", text)
        if self._is_shown:
            self._console.print(text)

    def show(self, event: dict[str, Any]) -> None:
        if "plan" in event:
            self.note(f"Placement: {event['plan']}")
        if not self._is_shown:
            return
        if event["event"] == "start":
            self._start(event)
            return
        if event.get("mrr") is not None:
            self._validation = f"  validation MRR {event['mrr']:.3f}"
        line = f"epoch {event['epoch']}/{event['epochs']}  loss {event['loss']:.3f}{self._validation}"
        self._bar.update(self._task, description=line, completed=event["epoch"] - 1 + event.get("done", 1))
        if self._is_live:
            self._bar.refresh()
        elif event["event"] == "epoch":
            line += f"  {self._edges / event['seconds']:,.0f} edges/s"
            if event.get("swaps"):
                line += (
                    f"  {event['swaps']:,} swaps, waiting {event['waited_seconds'] / event['seconds']:.0%}"
                )
            self._console.print(line)

    def _start(self, event: dict[str, Any]) -> None:
        self._edges = event["edges"]
        self._console.print(f"Device: {event['device']}, because {event['reason']}")
        self._console.print(
            f"Training with {event['step_path']} on {event['edges']:,} edges, {event['entities']:,} entities "
            f"and {event['relations']:,} relations"
        )
        if unseen := event["unseen_validation_edges"]:
            self._console.print(
                f"{unseen:,} validation edges are left out: training lacks one of their names"
            )
        if event["epoch"]:
            self._console.print(f"Resuming after epoch {event['epoch']}")
        self._bar.reset(self._task, total=event["epochs"], completed=event["epoch"], description="Training")
