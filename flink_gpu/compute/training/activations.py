"""Swaps the tensors that autograd saves to host memory, and brings them back ahead of the backward pass."""

from __future__ import annotations

import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from flink_gpu.distributed.torch_internals import base_of, version_of
from flink_gpu.runtime import streams

# Below this, starting a copy costs more than the memory is worth.
_SMALLEST_BYTES = 1024


@dataclass
class Tally:
    """Bytes of saved tensors: on the device now, the most left there, and copied to the host so far."""

    on_device: int = 0
    peak: int = 0
    swapped: int = 0


class _Storage:
    """The memory behind one or more saved tensors. It lives as long as autograd holds one of them."""

    def __init__(self, tensor: torch.Tensor, tally: Tally) -> None:
        self.nbytes = tensor.untyped_storage().nbytes()
        self._tally = tally
        self.version = version_of(tensor)
        self.resident: torch.Tensor | None = None
        self.overwritten = False
        self.host: torch.Tensor | None = None
        self.arrival: torch.cuda.Event | None = None
        self.readers = self.reads = 0
        # This shares the original's version counter, which shows writes made after it was saved.
        self.hold(tensor.detach())

    def __del__(self) -> None:
        self.hold(None)

    def hold(self, tensor: torch.Tensor | None) -> None:
        self._tally.on_device += self.nbytes * ((tensor is not None) - (self.resident is not None))
        self.resident = tensor


class _Saved:
    """What autograd keeps in place of a tensor."""

    def __init__(self, storage: _Storage, tensor: torch.Tensor) -> None:
        self.storage = storage
        self.dtype = tensor.dtype
        self.view = (tensor.storage_offset(), tensor.shape, tensor.stride())
        storage.readers += 1


class ActivationSwapper:
    """Saved-tensor hooks that keep at most `budget` bytes on the device.

    The oldest tensors leave first, since the backward pass needs them last. On a GPU the copies run on a
    stream of their own, beside the computation.
    """

    def __init__(self, device: torch.device, budget: int) -> None:
        self.budget = budget
        self._device = device
        self.tally = Tally()
        self._stream = streams.copy_stream(device, "down") if device.type == "cuda" else None
        self._known: weakref.WeakValueDictionary[Any, _Storage] = weakref.WeakValueDictionary()
        self._resident: weakref.WeakKeyDictionary[_Storage, None] = weakref.WeakKeyDictionary()
        self._swapped: list[weakref.ref[_Storage]] = []
        self._leaving: deque[tuple[weakref.ref[_Storage], torch.Tensor, torch.cuda.Event]] = deque()
        self._fetched_ahead: weakref.WeakSet[_Storage] = weakref.WeakSet()

    def pack(self, tensor: torch.Tensor) -> Any:
        if not self._is_swappable(tensor):
            return tensor.detach(), version_of(tensor)
        key = (StorageWeakRef(tensor.untyped_storage()), version_of(tensor))
        storage = self._known.get(key)
        if storage is None:
            storage = self._known[key] = _Storage(tensor, self.tally)
            self._resident[storage] = None
            while self.tally.on_device > self.budget and self._resident:
                self._swap_out(next(iter(self._resident)))
            self.tally.peak = max(self.tally.peak, self.tally.on_device)
        return _Saved(storage, tensor)

    def unpack(self, saved: Any) -> torch.Tensor:
        if not isinstance(saved, _Saved):
            tensor, version = saved
            _refuse_if(version_of(tensor) != version)
            return tensor
        self.settle()
        storage = saved.storage
        if storage.resident is None:
            self._swap_in(storage)
        resident = storage.resident
        assert resident is not None
        _refuse_if(storage.overwritten or (storage.host is None and version_of(resident) != storage.version))
        if storage.arrival is not None:
            torch.cuda.current_stream(self._device).wait_event(storage.arrival)
        tensor = torch.empty(0, dtype=saved.dtype, device=resident.device)
        tensor.set_(resident.untyped_storage(), *saved.view)
        storage.reads += 1
        if storage.host is not None and storage.reads % storage.readers == 0:
            # A retained graph would otherwise gather everything on the device again.
            self._swap_out(storage, expected_back=False)
        self._fetched_ahead.discard(storage)
        self._fetch_ahead()
        return tensor

    def settle(self, keep: int = 0) -> None:
        """Release the device memory of all but `keep` outgoing copies, without blocking the host."""
        while len(self._leaving) > keep:
            # Once the computation is ordered after the copy, the allocator may hand the memory to it.
            left, resident, done = self._leaving.popleft()
            torch.cuda.current_stream(self._device).wait_event(done)
            if (storage := left()) is not None:
                # A write since the copy began may have reached the host in part.
                storage.overwritten |= version_of(resident) != storage.version

    def _is_swappable(self, tensor: torch.Tensor) -> bool:
        return (
            type(tensor) is torch.Tensor
            and not isinstance(base_of(tensor), nn.Parameter)
            and tensor.device.type == self._device.type
            and tensor.layout == torch.strided
            and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
            and tensor.untyped_storage().nbytes() >= _SMALLEST_BYTES
            # Copying a large tensor for the sake of a thin slice would free nothing, as others use the rest.
            and tensor.nbytes * 8 >= tensor.untyped_storage().nbytes()
        )

    def _swap_out(self, storage: _Storage, expected_back: bool = True) -> None:
        resident, storage.arrival = storage.resident, None
        assert resident is not None
        storage.hold(None)
        del self._resident[storage]
        self._fetched_ahead.discard(storage)
        if expected_back:
            while self._swapped and self._swapped[-1]() is None:
                self._swapped.pop()
            self._swapped.append(weakref.ref(storage))
        if storage.host is not None:
            return
        storage.overwritten = version_of(resident) != storage.version
        source = torch.empty(0, dtype=torch.uint8, device=resident.device).set_(resident.untyped_storage())
        storage.host = torch.empty(storage.nbytes, dtype=torch.uint8, pin_memory=self._stream is not None)
        if (done := self._copy(storage.host, source)) is not None:
            self._leaving.append((weakref.ref(storage), resident, done))
            self.settle(keep=1)
        self.tally.swapped += storage.nbytes

    def _swap_in(self, storage: _Storage) -> None:
        assert storage.host is not None
        resident = torch.empty(storage.nbytes, dtype=torch.uint8, device=self._device)
        storage.hold(resident)
        storage.arrival = self._copy(resident, storage.host)
        if self._stream is not None:
            # The graph may be dropped while this copy is still writing.
            resident.record_stream(self._stream)
        self._resident[storage] = None

    def _fetch_ahead(self) -> None:
        """Bring back what is needed next: as much as the budget allows, and always one, to overlap."""
        while self._swapped:
            storage = self._swapped[-1]()
            if storage is not None and storage.resident is None and storage.reads < storage.readers:
                if self._fetched_ahead and self.tally.on_device + storage.nbytes > self.budget:
                    return
                self._swap_in(storage)
                self._fetched_ahead.add(storage)
            self._swapped.pop()

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> torch.cuda.Event | None:
        """Copy after all work queued so far. On a GPU, return the event that marks the end."""
        if self._stream is None:
            target.copy_(source)
            return None
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        return self._stream.record_event()


def _refuse_if(overwritten: bool) -> None:
    # Saved-tensor hooks turn off autograd's own check.
    if overwritten:
        raise RuntimeError("A tensor needed for the gradient has been modified by an inplace operation.")
