"""Running a training step as a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Generic, TypeVar

import torch
from torch import Tensor

from flink_gpu.runtime import memory

T = TypeVar("T")

EAGER_STEPS = 2
"""Libraries allocate and compile on first use, which a graph cannot record."""

_refusal: ContextVar[str | None] = ContextVar("refusal", default=None)


class CaptureError(RuntimeError):
    """A graph could not be recorded. torch's allocator and generator may be stuck, so the process must go."""


@contextmanager
def refused(reason: str | None) -> Iterator[None]:
    """With a reason, trainers in this block use no graphs."""
    token = _refusal.set(reason)
    try:
        yield
    finally:
        _refusal.reset(token)


def refusal() -> str | None:
    return _refusal.get()


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Replay(Generic[T]):
    """Runs a function of tensors eagerly at first, then records it as a CUDA graph and replays that.

    It does not keep the function: in a reference cycle, the graph could be freed during another's capture.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, _recording_stream(device)
        self._graph = torch.cuda.CUDAGraph()
        self._inputs: list[Tensor] = []
        self._outputs: T
        self._calls = 0

    def __call__(self, function: Callable[..., T], inputs: Sequence[Tensor]) -> T:
        """The inputs must have the same shapes in every call."""
        self._inputs = self._inputs or [torch.empty_like(each) for each in inputs]
        for fixed, given in zip(self._inputs, inputs, strict=True):
            fixed.copy_(given)
        self._calls += 1
        if self._calls <= EAGER_STEPS:
            own = torch.cuda.current_stream(self._device)
            self._stream.wait_stream(own)
            try:
                with torch.cuda.stream(self._stream):
                    self._outputs = function(*self._inputs)
            finally:
                own.wait_stream(self._stream)
            return self._outputs
        if self._calls == EAGER_STEPS + 1:
            self._record(function)
        self._graph.replay()
        return self._outputs

    def _record(self, function: Callable[..., T]) -> None:
        try:
            # The outer context restores the current stream even when a failed capture does not.
            with (
                torch.cuda.stream(self._stream),
                torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"),
            ):
                self._outputs = function(*self._inputs)
        except Exception as error:
            is_full = memory.is_out_of_memory(error)
            cause = "it did not fit" if is_full else str(error).strip().partition("\n")[0][:200]
            raise CaptureError(f"a CUDA graph could not be recorded ({cause})") from error
