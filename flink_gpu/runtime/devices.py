"""A device, and moving arrays to and from it.

Arrays on the CPU are NumPy's, so a worker that only runs NumPy never imports torch. Arrays on an
accelerator are torch tensors, which CuPy views without a copy.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from flink_gpu.runtime import metrics

if TYPE_CHECKING:
    import numpy as np
    import torch

Array = Any  # A NumPy array or a tensor.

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

    @property
    def is_accelerator(self) -> bool:
        return self.kind != "cpu"

    @property
    def torch(self) -> torch.device:
        import torch

        return torch.device("cuda", self.index) if self.kind == "cuda" else torch.device("cpu")

    @contextmanager
    def own_stream(self) -> Iterator[None]:
        """Give this thread a CUDA stream of its own."""
        if self.kind != "cuda":
            yield
            return
        import torch

        with torch.cuda.device(self.index), torch.cuda.stream(torch.cuda.Stream(self.index)):
            yield

    def synchronize(self) -> None:
        """Wait for this thread's stream."""
        if self.kind == "cuda":
            import torch

            torch.cuda.current_stream(self.index).synchronize()

    def put(self, array: Array) -> Array:
        """`array` in this device's form, copied only where it is elsewhere."""
        if not self.is_accelerator:
            return to_host(array)
        if is_tensor(array) and array.device == self.torch:
            return array
        metrics.count("bytesToDevice", array.nbytes)
        with metrics.timed("transferMillis"):
            return to_tensor(array).to(self.torch, copy=True, non_blocking=self.kind == "cuda")


CPU = Device("cpu")


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    # Another thread may be halfway through importing torch.
    return isinstance(value, getattr(torch, "Tensor", ()))


def to_tensor(array: Array) -> torch.Tensor:
    """A tensor that shares the array's memory where torch can express its strides."""
    import torch

    if is_tensor(array):
        return array
    return torch.from_numpy(array.copy() if any(stride < 0 for stride in array.strides) else array)


def to_host(array: Array) -> np.ndarray:
    if not is_tensor(array):
        return array
    if not array.is_cuda:
        return array.numpy()
    metrics.count("bytesFromDevice", array.nbytes)
    with metrics.timed("transferMillis"):
        return array.cpu().numpy()


def copy_to_host(array: Array, target: np.ndarray) -> None:
    """Copy into the bytes of `target`, which a GPU writes directly where they are page-locked."""
    if is_tensor(array) and array.is_cuda:
        metrics.count("bytesFromDevice", array.nbytes)
        to_tensor(target).view(array.dtype).view(array.shape).copy_(array)
    else:
        source = to_host(array)
        target.view(source.dtype).reshape(source.shape)[...] = source
