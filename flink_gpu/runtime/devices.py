"""A device, and moving arrays to and from it.

Arrays on the CPU are NumPy's, so a worker that only runs NumPy never imports torch. Arrays on an
accelerator are torch tensors, which CuPy views without a copy.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from flink_gpu.runtime import counters

if TYPE_CHECKING:
    import numpy as np
    import torch

Array = Any  # A NumPy array or a tensor.
Role = Literal["compute", "upload", "download"]

# Blocks and ring slots are viewed read-only, and only code that does not write gets the views.
warnings.filterwarnings("ignore", message="The given NumPy array is not writable", module=__name__)


@dataclass(frozen=True)
class Device:
    """`simulated` computes on the CPU, but is dispatched, cached and limited like a GPU."""

    kind: Literal["cpu", "cuda", "simulated"]
    index: int = 0

    @staticmethod
    def parse(name: str) -> Device:
        kind, _, index = name.partition(":")
        assert kind in ("cpu", "cuda", "simulated")
        return Device(kind, int(index or 0))  # type: ignore[arg-type]

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}" if self.is_accelerator else "cpu"

    @cached_property
    def is_accelerator(self) -> bool:
        return self.kind != "cpu"

    @cached_property
    def torch(self) -> torch.device:
        import torch

        return torch.device("cuda", self.index) if self.kind == "cuda" else torch.device("cpu")

    def adopt_thread(self, role: Role = "compute") -> None:
        """Make this the thread's device. runtime/streams.py says which work goes on which stream."""
        if self.kind == "cuda":
            from flink_gpu.runtime import streams

            if role == "compute":
                streams.compute_on(self.torch)
            else:
                streams.copy_for(self.torch, "down" if role == "download" else None)

    def mark(self) -> Callable[[], None]:
        """A function that waits, on any thread, for the work that this one has started so far."""
        if self.kind != "cuda":
            return lambda: None
        import torch

        return torch.cuda.current_stream(self.index).record_event().synchronize

    def synchronize(self) -> None:
        """Wait for this thread's work, and not for what other sessions add to the stream meanwhile."""
        if self.kind == "cuda":
            self.mark()()

    def put(self, array: Array) -> Array:
        """`array` in this device's form, copied only where it is elsewhere."""
        if not self.is_accelerator:
            return to_host(array)
        if is_tensor(array) and (array.is_cuda or self.kind != "cuda"):
            return array.to(self.torch)
        return self.put_together([array])

    def put_together(self, parts: Sequence[Array]) -> Array:
        """Arrays of the host, end to end in a new one on this accelerator."""
        import torch

        from flink_gpu.runtime import streams

        tensors = [to_tensor(part) for part in parts]
        with counters.timed("transferMillis"):
            if self.kind == "cuda":
                whole = streams.upload(tensors, self.torch)
            else:
                whole = torch.cat(tensors) if len(tensors) > 1 else tensors[0].clone()
        counters.count("bytesToDevice", whole.nbytes)
        return whole

    def will_read(self, array: Array) -> None:
        """Say that this thread's kernels read an array that another thread may free."""
        if self.kind == "cuda":
            from flink_gpu.runtime import streams

            streams.in_use(array)


CPU = Device("cpu")


def is_tensor(value: object) -> bool:
    # Another thread may be halfway through importing torch.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def to_tensor(array: Array) -> torch.Tensor:
    """A tensor that shares the array's memory where torch can express its strides."""
    import torch

    if is_tensor(array):
        return array
    return torch.from_numpy(array.copy() if min(array.strides, default=0) < 0 else array)


def copy_of(array: Array) -> Array:
    return array.clone() if is_tensor(array) else array.copy()


def to_host(array: Array) -> np.ndarray:
    if not is_tensor(array):
        return array
    if not array.is_cuda:
        return array.numpy()
    counters.count("bytesFromDevice", array.nbytes)
    with counters.timed("transferMillis"):
        return array.cpu().numpy()
