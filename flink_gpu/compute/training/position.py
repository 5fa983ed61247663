"""Where a loop is in its input, and how a resumed loop finds its way back there."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Position:
    """Counts epochs, passes and rows.

    A resumed loop runs from its first line again. Its epochs and passes are recognised by their number:
    those that were complete are skipped, and the one that was under way continues.
    """

    def __init__(self) -> None:
        self.step = 0
        self.rows = 0
        self.passes = 0
        self.rows_in_pass = 0
        self._order: dict[str, Any] | None = None
        self._epochs_done = 0
        self._passes_of_epochs_done = 0
        self._passes_before_epoch: int | None = None
        self._goal: dict[str, Any] | None = None

    def begin_epoch(self) -> bool:
        """Whether the next epoch is still to be run."""
        if self._goal is not None and self._epochs_done < self._goal["epochs_done"]:
            self._epochs_done += 1
            if self._epochs_done == self._goal["epochs_done"]:
                self.passes = self._passes_of_epochs_done = self._goal["passes_of_epochs_done"]
            return False
        self._passes_before_epoch = self.passes
        return True

    def end_epoch(self) -> None:
        self._epochs_done += 1
        self._passes_of_epochs_done = self.passes
        self._passes_before_epoch = None

    def begin_pass(self, order: dict[str, Any], warn: Callable[[str], None]) -> bool:
        """Whether the next pass is still to be run. If so, `rows_in_pass` of its rows are already done."""
        self.passes += 1
        self.rows_in_pass = 0
        goal = self._goal
        if goal is not None:
            was_under_way = self.passes == goal["passes"] and goal["order"] is not None
            if self.passes <= goal["passes"] and not was_under_way:
                return False
            if was_under_way and goal["order"] == order:
                self.rows_in_pass = goal["rows_in_pass"]
            elif was_under_way:
                changed = sorted(
                    key for key in order | goal["order"] if order.get(key) != goal["order"].get(key)
                )
                warn(f"The interrupted pass starts over, since these differ from the checkpoint: {changed}.")
            self._goal = None
        self._order = order
        return True

    def advance(self, own_rows: int, rows_of_all_ranks: int) -> None:
        self.rows += own_rows
        self.rows_in_pass += rows_of_all_ranks

    def end_pass(self) -> None:
        self._order = None

    def save(self) -> dict[str, Any]:
        if self._goal is not None:
            return self._goal
        before = self._passes_before_epoch
        ends_epoch = before is not None and self._order is None and self.passes > before
        return {
            "step": self.step,
            "rows": self.rows,
            "passes": self.passes,
            "rows_in_pass": self.rows_in_pass,
            "order": self._order,
            "epochs_done": self._epochs_done + ends_epoch,
            "passes_of_epochs_done": self.passes if ends_epoch else self._passes_of_epochs_done,
        }

    def resume(self, saved: dict[str, Any], rewindable: bool) -> None:
        self.step, self.rows = saved["step"], saved["rows"]
        self._goal = saved if rewindable else None
