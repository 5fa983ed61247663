"""Shows a training run on the client, and writes what it logs to TensorBoard files."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.filesize import decimal
from rich.live import Live
from rich.table import Table
from rich.text import Text

from flink_gpu.distributed.gang import Event
from flink_gpu.errors import StorageError
from flink_gpu.storage.paths import AnyPath

if TYPE_CHECKING:
    from flink_gpu.operators.event_files import EventFile

logger = logging.getLogger("flink_gpu.training")

# Where the output is not a terminal, a line is printed this often.
_LINE_SECONDS = 10.0
_SPEED_SAMPLES = 20


@dataclass(frozen=True)
class LogRecord:
    """One call of `ctx.log`. `trial` is the trial's number in a sweep, and None otherwise."""

    rank: int
    step: int
    time: float
    values: dict[str, float]
    trial: int | None = None


@dataclass
class _RankState:
    latest: Mapping[str, Any] = field(default_factory=dict)
    values: dict[str, float] = field(default_factory=dict)
    samples: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=_SPEED_SAMPLES))
    events: EventFile | None = None
    can_write: bool = True

    def cells(self) -> dict[str, str]:
        latest = self.latest
        (start, rows_at_start), (end, rows) = self.samples[0], self.samples[-1]
        done = "" if latest["fraction"] is None else f" ({latest['fraction']:.0%})"
        values = [f"{name}={value:.4g}" for name, value in self.values.items()]
        if latest["bytes_swapped"]:
            values.append(f"swapped={decimal(latest['bytes_swapped'])}")
        return {
            "device": latest["device"],
            "pass": f"{latest['passes']}{done}",
            "step": f"{latest['step']:,}",
            "rows": f"{rows:,}",
            "rows/s": f"{(rows - rows_at_start) / (end - start):,.0f}" if end > start else "",
            "logged": " ".join(values),
        }


class ProgressDisplay:
    """Takes the events of a run, or of all trials of a sweep, from any thread.

    `show` is True, False, or None to show progress only in a terminal or notebook.
    """

    def __init__(
        self, show: bool | None, on_log: Callable[[LogRecord], None] | None, console: Console | None = None
    ) -> None:
        self._console = console or Console(stderr=True)
        self._is_live = show is not False and (self._console.is_terminal or self._console.is_jupyter)
        self._prints_lines = bool(show) and not self._is_live
        self._on_log = on_log
        self._lock = threading.RLock()
        self._ranks: dict[tuple[int | None, int], _RankState] = {}
        self._warnings: set[str] = set()
        self._last_line = -_LINE_SECONDS
        self._live: Live | None = None
        self._has_events = self._has_epochs = False
        self._shown: list[dict[str, str]] = []

    def __enter__(self) -> ProgressDisplay:
        if self._is_live:
            self._live = Live(console=self._console, get_renderable=self._table, refresh_per_second=4)
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live is not None:
            self._live.stop()

    def note(self, message: str, *, ends_epoch: bool = False) -> None:
        logger.info("%s", message)
        self._last_line, self._has_epochs = time.monotonic(), self._has_epochs or ends_epoch
        # The live table shows an epoch's figures itself.
        if self._prints_lines or (self._is_live and not ends_epoch):
            self._console.print(Text(message), soft_wrap=True)

    @contextmanager
    def run(self, folder: AnyPath | None, trial: int | None = None) -> Iterator[Callable[[Event], None]]:
        """Yield the handler of one job's events. Its TensorBoard files go under `folder`."""
        try:
            yield lambda event: self._handle(event, folder, trial)
        finally:
            with self._lock:
                own = sorted(key for key in self._ranks if key[0] == trial)
                for key in own:
                    if events := self._ranks[key].events:
                        events.close()
                    if (self._prints_lines and not self._has_epochs) or (self._is_live and trial is not None):
                        self._print_line(key)
                    if trial is not None:
                        del self._ranks[key]

    def _handle(self, event: Event, folder: AnyPath | None, trial: int | None) -> None:
        with self._lock:
            if event["kind"] == "note":
                return self.note(event["message"], ends_epoch=event["epoch"] is not None)
            if event["kind"] == "started":
                return None
            if event["kind"] == "warning":
                return self._warn(event["message"] if trial is None else f"Trial {trial}: {event['message']}")
            self._has_events = True
            rank = self._ranks.setdefault((trial, event["rank"]), _RankState())
            if rank.samples and (event["attempt"] != rank.latest["attempt"] or not rank.latest["rows"]):
                rank.samples.clear()
            rank.latest = event
            rank.samples.append((event["time"], event["rows"]))
            records = [
                LogRecord(
                    event["rank"], step, at, {name: float(text) for name, text in values.items()}, trial
                )
                for step, at, values in event["points"]
            ]
            if folder is not None and records and rank.can_write:
                self._write(rank, folder / "tensorboard" / f"rank-{event['rank']}", records)
            for record in records:
                rank.values.update(record.values)
                if self._on_log is not None:
                    self._on_log(record)
            if self._prints_lines and time.monotonic() - self._last_line >= _LINE_SECONDS:
                self._last_line = time.monotonic()
                for key in self._keys():
                    self._print_line(key)

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning("%s", message)

    def _write(self, rank: _RankState, folder: AnyPath, records: list[LogRecord]) -> None:
        """Training goes on without its charts. Only the TaskManagers may be able to write there."""
        try:
            from flink_gpu.operators.event_files import EventFile

            rank.events = rank.events or EventFile(folder)
            for record in records:
                rank.events.add(record.step, record.time, record.values)
            rank.events.flush()
        except (ImportError, OSError, StorageError) as error:
            rank.events, rank.can_write = None, False
            self._warn(f"No more TensorBoard files are written to {folder.parent}: {error}")

    def _keys(self) -> list[tuple[int | None, int]]:
        return sorted(self._ranks, key=lambda key: (key[0] or 0, key[1]))

    def _cells(self, key: tuple[int | None, int]) -> dict[str, str]:
        trial, rank = key
        return (
            ({} if trial is None else {"trial": str(trial)}) | {"rank": str(rank)} | self._ranks[key].cells()
        )

    def _print_line(self, key: tuple[int | None, int]) -> None:
        cells = self._cells(key)
        logged = cells.pop("logged")
        line = "  ".join([*(f"{name} {text}" for name, text in cells.items() if text), logged])
        self._console.print(Text(line.rstrip()), soft_wrap=True)

    def _table(self) -> Table | Text:
        # Rich calls this with its own lock held, which printing a line also takes. So it must not wait.
        if self._lock.acquire(blocking=False):
            try:
                self._shown = [self._cells(key) for key in self._keys()]
            finally:
                self._lock.release()
        if not self._shown:
            return Text("" if self._has_events else "Waiting for the workers", style="dim")
        table = Table(box=None, header_style="dim")
        for name in self._shown[0]:
            table.add_column(name, justify="left" if name in ("device", "logged") else "right")
        for cells in self._shown:
            table.add_row(*map(Text, cells.values()))
        return table
