"""Collectives between the ranks of a gang. A group of one needs no backend and moves nothing."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist

from flink_gpu.distributed import torch_internals
from flink_gpu.distributed.peers import Peers

T = TypeVar("T")
Reduction = Literal["sum", "min", "max"]


class Group:
    """The ranks of a gang, as algorithms see them.

    Every rank must make the same calls in the same order. Tensors may be on any device: they are
    staged on `wire`, the device that the backend communicates from, and come back where they were.
    """

    def __init__(
        self, backend: Any = None, wire: torch.device | None = None, peers: Peers | None = None
    ) -> None:
        self.peers = peers or Peers()
        self._backend = backend
        self._wire = wire or torch.device("cpu")
        self.rank: int = 0 if backend is None else backend.rank()
        self.size: int = 1 if backend is None else backend.size()

    def all_reduce(self, tensor: torch.Tensor, op: Reduction = "sum") -> torch.Tensor:
        """Reduce `tensor` over the ranks in place, and return it."""
        return self.start_all_reduce(tensor, op)()

    def start_all_reduce(self, tensor: torch.Tensor, op: Reduction = "sum") -> Callable[[], torch.Tensor]:
        """Begin `all_reduce`, and return the function that waits for its result."""
        if self.size == 1:
            return lambda: tensor
        options = dist.AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, op.upper())
        staged = self._stage(tensor)
        work = self._backend.allreduce([staged], options)

        def finish() -> torch.Tensor:
            work.wait()
            return tensor if staged is tensor else tensor.copy_(staged)

        return finish

    def broadcast(self, tensor: torch.Tensor, root: int = 0) -> torch.Tensor:
        """Overwrite `tensor` with the root's, and return it."""
        if self.size == 1:
            return tensor
        options = dist.BroadcastOptions()
        options.rootRank = root
        staged = self._stage(tensor)
        self._backend.broadcast([staged], options).wait()
        return tensor if staged is tensor else tensor.copy_(staged)

    def all_to_all(self, parts: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Send `parts[r]` to rank r, and return what each rank sent here. Row counts may differ."""
        assert len(parts) == self.size
        if self.size == 1:
            return list(parts)
        sent_rows = [len(part) for part in parts]
        ones = [1] * self.size
        received_rows = self.start_exchange(torch.tensor(sent_rows), ones, ones)().tolist()
        received = self.start_exchange(torch.cat(list(parts)), sent_rows, received_rows)()
        return list(received.split(received_rows))

    def start_exchange(
        self, sent: torch.Tensor, sent_rows: list[int], received_rows: list[int]
    ) -> Callable[[], torch.Tensor]:
        """Begin an all-to-all of known sizes, and return the function that waits for the ranks' rows."""
        if self.size == 1:
            return lambda: sent
        staged = self._stage(sent)
        received = staged.new_empty((sum(received_rows), *sent.shape[1:]))
        work = self._backend.alltoall_base(received, staged, received_rows, sent_rows, dist.AllToAllOptions())

        def finish() -> torch.Tensor:
            work.wait()
            return received.to(sent.device)

        return finish

    def all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Return every rank's tensor, in rank order. Row counts may differ."""
        return self.all_to_all([tensor] * self.size)

    def all_gather_objects(self, value: T) -> list[T]:
        """Return every rank's picklable value, in rank order."""
        if self.size == 1:
            return [value]
        encoded = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        return [pickle.loads(part.numpy().tobytes()) for part in self.all_gather(encoded)]

    def barrier(self) -> None:
        self.all_reduce(torch.zeros(1))

    def count_collectives(self) -> int:
        """How many collectives this rank has begun, those made directly through torch included."""
        return 0 if self._backend is None else torch_internals.count_collectives(self._backend)

    def close(self) -> None:
        """Let go of the backend, whose connections close with its last reference."""
        self._backend = None

    def _stage(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._wire).contiguous()
