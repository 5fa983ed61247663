"""Sends a rank's progress and logged values to the client, off the loop's own thread."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import torch

from flink_gpu.compute.training.parallel import is_sharded
from flink_gpu.errors import UsageError
from flink_gpu.runtime import streams

_INTERVAL_SECONDS = 0.25
# A rank that makes no progress still reports, which lets the client show that, and cancel a sweep.
_IDLE_INTERVAL_SECONDS = 2.0


class Reporter:
    """Emits `progress` events, each with the points logged since the last, and `warning` events.

    A point is `[step, time, {name: value}]`. Values are strings, since JSON has no NaN.
    """

    def __init__(
        self, rank: int, emit: Callable[[dict], None], progress: Callable[[], dict[str, Any]]
    ) -> None:
        self._rank = rank
        self._emit = emit
        self._progress = progress
        self._points: deque[tuple[int, float, dict[str, Any]]] = deque()
        self._warnings: set[str] = set()
        self._reported: dict[str, Any] = {}
        self._reported_at = 0.0
        self._stream: torch.cuda.Stream | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="progress-reporter", daemon=True)
        self._thread.start()

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        snapshots = {str(name): _snapshot(name, value) for name, value in values.items()}
        for value in snapshots.values():
            if isinstance(value, torch.Tensor):
                self._stream = torch.cuda.current_stream(value.device)
        self._points.append((step, time.time(), snapshots))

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
        points = [[step, at, {name: repr(next(numbers)) for name in values}] for step, at, values in logged]
        self._emit(
            {"kind": "progress", "rank": self._rank, "time": time.time(), **progress, "points": points}
        )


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
