"""Sends a rank's progress and logged values to the client, off the loop's own thread."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from flink_gpu.distributed.gang import Event
from flink_gpu.distributed.torch_internals import is_sharded
from flink_gpu.errors import UsageError
from flink_gpu.runtime import streams

_INTERVAL_SECONDS = 0.25
# A rank that makes no progress still reports, which lets the client show that, and cancel a sweep.
_IDLE_INTERVAL_SECONDS = 2.0


class Progress(NamedTuple):
    """Where a rank is. `fraction` is the part of the present pass that is done, if that is known."""

    attempt: int
    device: str
    step: int = 0
    rows: int = 0
    passes: int = 0
    fraction: float | None = None
    bytes_swapped: int = 0


class Reporter:
    """Emits a rank's events, whose "kind" is one of these.

    progress: The fields of `Progress`, and the `points` that were logged since the last. A point is
        `[step, time, {name: value}]`, and its values are strings, since JSON has no NaN.
    note: A `message` of rank 0 for a user who watches. One that ends an `epoch` has its number.
    warning: A `message` for every user.
    started: The ranks of a job on a stream are ready for rows.
    """

    def __init__(
        self,
        rank: int,
        emit: Callable[[Event], None] | None,
        progress: Callable[[], Progress],
        latest: dict[str, float] | None = None,
    ) -> None:
        """`latest` is kept up to date with each name's last logged value."""
        self._latest = {} if latest is None else latest
        self._rank, self._emit, self._progress = rank, emit or (lambda event: None), progress
        self._points: deque[tuple[int, float, dict[str, Any]]] = deque()
        self._warnings: set[str] = set()
        self._reported: Progress | None = None
        self._reported_at = 0.0
        self._stream: torch.cuda.Stream | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="progress-reporter", daemon=True)
        self._thread.start()

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        snapshots = {str(name): _snapshot(name, value) for name, value in values.items()}
        for value in snapshots.values():
            if isinstance(value, torch.Tensor):
                self._stream = torch.cuda.current_stream(value.device)
        self._points.append((self._progress().step if step is None else step, time.time(), snapshots))

    def note(self, message: str, epoch: int | None = None) -> None:
        if self._rank == 0:
            self._emit({"kind": "note", "message": message, "epoch": epoch})

    def announce_start(self) -> None:
        if self._rank == 0:
            self._emit({"kind": "started"})

    def warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            self._emit({"kind": "warning", "rank": self._rank, "message": message})

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _run(self) -> None:
        # A broken connection or device also reaches the loop's own thread, which reports it.
        with suppress(OSError, RuntimeError):
            while not self._closing.wait(_INTERVAL_SECONDS):
                self._flush()
            self._flush()

    def _flush(self) -> None:
        progress = self._progress()
        logged = [self._points.popleft() for _ in range(len(self._points))]
        is_due = time.monotonic() - self._reported_at > _IDLE_INTERVAL_SECONDS
        if not (logged or is_due or progress != self._reported):
            return
        self._reported, self._reported_at = progress, time.monotonic()
        # On the loop's own stream, the values are read after the kernels that compute them.
        if (stream := self._stream) is not None:
            streams.copy_for(stream.device)
            torch.cuda.set_stream(stream)
        numbers = iter(_fetch([value for _, _, values in logged for value in values.values()]))
        points: list[list[Any]] = [
            [step, at, {name: repr(next(numbers)) for name in values}] for step, at, values in logged
        ]
        self._latest.update((name, float(text)) for *_, values in points for name, text in values.items())
        event = {"kind": "progress", "rank": self._rank, "time": time.time(), "points": points}
        self._emit(event | progress._asdict())


def _snapshot(name: str, value: Any) -> float | torch.Tensor:
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        value = value.detach()
        if is_sharded(value):
            value = value.full_tensor()
        # Reading a GPU value here would make the loop wait for its whole queue of kernels.
        return value.reshape(()).to(torch.float64, copy=True) if value.is_cuda else float(value)
    if isinstance(value, np.ndarray | np.bool_) and value.size == 1:
        value = value.item()
    if isinstance(value, Real):
        return float(value)
    found = (
        f"a tensor of shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
    )
    raise UsageError(f"ctx.log takes single numbers, but {name!r} is {found}.")


def _fetch(values: list[Any]) -> list[float]:
    """The values as floats, with one transfer for all that are on the GPU."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    fetched = iter(torch.stack(tensors).tolist() if tensors else [])
    return [next(fetched) if isinstance(value, torch.Tensor) else value for value in values]
