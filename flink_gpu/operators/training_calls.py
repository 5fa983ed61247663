"""What the client does for every trainer: check its arguments, run its gang, and show its progress."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flink_gpu.checks import check_count, check_number
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.distributed.gang import Event, Gang
from flink_gpu.operators.gang import run_gang
from flink_gpu.operators.progress import ProgressDisplay
from flink_gpu.runtime.options import check_device


@dataclass(frozen=True)
class TrainingCall:
    """Enter its `display` around the calls of `run`."""

    request: TrainingRequest
    display: ProgressDisplay
    workers: int | None
    device: str | None
    timeout: float | None = None
    trial: int | None = None
    observe: Callable[[Event], None] = lambda event: None

    def __post_init__(self) -> None:
        check_count(1 if self.workers is None else self.workers, "workers")
        check_device(self.device if self.device is not None else "auto")
        check_number(1 if self.timeout is None else self.timeout, "timeout", positive=True, below=1e9)

    def run(self, name: str, body: Callable[[Gang, TrainingRequest], Any], **tables: Any) -> list[Any]:
        """Each rank's result. `tables` go to `run_gang`."""
        request = self.request
        with self.display.run(request.output, self.trial) as show:

            def on_event(event: Event) -> None:
                self.observe(event)
                show(event)

            return run_gang(
                lambda gang: body(gang, request),
                name=name,
                workers=self.workers,
                device=self.device,
                clears_card=True,
                timeout=self.timeout,
                restarts=request.restarts,
                on_event=on_event,
                **tables,
            ).values
