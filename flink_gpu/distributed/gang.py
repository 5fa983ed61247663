"""What the body of a gang is given on each of its ranks. `worker/gang.py` provides it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from flink_gpu.errors import OutOfMemoryError

if TYPE_CHECKING:
    import pyarrow as pa
    import torch

    from flink_gpu.distributed.collectives import Group
    from flink_gpu.runtime.devices import Device
    from flink_gpu.runtime.options import Options
    from flink_gpu.storage.paths import AnyPath
    from flink_gpu.storage.table_rows import StoredRows

Event = dict[str, Any]
"""A JSON message from a rank to the client. `compute/fitting/reports.py` lists the kinds."""


class TooLargeForGpuError(OutOfMemoryError):
    """Has the launcher start the whole gang again, on the CPU."""


class BarrierError(Exception):
    """A stream has given every row that belongs to the checkpoint `number`, and waits to be released."""

    def __init__(self, number: int) -> None:
        self.number = number


class Recovery(Protocol):
    """A rank's part in Flink's checkpoints."""

    state: Path
    """It holds the restored states at the start, and is stored with each checkpoint."""
    aborted: tuple[int, ...]
    """The latest checkpoints that Flink has given up."""
    gauges: dict[str, float]
    """Numbers that become Flink's metrics."""

    def release(self) -> None:
        """Let the rows after a barrier come."""


class BatchStream(Protocol):
    def poll(self, timeout: float) -> pa.RecordBatch | None:
        """The next batch, or None for "not yet". Raises StopIteration after the last."""


class Gang(Protocol):
    rank: int
    size: int
    group: Group
    run_id: str
    """The same in every attempt of one call."""
    attempt: int
    options: Options
    placement: Device
    device: torch.device
    device_reason: str
    may_fall_back: bool
    """Whether the device was left to `auto`."""
    inputs: dict[str, StoredRows]
    """This rank's share of each persisted input."""
    stream: BatchStream | None
    recovery: Recovery | None
    """Only a gang that learns from a stream has one. Its stream then raises `BarrierError` too."""

    @property
    def folder(self) -> AnyPath:
        """Shared by the ranks, across attempts, until the run ends."""

    def note_fallback(self, reason: str) -> None: ...

    def emit(self, event: Event) -> None:
        """Any thread may call this, and it never waits."""

    def write(self, name: str, rows: pa.Table | pa.RecordBatch) -> None:
        """Add rows to an output table. Write an empty table at least, so that its columns are known."""


@dataclass(frozen=True)
class Task:
    """A built-in algorithm with its checked arguments. Its `body` imports torch, so the client need not."""

    body: Callable[[Gang], Any]
    columns: Mapping[str, Sequence[str | None]] = field(default_factory=dict)
    """What it reads of each input, where that may be less than all."""

    def __call__(self, gang: Gang) -> Any:
        return self.body(gang)
